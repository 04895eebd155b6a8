"""The fields that no reader used. Most are only reported; one that would change the row's meaning refuses it."""

import re

from ....errors import BadSample, DataError
from ....media.finding import kind_of_id
from ....media.unused import unused_media
from ....row import Unused, is_empty, unpacked, words_of
from ....sample import Sample
from ..conversation import Conversation, Media, media_of
from .flags import refuse_unread_flags
from .turns import holds_turns

_REASONING = {"reasoning", "thinking", "thought", "thoughts", "rationale", "cot", "scratchpad", "analysis"}
_CALLS = {"tool", "tools", "call", "calls", "function", "functions"}
_TIMES = {"time", "sec", "secs", "second", "seconds", "s", "ms", "frame", "timestamp", "clip", "segment"}
_A_MEDIUM = {"image": "an image", "video": "a video", "audio": "audio"}


def refuse_unused_media(sample: Sample, media: list[Media]) -> None:
    """A medium is never dropped. This stops the source, since its other rows will have the same field."""
    where = f"source {sample.source}, {sample.origin}"
    for path, kind in unused_media(sample, [item.value for item in media]):
        raise DataError(
            f"{where}: the field {path} holds {_A_MEDIUM[kind]}, which would be left out. {_remedy(sample, kind)}; "
            f"ignore_fields: [{path}] leaves it out on purpose. The fields are {sample.field_names()}"
        )
    if media or sample.layout == "captions":
        return
    for name in sample.row:
        meant = kind_of_id(sample.row.spelled(name))
        if meant and not any(meant in other.lower() and is_empty(value) for other, value in sample.fields.items()):
            raise DataError(
                f"{where}: the field {name} refers to a medium, and the row has none. Put its path in a field; "
                f"ignore_fields: [{name}] trains on the text alone"
            )


def _remedy(sample: Sample, kind: str) -> str:
    if kind == "audio":
        return "No model here takes audio"
    if kind in sample.roles:
        taken = " and ".join(sample.roles[kind])
        return f"{taken} is loaded; the source's {kind}_field chooses another field, and one field may list several"
    if chosen := sample.chosen(kind):
        return f"The source's {kind}_field names {chosen!r}, and the row has no {chosen!r} field"
    return f"The source's {kind}_field loads it"


def refuse_leftovers(sample: Sample, conversation: Conversation) -> None:
    for item in sample.row.unused():
        if not conversation.captions:
            refuse_unread_flags(item, sample.row)
        if meaning := _meaning_of(item, sample, conversation):
            raise BadSample(
                "unread_field",
                f"{item.path} may hold {meaning}, which is not read in this form. "
                "If it does not matter, list it in the source's ignore_fields",
            )


def _meaning_of(item: Unused, sample: Sample, conversation: Conversation) -> str | None:
    words = words_of(item.name)
    if "video" in sample.roles and words & {"start", "begin", "end"} and words & _TIMES and not sample.row.members:
        return "the part of the video that is meant (`start` and `end` give it, in seconds)"
    if not isinstance(item.value, str | list | dict):
        return None
    if "video" in sample.roles and _lists_frame_times(item, conversation):
        return "the times of the frames (`fps` gives their rate)"
    if conversation.captions:
        is_question = isinstance(item.value, dict) and any("question" in words_of(str(name)) for name in item.value)
        return "a question" if is_question and holds_turns(item.value) else None
    if _lists_options(item, sample, conversation):
        return "the options that the answer's letter stands for (`choices` lists them)"
    if not item.nested or item.path.startswith("json."):
        return None
    if words & _REASONING and not words & {"effort", "type", "mode", "id", "signature"}:
        is_copy = any(turn.reasoning == str(item.value).strip() for turn in conversation.turns)
        return None if is_copy else "reasoning"
    value = unpacked(item.value)
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict) and (words & _CALLS or first.keys() & {"function", "arguments"}):
        return "tool calls"
    return None


def _lists_frame_times(item: Unused, conversation: Conversation) -> bool:
    if not isinstance(item.value, list) or not words_of(item.name) & {"time", "times", "timestamps", "seconds"}:
        return False
    clips = [clip.value for clip in media_of(conversation.turns) if clip.kind == "video" and not clip.fps]
    return any(isinstance(frames, list) and len(frames) == len(item.value) for frames in clips)


def _lists_options(item: Unused, sample: Sample, conversation: Conversation) -> bool:
    """A list of texts beside a flat question whose answer is a letter, and which lists no options itself."""
    if "question" not in sample.roles or conversation.choices or len(conversation.turns) < 2:
        return False
    question, answer = (turn.text.strip() for turn in conversation.turns[-2:])
    if not re.fullmatch("[A-J]", answer) or re.search(rf"\b{answer}[.:)]", question):
        return False
    value = unpacked(item.value)
    return isinstance(value, list) and len(value) > 1 and all(isinstance(option, str) for option in value)
