"""A raw sample, and the conventions by which its fields are found. What is found is recorded as used."""

import posixpath
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .errors import BadSample
from .media.finding import find_by_value, kind_by_name
from .media.identity import media_identities, released_media_key
from .media.kinds import IMAGE_TYPES, VIDEO_TYPES
from .media.members import in_stored_order, media_members, member_name, merge_json
from .row import Row, as_text, is_empty, is_missing, parse_json, unpacked
from .settings import SourceConfig

__all__ = ["IMAGE_TYPES", "VIDEO_TYPES", "Sample", "as_text", "is_missing", "parse_json", "row_key"]

_CONVENTIONS = {
    "image": (*IMAGE_TYPES, "image", "images", "img"),
    "video": (*VIDEO_TYPES, "video", "videos"),
    "text": ("captions", "txt", "caption", "text"),
    "label": ("cls", "label"),
    "conversation": ("conversations", "messages", "qa", "conversation"),
    "question": ("question",),
    "answer": ("answer", "answers"),
}
ROLES = tuple(_CONVENTIONS)  # a source can name the field of each, as `image_field` and so on
KEY_FIELDS = ("__key__", "key", "id", "image_id")
_MEDIA_NAMES = {kind: frozenset(_CONVENTIONS[kind]) for kind in ("image", "video")}
_TIMES = re.compile(r"start|end|time")
_TEXT_MEMBERS = ("txt", "text", "caption", "cls")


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
    columnar: bool = False  # from Arrow or parquet, which fill a struct with a null for each field of the other rows
    # What readers made of the row, for the report on its source: the layout, and the fields taken for each role.
    layout: str = field(default="", compare=False)
    roles: dict[str, list[str]] = field(default_factory=dict, compare=False)

    @cached_property
    def row(self) -> Row:
        """The fields that have a value, by lower-case name, with those inside a shard's `json` as well."""
        if self.error:
            raise self.error
        row = Row(self.config.ignore_fields)
        for name, value in self.fields.items():
            if not is_empty(value):
                row.add(name, value)
        row.members = media_members(row)
        inner = row.peek("json")
        if isinstance(inner, bytes | str):
            inner = row["json"] = parse_json(inner, self.origin)
        if isinstance(inner, dict):
            merge_json(row, inner)
        return row

    def own_fields(self) -> dict[str, Any]:
        """For a task's own use: `row` with its ignored and empty fields, no media bytes, and text members as text."""
        inner = self.row.peek("json")
        given = inner | self.fields if isinstance(inner, dict) else self.fields
        fields = {name.strip().lower(): value for name, value in given.items() if not is_missing(value)}
        fields |= self.row.hidden | dict(self.row.items())
        if isinstance(inner, dict):
            fields |= {f"json.{name.strip().lower()}": value for name, value in inner.items() if not is_empty(value)}
        return _without_media("", fields)

    def unused_fields(self) -> list[str]:
        """The fields, at any depth, that nobody has read so far. The key and copies of the caption count as read."""
        taken = [self.row.peek(name) for name in self.roles.get("text", ())]
        captions = [_plain(text) for value in taken for text in (value if isinstance(value, list) else [value])]
        paths = []
        for item in self.row.unused():
            is_key = item.path.lower() in KEY_FIELDS and str(item.value) == self.key
            is_copy = item.name.lower() in _CONVENTIONS["text"] and _plain(item.value) in captions
            if not is_key and not is_copy:
                paths.append(item.path)
        return list(dict.fromkeys(paths))

    def find(self, kind: str) -> Any:
        """The value of the `image`, `video`, `text`, `label`, `conversation`, `question` or `answer` field, or None."""
        if chosen := self.chosen(kind):
            names, value = [chosen], self.row.follow(chosen)
        elif kind in _MEDIA_NAMES:
            names = self._media_fields(kind)
            values = [self.row[name] for name in names]
            value = values[0] if len(names) == 1 and "." not in names[0] else values or None
        else:
            taken = self._chosen_for_media()
            names = [name for name in _CONVENTIONS[kind] if name in self.row and name not in taken][:1]
            value = self.row.take(*names)
        if value is not None:
            self.roles[kind] = names
        return unpacked(value) if kind in _MEDIA_NAMES else value

    def chosen(self, kind: str) -> str | None:
        """The field that the source's config names for a role."""
        name = getattr(self.config, f"{kind}_field")
        return name.strip().lower() if name else None

    def lacks(self, kind: str, reason: str) -> BadSample:
        chosen = getattr(self.config, f"{kind}_field")
        wanted = repr(chosen) if chosen else " or ".join(_CONVENTIONS[kind][:4])
        return BadSample(
            reason, f"no {wanted} field; the fields are {self.field_names()}. The source's {kind}_field chooses one"
        )

    def field_names(self) -> str:
        """For messages."""
        inner = self.row.peek("json")
        fields = {**self.fields, **(inner if isinstance(inner, dict) else {})}
        return ", ".join(f"{name} (empty)" if is_empty(value) else name for name, value in fields.items())

    def captions(self) -> list[str]:
        """The non-empty captions, stripped. Class numbers become their names where the file has them."""
        value = self.find("text")
        if value is None:
            return []
        name = self.roles["text"][0]
        items = value if isinstance(value, list) else [value]
        if isinstance(items[0], dict):
            items = self._captions_in([self.row.open(name, item) for item in items if isinstance(item, dict)])
        texts = [as_text(item).strip() for item in self.named_classes(name, items) if not is_missing(item)]
        return [text for text in texts if text]

    def named_classes(self, name: str, values: list[Any]) -> list[Any]:
        """The values of a field, with each class number replaced by its name. The number -1 marks no class."""
        names = self.class_names.get(name)
        if not names:
            return values
        numbers = [value for value in values if isinstance(value, int) and value >= 0]
        if any(number >= len(names) for number in numbers):
            raise BadSample("bad_label", f"{name} is {max(numbers)}, and the file names {len(names)} classes")
        return [names[number] for number in numbers] + [value for value in values if not isinstance(value, int)]

    def label(self) -> int | str | None:
        value = self.find("label")
        if isinstance(value, bytes):
            text = as_text(value).strip()
            return int(text) if text.removeprefix("-").isdecimal() else text
        return value

    def media_keys(self) -> list[str]:
        """What `holdout` hashes: an identity for each of the row's media, however the row spells its path."""
        return media_identities(self) or [self.key]

    def media_key(self) -> str:
        """What `holdout` hashes in a run whose stream is stored in format 1."""
        return released_media_key(self)

    def member(self, path: str) -> bytes | None:
        """The member of this sample's own shard entry that a path names."""
        name = member_name(self.row, path)
        return self.row.get(name) if name else None

    def path_of(self, path: str) -> str:
        """Where a path in the row leads."""
        from .sources.paths import localise  # the sources import this module

        return posixpath.join(localise(self.config.root) if self.config.root else self.folder, path)

    def _chosen_for_media(self) -> set[str]:
        return {name for name in (self.chosen("image"), self.chosen("video")) if name}

    def _media_fields(self, kind: str) -> list[str]:
        row, taken = self.row, self._chosen_for_media()
        if conventional := _MEDIA_NAMES[kind].intersection(row) - taken:
            return [min(conventional, key=_CONVENTIONS[kind].index)]
        if row.members:  # a shard's sample holds its media, so a path in its `json` is not looked for
            if row.placed:
                return find_by_value(row, kind, {*taken, *row.members}, self.path_of)
            return in_stored_order([name for name, found in row.members.items() if found == kind and name not in taken])
        other = _MEDIA_NAMES["video" if kind == "image" else "image"]
        if taken or other.intersection(row):  # a second kind of medium is loaded only if its name says what it is
            taken |= {name for name in row if kind_by_name(row.spelled(name)) != kind or "url" in name}
        return find_by_value(row, kind, taken | {name for name in map(self.chosen, ROLES) if name}, self.path_of)

    def _captions_in(self, entries: list[Row]) -> list[Any]:
        """ShareGPT4Video lists a caption for each key frame, and that of the whole video under the `idx` -1."""
        if any("idx" in entry for entry in entries):
            whole = [entry for entry in entries if str(entry.get("idx")).strip() == "-1"]
            for entry in entries:
                entry.take("content")
            entries = whole
        if timed := [entry.path_of(name) for entry in entries for name in entry if _TIMES.match(name)]:
            raise BadSample("unread_field", f"{timed[0]} ties a caption to a part of the video: give each its own row")
        return [entry.take("content", "caption", "text", "raw", "sentence") for entry in entries]


def _plain(text: Any) -> Any:
    text = text.decode(errors="replace") if isinstance(text, bytes) else text
    return text.strip() if isinstance(text, str) else text


def _is_media(name: str, value: Any) -> bool:
    return isinstance(value, bytes) and name.rpartition(".")[2] not in _TEXT_MEMBERS


def _without_media(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_media(key, item) for key, item in value.items() if not _is_media(key, item)}
    if isinstance(value, list):
        return [_without_media(name, item) for item in value if not _is_media(name, item)]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value


def row_key(fields: dict[str, Any], fallback: str) -> str:
    """A row's own identifier, where it has one."""
    named = {name.strip().lower(): value for name, value in fields.items()}
    for name in KEY_FIELDS:
        if isinstance(named.get(name), str | int) and named[name] != "":
            return str(named[name])
    return fallback
