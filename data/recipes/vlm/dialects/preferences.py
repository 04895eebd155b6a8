"""Rows with a chosen and a rejected answer to one prompt."""

import functools
import itertools
import re
from typing import NoReturn

from ....errors import BadSample
from ....row import as_text, unpacked, words_of
from ....sample import Sample
from ..conversation import Conversation, Turn, media_of
from .answers import find_answer
from .questions import find_question, flat_turns, refuse_unnamed_question
from .turns import find_turns, holds_turns, read_turns

_CHOSEN = {"chosen", "preferred", "accepted", "winner", "winning", "better"}
_REJECTED = {"rejected", "reject", "dispreferred", "loser", "losing", "worse"}
_EXTRAS = {"response", "answer", "output", "completion", "text", "caption", "messages", "conversation", "conversations"}
_SPEAKERS = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def preference_pair(sample: Sample) -> Conversation | None:
    """LLaMA-Factory's, ms-swift's, TRL's and RLAIF-V's. A side is an answer, or a conversation that ends in it."""
    names = _side_fields(sample)
    if not names:
        return None
    found = find_turns(sample)
    if found is None and (question := find_question(sample)):
        found = flat_turns(sample, question, answered=False)
    if "chosen" not in names:
        if found is None:
            return None  # beside a caption, `rejected` is only a note
        if found.turns[-1].role != "assistant" and (answer := find_answer(sample)):
            found.turns += answer.turns
        if found.turns[-1].role != "assistant":
            _refuse(f"the row has {names['rejected']} and no chosen answer; its fields are {sample.field_names()}")
    sides = {side: _read_side(sample, side, name) for side, name in names.items()}
    if found is None:
        found = _without_prompt(sample, sides)
    prompt = found.turns[: _answer_start(found.turns)]
    chosen = _after(prompt, sides["chosen"]) if "chosen" in sides else found.turns
    if len(prompt) < len(found.turns) and chosen[-1].text.strip() != found.turns[-1].text.strip():
        _refuse(f"the conversation ends with an answer, and {names['chosen']} is another")
    found.turns = chosen
    if "rejected" in sides:
        rejected = _after(prompt or chosen[: _answer_start(chosen)], sides["rejected"])
        found.prompt_turns = _shared_turns(chosen, rejected)
        found.rejected = rejected[found.prompt_turns :]
        _check_rejected(sample, found, names["rejected"])
    return found


def _side_fields(sample: Sample) -> dict[str, str]:
    row, names = sample.row, {}
    for name, value in row.items():
        side = _side_named(row.spelled(name))
        if side is None or side in names or not isinstance(value, str | bytes | list | dict):
            continue
        if not (isinstance(value, str) and value.strip().lower() in ("true", "false")):
            names[side] = name
    # Alone, only `chosen` itself is surely an answer; a `winner` may be a player.
    return {} if list(names) == ["chosen"] and "chosen" not in names["chosen"] else names


@functools.lru_cache(maxsize=4096)
def _side_named(name: str) -> str | None:
    words = words_of(name) - _EXTRAS
    if words == {"non", "preferred"} or (len(words) == 1 and words <= _REJECTED):
        return "rejected"
    return "chosen" if len(words) == 1 and words <= _CHOSEN else None


def _read_side(sample: Sample, side: str, name: str) -> list[Turn]:
    value = sample.row[name]
    sample.roles[side] = [name]
    if holds_turns(unpacked(value)):
        return read_turns(sample, name, value).turns
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, str | bytes):
        _refuse(f"{name} must be one answer, as text or as turns, not {value!r:.80}")
    if (text := as_text(value)).strip().lower() in sample.row and "_" in text:
        _refuse(f"{name} names the field {text} in place of holding an answer")
    return [Turn("assistant", [text])]


def _without_prompt(sample: Sample, sides: dict[str, list[Turn]]) -> Conversation:
    """The prompt is the sides' common start, or else a request for a caption. Texts in `sides` lose that start."""
    if sides["chosen"][0].role != "assistant":
        return Conversation([])
    texts = {side: turns[0].text for side, turns in sides.items()}
    refuse_unnamed_question(sample, [text.strip() for text in texts.values()])
    if all(_SPEAKERS.match(text) for text in texts.values()):  # Anthropic's transcripts
        for side, text in texts.items():
            pieces = _SPEAKERS.split(text)[1:]
            roles = ["user" if speaker == "Human" else "assistant" for speaker in pieces[::2]]
            sides[side] = [Turn(role, [said]) for role, said in zip(roles, pieces[1::2], strict=True)]
        return Conversation([])
    if "image" in sample.roles or "video" in sample.roles:
        return Conversation([Turn("user", [])], is_qa=True)
    start = _common_words(list(texts.values()))
    if len(texts) < 2 or not start.strip():
        raise sample.lacks("question", "no_text")
    sides |= {side: [Turn("assistant", [text[len(start) :]])] for side, text in texts.items()}
    return Conversation([Turn("user", [start.rstrip()])])


def _common_words(texts: list[str]) -> str:
    """The whole words with which all texts begin."""
    columns = zip(*(re.findall(r"\S*\s", text) for text in texts), strict=False)
    return "".join(words[0] for words in itertools.takewhile(lambda words: len(set(words)) == 1, columns))


def _answer_start(turns: list[Turn]) -> int:
    """Where the last answer begins, or the end if the turns are a prompt."""
    return len(turns) - 1 if turns and turns[-1].role == "assistant" else len(turns)


def _after(prompt: list[Turn], side: list[Turn]) -> list[Turn]:
    """The whole conversation of one side."""
    asked = [turn.text.strip() for turn in prompt if turn.role == "user"]
    if side[0].role == "assistant" or not asked:
        return prompt + side
    if not any(asked[0] in turn.text for turn in side if turn.role == "user"):
        _refuse("the chosen or rejected conversation does not hold the row's prompt")
    return side if side[0].role == "system" else [turn for turn in prompt if turn.role == "system"] + side


def _shared_turns(chosen: list[Turn], rejected: list[Turn]) -> int:
    count = 0
    while count < min(len(chosen), len(rejected)) - 1 and chosen[count] == rejected[count]:
        count += 1
    return count


def _check_rejected(sample: Sample, found: Conversation, name: str) -> None:
    if not found.prompt_turns or {found.turns[found.prompt_turns].role, found.rejected[0].role} != {"assistant"}:
        _refuse(f"{name} has another prompt than the chosen answer")
    if media_of(found.rejected):
        _refuse(f"{name} has media of its own, and the two answers must share theirs")
    last = found.rejected[-1]
    if last.role != "assistant" or not (last.text.strip() or last.tool_calls):
        _refuse(f"{name} does not end with an answer")
    row = sample.row
    for other, value in row.items():
        words = words_of(row.spelled(other))
        if "rejected" in words and (
            role := next(iter({word.rstrip("s") for word in words} & {"image", "video", "tool"}), None)
        ):
            same = sample.roles.get(role) or ["tools"]
            if value != row.peek(same[0]):
                _refuse(f"{other} gives the rejected answer other {role}s, and the two answers must share theirs")
            row.used.add(other)


def _refuse(problem: str) -> NoReturn:
    raise BadSample("bad_preference", problem)
