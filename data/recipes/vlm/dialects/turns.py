"""Lists of turns in every spelling: who speaks, and what a turn holds beside its text."""

from typing import Any

from ....errors import BadSample
from ....row import Row, as_text, parse_json, unpacked, words_of
from ....sample import Sample
from ..conversation import Conversation, Turn
from .content import CONTENT_FIELDS, read_content
from .flags import is_trained, refuse_odd_flag
from .media import media_in_turn
from .options import with_options
from .reasoning import read_reasoning
from .tools import read_calls

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool_call", "function_call"), "call"),
    **dict.fromkeys(("tool", "observation", "tool_response", "function", "function_response", "ipython"), "tool"),
}
_SPEAKER = ("role", "from", "speaker", "author")
_ASKS = ("q", "question", "user", "human", "input", "query", "prompt", "instruction")
_ANSWERS = ("a", "answer", "assistant", "gpt", "output", "response", "bot")
_TURNS_WORDS = {
    "texts",
    "turns",
    "dialog",
    "dialogue",
    "chat",
    "conversation",
    "conversations",
    "messages",
    "qa",
    "qas",
}


def find_turns(sample: Sample) -> Conversation | None:
    """The row's conversation: under its usual name, or else the one field that has the shape of one."""
    question = sample.chosen("question")
    if question and not sample.chosen("conversation") and sample.row.follow(question) is not None:
        return None
    value = sample.find("conversation")
    if value is None and not sample.chosen("conversation") and not sample.chosen("text"):
        name = _field_shaped_like_turns(sample.row)
        if name:
            sample.roles["conversation"], value = [name], sample.row[name]
    return None if value is None else read_turns(sample, sample.roles["conversation"][0], value)


def _field_shaped_like_turns(row: Row) -> str | None:
    names = [name for name, value in row.items() if _is_whole_conversation(row.spelled(name), value)]
    if len(names) > 1:
        raise BadSample("unread_field", f"{' and '.join(names)} all hold turns: conversation_field chooses one")
    if not names:
        return None
    rival = row.first("captions", "txt", "caption", "text", "question", "instruction", "prompt", "chosen", "rejected")
    if rival and not words_of(row.spelled(names[0])) & _TURNS_WORDS:
        raise BadSample(
            "unread_field",
            f"{row.spelled(names[0])} holds turns, and {row.spelled(rival)} may be what is meant: "
            "name the first in the source's conversation_field, or in its ignore_fields",
        )
    return names[0]


def holds_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    names = {str(name).strip().lower() for name in first}
    return bool(
        (names.intersection(_SPEAKER) and names.intersection((*CONTENT_FIELDS, "tool_calls")))
        or (names.intersection(_ASKS) and names.intersection(_ANSWERS))
    )


def _is_whole_conversation(name: str, value: Any) -> bool:
    if isinstance(value, bytes) and name.lower().endswith(".json"):  # a shard's member, such as `chat.json`
        value = value.decode(errors="replace").strip()
    if isinstance(value, str) and value.startswith("["):
        value = unpacked(value)
    if not isinstance(value, list | dict) or not value:
        return False
    value = _as_list(value)
    if name.lower() == "texts" and isinstance(value, list) and value and isinstance(value[0], dict):
        return True
    if not isinstance(value, list) or not holds_turns(value):
        return False
    if words_of(name) & {"prompt", "completion", "history", "chosen", "rejected", "output", "response"}:
        return False
    speaker = next((value for name, value in value[0].items() if name.strip().lower() in _SPEAKER), "user")
    return _ROLES.get(str(speaker).strip().lower()) in ("user", "system")  # and not, say, the speakers of a transcript


def read_turns(sample: Sample, name: str, value: Any) -> Conversation:
    """The turns of the field `name`. System turns are still among them, and tags are still text."""
    entries = [sample.row.open(name, entry) for entry in _entries(value)]
    if not entries[0].first(*_SPEAKER) and entries[0].first(*_ASKS, *_ANSWERS):
        return _read_pairs(name, entries)
    turns: list[Turn] = []
    answers = []
    for entry in _results_in_order(entries):
        role = _role_of(entry)
        turn = Turn("assistant" if role == "call" else role, [])
        results = read_content(entry, turn, role, sample)
        if turn.role == "assistant":
            answers.append(entry)
            _read_assistant_fields(entry, turn, sample)
        else:
            turn.parts[:0] = media_in_turn(entry, turn)
        turn.train = is_trained(entry, turn.role)
        if turn.role == "assistant" and turns and _is_continued(turns[-1], role):
            _join(turns[-1], turn)
        else:
            turns += results if results and not turn.parts else [*results, turn]
    refuse_odd_flag(answers)
    return Conversation(turns)


def _entries(value: Any) -> list[dict[str, Any]]:
    value = unpacked(value)
    if isinstance(value, bytes | str):
        value = parse_json(value, "the conversation")
    value = _as_list(value)
    entries = [value] if isinstance(value, dict) else value
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise BadSample("bad_conversation", f"expected a list of turns, found {value!r:.80}")
    return entries


def _as_list(value: Any) -> Any:
    """`datasets` may store a list of structs as a struct of lists."""
    if not isinstance(value, dict) or not all(isinstance(column, list) for column in value.values()):
        return value
    if len({len(column) for column in value.values()}) != 1:
        return value
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def _read_pairs(name: str, entries: list[Row]) -> Conversation:
    """VideoChat's `q`, `a` and `i`, FineVision's `user` and `assistant`, and their like."""
    instruction = as_text(entries[0].get("i", "")).strip()
    found = Conversation([], is_qa=True, instruction=instruction)
    found.independent = name in ("qa", "texts") or bool(entries[0].first("q", "question"))
    if "system" in entries[0]:
        found.turns.append(Turn("system", [as_text(entries[0]["system"])]))
    for entry in entries:
        question, answer = entry.take(*_ASKS), entry.take(*_ANSWERS)
        if entry is not entries[0] and entry.peek("i") == entries[0].peek("i"):
            entry.take("i")
        if question is None and (unread := [item.path for item in entry.unused() if isinstance(item.value, str)]):
            raise BadSample("unread_field", f"a pair has no question that is known by name, but it has {unread[0]}")
        question = as_text("" if question is None else question).strip()
        if entry is entries[0] and instruction:
            question = f"{instruction} {question}".strip()
        question, found.choices, answer = with_options(entry, question, answer)
        user = Turn("user", [question] if question else [])
        user.parts[:0] = media_in_turn(entry, user)
        found.turns.append(user)
        if answer is not None or entry is not entries[-1]:
            text = as_text("" if answer is None else answer)
            found.turns.append(Turn("assistant", [text], is_trained(entry, "assistant"), read_reasoning(entry)))
    return found


def _role_of(entry: Row) -> str:
    speaker = entry.take(*_SPEAKER)
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        fields = ", ".join(map(entry.spelled, entry))
        known = "user, assistant, system, tool_call and tool, and their usual other names"
        raise BadSample(
            "bad_conversation", f"a turn has the role {speaker!r} and the fields {fields}; known roles are {known}"
        )
    return role


def _read_assistant_fields(entry: Row, turn: Turn, sample: Sample) -> None:
    turn.reasoning = turn.reasoning or read_reasoning(entry)
    if "channel" in entry and entry["channel"] == "analysis" and not turn.reasoning:  # OpenAI's Harmony format
        turn.reasoning, turn.parts = turn.text.strip(), []
    for name in list(entry):
        words = words_of(entry.spelled(name))
        if words & {"call", "calls"} and words <= {"call", "calls", "tool", "function"} and entry.peek(name):
            turn.tool_calls += read_calls(entry, name, entry[name], sample)


def _is_continued(turn: Turn, next_role: str) -> bool:
    """A call in a turn of its own belongs to the answer before it, and reasoning alone to the answer after it."""
    only_reasons = turn.reasoning and not turn.parts and not turn.tool_calls
    return turn.role == "assistant" and bool(next_role == "call" or only_reasons)


def _join(turn: Turn, rest: Turn) -> None:
    if turn.train != rest.train:
        raise BadSample("unread_field", "the text, calls and reasoning of one answer have different loss flags")
    turn.parts += rest.parts
    turn.tool_calls += rest.tool_calls
    turn.reasoning = "\n".join(filter(None, (turn.reasoning, rest.reasoning)))


def _results_in_order(entries: list[Row]) -> list[Row]:
    """Templates pair results with calls by position, so results that name their call are put in the calls' order."""
    ordered = list(entries)
    for index, entry in enumerate(entries):
        calls = entry.peek("tool_calls")
        if isinstance(calls, list):
            ids = [call.get("id") for call in calls if isinstance(call, dict)]
            results = entries[index + 1 : index + 1 + len(ids)]
            if all((answered := result.get("tool_call_id")) and answered in ids for result in results):
                results.sort(key=lambda result: ids.index(result["tool_call_id"]))
                ordered[index + 1 : index + 1 + len(ids)] = results
    return ordered
