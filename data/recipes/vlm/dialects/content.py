"""What one turn says: a string, typed parts, a tool call, or a tool's result."""

import re
from typing import Any

from ....errors import BadSample
from ....row import Row, as_text
from ....sample import Sample
from ..conversation import Turn
from .media import medium_in_blob, medium_in_part
from .reasoning import REASONING_WORDS, split_thought
from .tools import as_json, read_calls

CONTENT_FIELDS = ("content", "value", "text", "parts", "message")
_BLOBS = ("inline_data", "inlinedata", "file_data", "filedata")


def read_content(entry: Row, turn: Turn, role: str, sample: Sample) -> list[Turn]:
    """Fill `turn`. Returns the tool results that stand among its parts."""
    name = entry.first(*CONTENT_FIELDS)
    if name is None:
        if role != "assistant":
            fields = ", ".join(map(entry.spelled, entry))
            raise BadSample("bad_conversation", f"a {role} turn has no content or value; its fields are {fields}")
        return []
    content = entry[name]
    if role == "call":
        turn.reasoning, content = split_thought(content)
        turn.tool_calls += read_calls(entry, name, content, sample)
        return []
    if role == "tool" and not _holds_parts(content):
        is_data = isinstance(content, dict | list)
        *earlier, last = _unwrapped(as_text(as_json(content, sample) if is_data else content))
        turn.parts.append(last)
        return [Turn("tool", [text]) for text in earlier]
    results = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            turn.parts.append(as_text(part))
        elif result := _read_part(entry.open(name, part), turn, sample):
            results.append(result)
    turn.parts = [part for part in turn.parts if part != ""]
    return results


def _unwrapped(text: str) -> list[str]:
    """Hermes' files hold one or more results inside the very tags that a template adds."""
    inner = text.strip()
    if not (inner.startswith("<tool_response>") and inner.endswith("</tool_response>")):
        return [text]
    inner = inner.removeprefix("<tool_response>").removesuffix("</tool_response>")
    return [result.strip() for result in re.split(r"</tool_response>\s*<tool_response>", inner)]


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
    if part.peek("thought") is True and part.take("thought"):  # Gemini's mark on a text part
        kind = "reasoning"
    if (blob := part.first(*_BLOBS)) and isinstance(part.peek(blob), dict):
        turn.parts.append(medium_in_blob(part, blob))
    elif kind.removesuffix("_url") in ("image", "video"):
        turn.parts.append(medium_in_part(part, kind))
    elif kind == "text":
        if turn.tool_calls:
            raise BadSample("bad_conversation", f"{part.path}text follows a tool call; templates put calls last")
        turn.parts.append(_text_of(part, "text"))
    elif kind in REASONING_WORDS and turn.role == "assistant":
        turn.reasoning += _text_of(part, kind)
    elif kind in ("tool_call", "tool_use", "function_call") and turn.role == "assistant":
        name = part.first("value", "content", kind)
        turn.tool_calls += read_calls(part, name, part[name], sample) if name else read_calls(part, "", part, sample)
    elif kind == "tool_result":
        result = Turn("tool", [])
        read_content(part, result, "tool", sample)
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
