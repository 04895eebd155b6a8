"""A raw sample, and the conventions by which its fields are found."""

import json
import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .errors import BadSample
from .settings import SourceConfig

IMAGE_TYPES = ("jpg", "jpeg", "png", "webp", "bmp", "tif", "tiff", "ppm", "avif", "gif")
VIDEO_TYPES = ("mp4", "webm", "mkv", "avi", "mov", "m4v")
_TEXT_MEMBERS = ("txt", "text", "caption", "cls")
_CONVENTIONS = {
    "image": (*IMAGE_TYPES, "image", "images", "img"),
    "video": (*VIDEO_TYPES, "video", "videos"),
    "text": ("captions", "txt", "caption", "text"),
    "label": ("cls", "label"),
    "conversation": ("conversations", "messages", "qa", "conversation"),
}


@dataclass
class Sample:
    """Undecoded fields. A shard yields one with `error` set for a row that it could not read."""

    key: str
    fields: dict[str, Any]
    origin: str  # the file, and where in it
    folder: str = ""  # where relative media paths start, unless the source has a `root`
    error: BadSample | None = None
    source: str = ""
    config: SourceConfig = field(default_factory=lambda: SourceConfig(""))
    place: tuple[int, int] = (0, 0)  # shard and row: unlike the key, always unique
    class_names: dict[str, list[str]] = field(default_factory=dict)  # for a field of class numbers, as its file says

    @cached_property
    def row(self) -> dict[str, Any]:
        """The fields that have a value, by lower-case name, with those inside `json` as well."""
        if self.error:
            raise self.error
        row = _named(self.fields)
        inner = row.get("json")
        if isinstance(inner, bytes | str):
            inner = row["json"] = parse_json(inner, self.origin)
        if not isinstance(inner, dict):
            return row
        inner = _named(inner)
        own_media = any(name.rpartition(".")[2] in IMAGE_TYPES + VIDEO_TYPES for name in row)
        if own_media and not self._names_members(inner, row):  # then `json` only recalls where the file once lay
            inner_plain = {k: v for k, v in inner.items() if k not in _CONVENTIONS["image"] + _CONVENTIONS["video"]}
        else:
            inner_plain = inner
        return inner_plain | {f"json.{name}": value for name, value in inner.items()} | row

    def own_fields(self) -> dict[str, Any]:
        """The row for a task's own use: `row` without the bytes of its media, and with its text members as text."""
        return {name: _without_media(name, value) for name, value in self.row.items() if not _is_media(name, value)}

    def find(self, kind: str) -> Any:
        """The value of the `image`, `video`, `text`, `label` or `conversation` field, or None."""
        chosen = getattr(self.config, f"{kind}_field")
        if chosen:
            return self.row.get(chosen.lower())
        taken = {(name or "").lower() for name in (self.config.image_field, self.config.video_field)}
        for name in _CONVENTIONS[kind]:
            if name in self.row and name not in taken:
                return self.row[name]
        if kind in ("image", "video"):  # members such as `0.jpg` and `1.jpg`
            types = IMAGE_TYPES if kind == "image" else VIDEO_TYPES
            names = [
                n for n in self.row if n.rpartition(".")[2] in types and n not in taken and not n.startswith("json.")
            ]
            return [self.row[name] for name in sorted(names, key=lambda name: (len(name), name))] or None
        return None

    def lacks(self, kind: str, reason: str) -> BadSample:
        chosen = getattr(self.config, f"{kind}_field")
        wanted = repr(chosen) if chosen else " or ".join(_CONVENTIONS[kind][:4])
        there = ", ".join(name if name.strip().lower() in self.row else f"{name} (empty)" for name in self.fields)
        return BadSample(reason, f"no {wanted} field; the fields are {there}. The source's {kind}_field chooses one")

    def captions(self) -> list[str]:
        """The non-empty captions, stripped."""
        value = self.find("text")
        texts = [
            as_text(item).strip() for item in (value if isinstance(value, list) else [value]) if not is_missing(item)
        ]
        return [text for text in texts if text]

    def label(self) -> int | str | None:
        value = self.find("label")
        if isinstance(value, bytes):
            text = as_text(value).strip()
            return int(text) if text.removeprefix("-").isdecimal() else text
        return value

    def media_key(self) -> str:
        """What `holdout` hashes, so that all rows about one picture fall on the same side."""
        for kind in ("image", "video"):
            value = self.find(kind)
            value = value[0] if isinstance(value, list) else value
            value = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
            if isinstance(value, str):
                return value.replace("\\", "/")
            if isinstance(value, bytes):
                return str(self.row.get("image_id", f"{len(value)} {zlib.crc32(value)}"))
        turns = self.find("conversation")
        for turn in turns if isinstance(turns, list) else []:
            parts = turn.get("content") if isinstance(turn, dict) else None
            for part in parts if isinstance(parts, list) else []:
                if isinstance(part, dict) and (
                    value := part.get("image") or part.get("video") or part.get("image_url")
                ):
                    return str(value)
        return self.key

    def member(self, path: str) -> bytes | None:
        """The member of this sample's own shard entry that a path names."""
        value = _member(self.row, path)
        return value if isinstance(value, bytes) else None

    @staticmethod
    def _names_members(inner: dict[str, Any], row: dict[str, Any]) -> bool:
        paths = [inner[name] for name in ("image", "images") if isinstance(inner.get(name), list)]
        return len(paths) == 1 and len(paths[0]) > 1 and all(_member(row, str(path)) for path in paths[0])


def _is_media(name: str, value: Any) -> bool:
    return isinstance(value, bytes) and name.rpartition(".")[2] not in _TEXT_MEMBERS


def _without_media(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_media(key, item) for key, item in value.items() if not _is_media(key, item)}
    if isinstance(value, list):
        return [_without_media(name, item) for item in value if not _is_media(name, item)]
    return as_text(value) if isinstance(value, bytes) else value


def _member(row: dict[str, Any], path: str) -> Any:
    name = path.rpartition("/")[2].lower()
    return row.get(name) or row.get(name.partition(".")[2])


def _named(fields: dict[str, Any]) -> dict[str, Any]:
    return {name.strip().lower(): value for name, value in fields.items() if not _empty(value)}


def is_missing(value: Any) -> bool:
    """Null, or the NaN that pandas writes for it."""
    return value is None or (isinstance(value, float) and value != value)


def _empty(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_empty, value))
    if isinstance(value, dict):
        return all(map(_empty, value.values()))
    return is_missing(value) or (isinstance(value, str | bytes) and (not value or value.isspace()))


def decode_text(raw: bytes) -> str:
    """UTF-8, or UTF-16 with its byte-order mark."""
    return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def as_text(value: Any) -> str:
    """A field as text that a tokenizer accepts."""
    try:
        text = decode_text(value) if isinstance(value, bytes) else value
        if isinstance(text, int | float):
            return str(text)
        if not isinstance(text, str):
            raise BadSample("bad_text", f"expected text, found {text!r:.80}")
        text.encode()  # JSON can spell half of a surrogate pair
    except UnicodeError as error:
        raise BadSample("bad_text", f"the text is not valid UTF-8 ({error})") from None
    return text.replace("\r\n", "\n")


def parse_json(raw: bytes | str, origin: str) -> Any:
    try:
        return json.loads(decode_text(raw) if isinstance(raw, bytes) else raw, strict=False)
    except (ValueError, RecursionError) as error:
        raise BadSample("invalid_json", f"{origin} is not valid UTF-8 JSON ({error})") from None


def row_key(fields: dict[str, Any], fallback: str) -> str:
    """A row's own identifier, where it has one."""
    named = {name.strip().lower(): value for name, value in fields.items()}
    for name in ("__key__", "key", "id", "image_id"):
        if isinstance(named.get(name), str | int) and named[name] != "":
            return str(named[name])
    return fallback
