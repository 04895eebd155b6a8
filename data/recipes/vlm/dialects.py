"""Rows in the LLaVA, messages, VideoChat and caption dialects, all to one kind of conversation."""

import math
import re
from typing import Any

from ...errors import BadSample
from ...media.images import looks_like_picture
from ...sample import IMAGE_TYPES, Sample, as_text, is_missing, parse_json
from .conversation import Conversation, Media, Turn, media_of

_ROLES = {
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
    "model": "assistant",
    "system": "system",
}
# The line feed beside a placeholder belongs to the dialect, not to the text.
_PLACEHOLDER = re.compile(r"\n?<(image|video)>\s*\Z|<(image|video)>\n?")


def read_conversation(sample: Sample, needs_answer: bool = True) -> Conversation:
    entries, media = sample.find("conversation"), _row_media(sample)
    if entries is None:
        if not (captions := sample.captions()):
            raise sample.lacks("conversation" if sample.config.conversation_field else "text", "no_text")
        if not media:
            raise sample.lacks("image", "no_media")
        return Conversation([Turn("user", [*media]), Turn("assistant", [])], captions=captions)
    if isinstance(entries, bytes | str):
        entries = parse_json(entries, "the conversation")
    if isinstance(entries, dict) and all(isinstance(column, list) for column in entries.values()):
        entries = [
            dict(zip(entries, row, strict=False)) for row in zip(*entries.values(), strict=False)
        ]  # as `datasets` stores them
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadSample("bad_conversation", f"expected a list of turns, found {entries!r:.80}")
    entries = [
        {name.strip().lower(): value for name, value in entry.items() if not is_missing(value)} for entry in entries
    ]
    turns = [turn for index, entry in enumerate(entries) for turn in _read_turns(entry, index == 0, bool(media))]
    _match_media(turns, media, sample)
    conversation = _in_order(turns, as_text(sample.row["system"]) if "system" in sample.row else None)
    conversation.is_qa = "a" in entries[0]
    return conversation


def _row_media(sample: Sample) -> list[Media]:
    images, videos = sample.find("image"), sample.find("video")
    images = images if isinstance(images, list) else [images]
    if not isinstance(videos, list) or all(map(_is_picture, videos)):
        videos = [videos]  # one file, or one video as a list of frames
    start, end = (_seconds(sample.row.get(name), name) if videos[0] else None for name in ("start", "end"))
    return [Media("image", item) for item in images if item and not is_missing(item)] + [
        Media("video", item, start, end) for item in videos if item
    ]


def _is_picture(value: Any) -> bool:
    value = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
    if isinstance(value, bytes):
        return looks_like_picture(value)
    return isinstance(value, str) and (
        value.startswith("data:image") or value.lower().rpartition(".")[2] in set(IMAGE_TYPES) - {"gif"}
    )


def _seconds(value: Any, name: str) -> float | None:
    try:
        return None if value is None or not math.isfinite(float(value)) else float(value)
    except (TypeError, ValueError):
        raise BadSample("bad_time_range", f"{name} must be seconds, not {value!r:.40}") from None


def _read_turns(entry: dict[str, Any], first: bool, has_media: bool) -> list[Turn]:
    if "a" in entry or "q" in entry:
        instruction = as_text(entry.get("i", "")).strip() if first else ""
        question = " ".join(filter(None, (instruction, as_text(entry.get("q", "")).strip())))
        return [Turn("user", _split(question)), Turn("assistant", _split(as_text(entry.get("a", ""))))]
    named = entry.get("role", entry.get("from"))
    if (role := _ROLES.get(str(named).strip().lower())) is None:
        raise BadSample(
            "bad_conversation",
            f"a turn has the role {named!r} and the fields {', '.join(entry)}; known roles are {', '.join(_ROLES)}",
        )
    content = entry.get("content", entry.get("value", "" if role != "user" else None))
    if content is None:
        raise BadSample("bad_conversation", f"a user turn has no content or value; its fields are {', '.join(entry)}")
    if not isinstance(content, list):
        return [Turn(role, _split(as_text(content)))]
    return [Turn(role, [piece for part in content for piece in _read_part(part, has_media)])]


def _read_part(part: Any, has_media: bool) -> list[str | Media]:
    if not isinstance(part, dict):
        return _split(as_text(part))
    part = {name.strip().lower(): value for name, value in part.items() if not is_missing(value)}
    kind = (
        str(part.get("type") or next((name for name in ("image", "image_url", "video") if name in part), "text"))
        .strip()
        .lower()
    )
    if kind == "text":
        text = as_text(part.get("text", ""))
        return _split(text) if has_media else [text]
    if kind.removesuffix("_url") not in ("image", "video"):
        raise BadSample("bad_conversation", f"a part has the type {kind!r}; known are text, image, video and image_url")
    value = part.get(kind) or part.get("path") or part.get("url") or None
    start, end = (_seconds(part.get(name, part.get(f"video_{name}")), name) for name in ("start", "end"))
    return [Media(kind.removesuffix("_url"), value, start, end)]


def _split(text: str) -> list[str | Media]:
    parts: list[str | Media] = []
    at = 0
    for match in _PLACEHOLDER.finditer(text):
        parts += [text[at : match.start()], Media(match[1] or match[2])]
        at = match.end()
    return [part for part in (*parts, text[at:]) if part != ""]


def _match_media(turns: list[Turn], media: list[Media], sample: Sample) -> None:
    """Fill each placeholder. Media of a kind that has no placeholder go in front of the first question."""
    slots = [slot for slot in media_of(turns) if slot.value is None]
    if media and all(item.kind == "video" for item in media) and all(slot.kind == "image" for slot in slots):
        for slot in slots:  # LLaVA-Video's files mark a video with <image>
            slot.kind = "video"
    unplaced: list[str | Media] = []
    for kind in ("image", "video"):
        open_slots, items = [slot for slot in slots if slot.kind == kind], [item for item in media if item.kind == kind]
        if not open_slots:
            given = [slot.value for slot in media_of(turns)]
            given += [sample.member(value) for value in given if isinstance(value, str)]
            unplaced += [item for item in items if item.value not in given]
        elif len(open_slots) != len(items):
            raise BadSample(
                "placeholder_mismatch", f"the row has {len(open_slots)} <{kind}> placeholders and {len(items)} {kind}s"
            )
        for slot, item in zip(open_slots, items, strict=False):
            slot.value = item.value
            slot.start, slot.end = (item.start, item.end) if slot.start is slot.end is None else (slot.start, slot.end)
    if first := next((turn for turn in turns if turn.role == "user"), None):
        first.parts[:0] = unplaced


def _in_order(turns: list[Turn], system: str | None) -> Conversation:
    """Templates show media only in user turns, so those of other turns move to the nearest one."""
    waiting: list[str | Media] = []
    if turns and turns[0].role == "system":
        system, waiting, turns = turns[0].text, [*media_of(turns[:1])], turns[1:]
    while turns and turns[-1].role != "assistant":
        turns.pop()
    if not turns:
        raise BadSample("no_answer", "the row has no assistant turn")
    if turns[0].role != "user" or any(turn.role == "system" for turn in turns):
        raise BadSample(
            "bad_conversation",
            "the turns must start with the user's, after at most one system turn; "
            f"found {', '.join(t.role for t in turns)}",
        )
    user = turns[0]
    user.parts[:0] = waiting
    for turn in turns:
        if turn.role == "user":
            user = turn
        elif not turn.text.strip():
            raise BadSample("no_answer", "an assistant turn is empty")
        else:
            user.parts, turn.parts = [*user.parts, *media_of([turn])], [turn.text]
    return Conversation(turns, system)
