"""Which pictures a row is about. `holdout` hashes the answer, so that all rows about one picture stay on one side."""

import posixpath
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..row import is_empty, unpacked
from .kinds import decode_base64, is_held, medium_kind

if TYPE_CHECKING:
    from ..sample import Sample

_TEXT_OF_TURNS = {"content", "text", "q", "a", "user", "assistant", "question", "answer"}
_FORMAT_1_TYPES = {
    "image": ("jpg", "jpeg", "png", "webp", "bmp", "tif", "tiff", "ppm", "avif", "gif"),
    "video": ("mp4", "webm", "mkv", "avi", "mov", "m4v"),
}
_FORMAT_1_NAMES = {"image": ("image", "images", "img"), "video": ("video", "videos")}


def media_identities(sample: "Sample") -> list[str]:
    """A path in its plainest spelling, or a checksum of content that the row holds. A list of frames is one medium."""
    images, videos = sample.find("image"), sample.find("video")
    values = images if isinstance(images, list) else [images]
    are_clips = isinstance(videos, list) and bool(videos) and medium_kind(videos[0]) != "image"
    values = values + (videos if are_clips else [videos])
    for name, value in sample.row.items():
        is_chosen = name == sample.chosen("conversation")
        if is_chosen or name in ("conversations", "conversation", "messages", "prompt", "chosen"):
            values = [*values, *_in_turns(unpacked(value))]
    return list(dict.fromkeys(_identity(value, sample) for value in values if not is_empty(value)))


def _in_turns(value: Any) -> Iterator[Any]:
    for item in value if isinstance(value, list) else [value]:
        for name, inner in item.items() if isinstance(item, dict) else ():
            first = inner[0] if isinstance(inner, list) and inner else inner
            is_text = name in _TEXT_OF_TURNS or (name == "value" and item.get("type", "text") == "text")
            if is_text or not medium_kind(first):
                yield from _in_turns(inner)
            else:
                yield from inner if isinstance(inner, list) and name != "video" else [inner]


def _identity(value: Any, sample: "Sample") -> str:
    value = value[0] if isinstance(value, list) else value
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, str) and is_held(value):
        try:
            value = decode_base64(value.rpartition(",")[2])
        except ValueError:
            return value  # the recipe reports it
    if isinstance(value, str) and sample.row.members:
        value = sample.member(value) or value
    if isinstance(value, bytes):
        return f"{len(value)} {zlib.crc32(value)}"
    path = str(value).strip().removeprefix("file://").replace("\\", "/")
    if "://" in path:
        return path
    root = posixpath.abspath(sample.path_of(""))
    return posixpath.normpath(path).removeprefix(root + "/")


def released_media_key(sample: "Sample") -> str:
    """The first medium as format 1 of the stream found and spelled it. Stored runs rely on every detail of this."""
    row = _format_1_row(sample)
    for kind in ("image", "video"):
        value = _format_1_medium(sample, row, kind)
        value = value[0] if isinstance(value, list) else value
        value = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
        if isinstance(value, str):
            return value.replace("\\", "/")
        if isinstance(value, bytes):
            return str(row.get("image_id", f"{len(value)} {zlib.crc32(value)}"))
    chosen = sample.chosen("conversation")
    names = [chosen] if chosen else ["conversations", "messages", "qa", "conversation"]
    turns = next((row[name] for name in names if name in row), None)
    for turn in turns if isinstance(turns, list) else []:
        parts = turn.get("content") if isinstance(turn, dict) else None
        for part in parts if isinstance(parts, list) else []:
            if isinstance(part, dict) and (value := part.get("image") or part.get("video") or part.get("image_url")):
                return str(value)
    return sample.key


def _format_1_row(sample: "Sample") -> dict[str, Any]:
    def named(fields: dict[str, Any]) -> dict[str, Any]:
        return {name.strip().lower(): value for name, value in fields.items() if not is_empty(value)}

    inner, row = sample.row.peek("json"), named(sample.fields)
    if not isinstance(inner, dict):
        return row
    plain = inner = named(inner)
    types = _FORMAT_1_TYPES["image"] + _FORMAT_1_TYPES["video"]
    lists = [inner[name] for name in ("image", "images") if isinstance(inner.get(name), list)]
    files = [str(path).rpartition("/")[2].lower() for path in lists[0]] if len(lists) == 1 else []
    names_members = len(files) > 1 and all(name in row or name.partition(".")[2] in row for name in files)
    if not names_members and any(name.rpartition(".")[2] in types for name in row):
        media_names = types + _FORMAT_1_NAMES["image"] + _FORMAT_1_NAMES["video"]
        plain = {name: value for name, value in inner.items() if name not in media_names}
    return plain | {f"json.{name}": value for name, value in inner.items()} | row


def _format_1_medium(sample: "Sample", row: dict[str, Any], kind: str) -> Any:
    if chosen := sample.chosen(kind):
        return row.get(chosen)
    free = [name for name in row if name not in (sample.chosen("image"), sample.chosen("video"))]
    for name in _FORMAT_1_TYPES[kind] + _FORMAT_1_NAMES[kind]:
        if name in free:
            return row[name]
    members = [n for n in free if n.rpartition(".")[2] in _FORMAT_1_TYPES[kind] and not n.startswith("json.")]
    return row[min(members, key=lambda name: (len(name), name))] if members else None
