"""Lists of turns in every spelling: who speaks, and what a turn holds beside its text."""

from typing import Any

from ....errors import BadSample
from ....row import Row, as_text, parse_json, unpacked, words_of
from ....sample import Sample
from ..conversation import Conversation, Turn
from .flags import is_trained, refuse_odd_flag
from .media import media_in_turn, medium_in_part
from .options import with_options
from .tools import as_json, read_calls

_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool_call", "function_call"), "call"),
    **dict.fromkeys(("tool", "observation", "tool_response", "function", "function_response", "ipython"), "tool"),
}
_SPEAKER = ("role", "from", "speaker", "author")
_CONTENT = ("content", "value", "text", "parts", "message")
_ASKS = ("q", "question", "user", "human", "input", "query", "prompt", "instruction")
_ANSWERS = ("a", "answer", "assistant", "gpt", "output", "response", "bot")
_REASONING_WORDS = {"reasoning", "thinking", "think", "thought", "thoughts", "cot"}
_REASONING_EXTRAS = {"content", "text", "chain", "of", "trace", "process", "steps", "inner"}


def find_turns(sample: Sample) -> Conversation | None:
    """The row's conversation: under its usual name, or else the one field that has the shape of one."""
    value = sample.find("conversation")
    if value is None and not sample.chosen("conversation") and not sample.chosen("text"):
        names = [name for name, value in sample.row.items() if _is_whole_conversation(name, value)]
        if len(names) > 1:
            raise BadSample("unread_field", f"{' and '.join(names)} all hold turns: conversation_field chooses one")
        if names:
            sample.roles["conversation"], value = names, sample.row[names[0]]
    return None if value is None else read_turns(sample, sample.roles["conversation"][0], value)


def holds_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    names = {str(name).strip().lower() for name in first}
    return bool(
        (names.intersection(_SPEAKER) and names.intersection((*_CONTENT, "tool_calls")))
        or (names.intersection(_ASKS) and names.intersection(_ANSWERS))
    )


def _is_whole_conversation(name: str, value: Any) -> bool:
    if isinstance(value, str) and value.startswith("[{"):
        value = unpacked(value)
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
        results = _read_content(entry, turn, role, sample)
        if turn.role == "assistant":
            answers.append(entry)
            _read_assistant_fields(entry, turn, sample)
        else:
            turn.parts[:0] = media_in_turn(entry, turn)
        turn.train = is_trained(entry, turn.role)
        if role == "call" and turns and turns[-1].role == "assistant":
            _add_parallel_calls(turns[-1], turn)
        else:
            turns += results if results and not turn.parts else [*results, turn]
    refuse_odd_flag(answers)
    return Conversation(turns)


def _entries(value: Any) -> list[dict[str, Any]]:
    value = unpacked(value)
    if isinstance(value, bytes | str):
        value = parse_json(value, "the conversation")
    if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
        rows = zip(*value.values(), strict=False)  # as `datasets` stores a list of structs
        value = [dict(zip(value, row, strict=True)) for row in rows]
    entries = [value] if isinstance(value, dict) else value
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise BadSample("bad_conversation", f"expected a list of turns, found {value!r:.80}")
    return entries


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


def _read_content(entry: Row, turn: Turn, role: str, sample: Sample) -> list[Turn]:
    """Fill `turn`. Returns the tool results that stand among its parts."""
    name = entry.first(*_CONTENT)
    if name is None:
        if role != "assistant":
            fields = ", ".join(map(entry.spelled, entry))
            raise BadSample("bad_conversation", f"a {role} turn has no content or value; its fields are {fields}")
        return []
    content = entry[name]
    if role == "call":
        turn.reasoning, content = _split_thought(content)
        turn.tool_calls += read_calls(entry, name, content, sample)
        return []
    if role == "tool" and not _holds_parts(content):
        is_data = isinstance(content, dict | list)
        turn.parts.append(as_text(as_json(content, sample) if is_data else content))
        return []
    results = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            turn.parts.append(as_text(part))
        elif result := _read_part(entry.open(name, part), turn, sample):
            results.append(result)
    turn.parts = [part for part in turn.parts if part != ""]
    return results


def _holds_parts(content: Any) -> bool:
    """Whether a tool's result is typed parts, and not data that happens to be a list."""
    kinds = ("text", "image", "image_url", "video", "video_url", "audio", "input_text", "input_image")
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _read_part(part: Row, turn: Turn, sample: Sample) -> Turn | None:
    """Add one typed part to `turn`, or return it if it is a tool's result."""
    kind = part.get("type") or part.first("image", "image_url", "video", "video_url") or "text"
    kind = str(kind).strip().lower().removeprefix("input_").removeprefix("output_")
    if kind.removesuffix("_url") in ("image", "video"):
        turn.parts.append(medium_in_part(part, kind))
    elif kind == "text":
        if turn.tool_calls:
            raise BadSample("bad_conversation", f"{part.path}text follows a tool call; templates put calls last")
        turn.parts.append(_text_of(part, "text"))
    elif kind in _REASONING_WORDS and turn.role == "assistant":
        turn.reasoning += _text_of(part, kind)
    elif kind in ("tool_call", "tool_use", "function_call") and turn.role == "assistant":
        name = part.first("value", "content", kind)
        turn.tool_calls += read_calls(part, name, part[name], sample) if name else read_calls(part, "", part, sample)
    elif kind == "tool_result":
        result = Turn("tool", [])
        _read_content(part, result, "tool", sample)
        return result
    else:
        known = "text, image, image_url, video and, from the assistant, reasoning and tool_call"
        raise BadSample("bad_conversation", f"a part has the type {kind!r}; known are {known}")
    return None


def _text_of(part: Row, kind: str) -> str:
    text = part.take(kind, "text", "value", "content")
    if text is None and (unread := next(part.unused(), None)):
        raise BadSample("unread_field", f"a {kind} part has no text or value, but it has {unread.path}")
    return as_text("" if text is None else text)


def _read_assistant_fields(entry: Row, turn: Turn, sample: Sample) -> None:
    turn.reasoning = turn.reasoning or read_reasoning(entry)
    for name in list(entry):
        words = words_of(entry.spelled(name))
        if words & {"call", "calls"} and words <= {"call", "calls", "tool", "function"} and entry.peek(name):
            turn.tool_calls += read_calls(entry, name, entry[name], sample)


def read_reasoning(fields: Row) -> str:
    """From `reasoning_content`, `thinking`, `chain_of_thought` or a field with a name like those."""
    for name, value in fields.items():
        words = words_of(fields.spelled(name))
        is_reasoning = words & _REASONING_WORDS and words <= _REASONING_WORDS | _REASONING_EXTRAS
        if is_reasoning and isinstance(value, str) and (text := as_text(fields[name]).strip()):
            return text
    return ""


def _split_thought(content: Any) -> tuple[str, Any]:
    """LLaMA-Factory lets a `function_call` turn open with its reasoning."""
    if isinstance(content, str) and content.lstrip().startswith("<think>") and "</think>" in content:
        thought, _, call = content.lstrip().removeprefix("<think>").partition("</think>")
        return as_text(thought).strip(), call
    return "", content


def _add_parallel_calls(turn: Turn, calls: Turn) -> None:
    """A call in a turn of its own belongs to the assistant's turn before it."""
    if turn.train != calls.train:
        raise BadSample("unread_field", "a tool call and the turn that it is part of have different loss flags")
    turn.tool_calls += calls.tool_calls
    turn.reasoning = "\n".join(filter(None, (turn.reasoning, calls.reasoning)))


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
