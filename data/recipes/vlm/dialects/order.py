"""Brings turns into the order that chat templates take: a system message, then from the user's to an answer."""

from typing import NoReturn

from ....errors import BadSample
from ....row import as_text, words_of
from ....sample import Sample
from ..conversation import Conversation, Turn, media_of
from .content import read_content
from .turns import holds_turns

_SYSTEM_WORDS = {"system", "sys"}
_SYSTEM_EXTRAS = {"prompt", "message", "msg", "instruction", "instructions", "text", "content"}


def put_in_order(conversation: Conversation, sample: Sample, needs_answer: bool) -> None:
    turns = conversation.turns
    waiting = []
    if turns and turns[0].role == "system":
        opening = turns.pop(0)
        conversation.system, waiting = opening.text, media_of([opening])
        conversation.prompt_turns = max(0, conversation.prompt_turns - 1)
    else:
        conversation.system = _system_field(sample)
    if needs_answer:
        _drop_unanswered(turns, sample)
    elif turns and _is_blank(turns[-1]):
        turns.pop()  # the place of an answer that is still to be written
    if not turns or turns[0].role != "user" or any(turn.role == "system" for turn in turns):
        found = ", ".join(turn.role for turn in turns) or "none"
        raise BadSample(
            "bad_conversation", f"the turns must start with the user's, after at most one system turn; found {found}"
        )
    turns[0].parts[:0] = waiting
    if any(map(_is_blank, turns)):
        _no_answer(sample, "an assistant turn is empty")
    _move_media_out_of_answers(turns)
    answers = [turn for turn in turns if turn.role == "assistant"]
    if needs_answer and not any(turn.train for turn in answers):
        raise BadSample("not_trained", "a loss flag takes every answer out of training")


def _system_field(sample: Sample) -> str | None:
    """`system`, `system_prompt` or the like: a string, typed parts, or a turn."""
    row = sample.row
    for name in sorted(row, key=len):
        words = words_of(row.spelled(name))
        if words & _SYSTEM_WORDS and words <= _SYSTEM_WORDS | _SYSTEM_EXTRAS:
            sample.roles["system"] = [name]
            value = row[name]
            if not isinstance(value, list | dict):
                return as_text(value)
            entry = row.open(name, value if isinstance(value, dict) else {"content": value})
            entry.take("role")
            read_content(entry, turn := Turn("system", []), "system", sample)
            if media_of([turn]):
                raise BadSample("bad_conversation", f"{row.spelled(name)} holds a medium; put it in a turn")
            return turn.text
    return None


def _drop_unanswered(turns: list[Turn], sample: Sample) -> None:
    """A last question without an answer teaches nothing, unless its answer is in a field that nobody read."""
    count = len(turns)
    while turns and turns[-1].role != "assistant":
        turns.pop()
    if not turns:
        _no_answer(sample, "the row has no answer")
    for item in sample.row.unused() if len(turns) < count else ():
        is_prose = isinstance(item.value, str) and " " in item.value.strip()
        is_answer = words_of(item.name) & {"answer", "response", "reply", "output", "completion"}
        if not item.nested and (is_prose or is_answer or holds_turns(item.value)):
            _no_answer(sample, f"the last question has no answer, unless {item.path} is one")


def _is_blank(turn: Turn) -> bool:
    return turn.role == "assistant" and not turn.text.strip() and not turn.tool_calls


def _move_media_out_of_answers(turns: list[Turn]) -> None:
    """Templates show no media in an answer, so they go to the end of the question before it."""
    user = turns[0]
    for turn in turns:
        if turn.role == "user":
            user = turn
        elif turn.role == "assistant":
            user.parts, turn.parts = [*user.parts, *media_of([turn])], [turn.text] if turn.text else []


def _no_answer(sample: Sample, problem: str) -> NoReturn:
    unread = ", ".join(sample.unused_fields())
    advice = f"; unread are {unread}. The source's answer_field names an answer" if unread else ""
    raise BadSample("no_answer", problem + advice)
