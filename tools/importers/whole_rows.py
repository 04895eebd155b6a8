"""A row that is more than captions, rewritten so that it needs neither its files nor any setting.

Its fields stay as they are, but for three things: a mark stands for each medium, the fields that a flag chose get
their usual names, and class numbers become names. The result is read back, and must give the same conversation.
"""

import dataclasses
import hashlib
import os
import posixpath
import re
from typing import Any

from data import BadSample
from data.media.kinds import is_held
from data.media.locate import locate
from data.media.video import frames_in
from data.recipes.vlm.dialects import Conversation, Media, media_of, read_conversation
from data.recipes.vlm.dialects.media import row_media
from data.row import Row, as_text, is_missing, unpacked
from data.sample import Sample
from data.settings import Limits
from data.sources.metadata import as_json

from .item import Medium, mark_for
from .stored import Stored, as_members

_STAND_INS = {"image": ("jpg", b"\xff\xd8\xff"), "video": ("mp4", b"\0\0\0\x18ftypisom")}
_MAY_HOLD_MEDIA = ("conversation", "question", "history", "chosen", "rejected")  # roles whose field may be turns
_TAG_WITH_PATH = re.compile(r"(?i)(<(?:img|image|video)>\s*)([^<>\n]+?)(\s*</)")


class RowMedia:
    """The media of one row, each once, however often and however the row spells it."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.found: list[Medium] = []
        self._indices: dict[tuple[str, str], int] = {}

    def marks(self, item: Media) -> str | list[str]:
        """What stands for a picture or video in the stored row. A folder or list of frames gives a list."""
        values = item.value if isinstance(item.value, list) else [item.value]
        places = [locate(value, self.sample) for value in values]
        if item.kind == "video" and isinstance(places[0], str) and (frames := frames_in(places[0], Limits())):
            return [mark_for(self.index("image", frame)) for frame in frames]
        if isinstance(item.value, list):
            return [mark_for(self.index("image", place)) for place in places]
        return mark_for(self.index(item.kind, places[0]))

    def index(self, kind: str, place: str | bytes) -> int:
        if isinstance(place, bytes):
            name = hashlib.sha256(place).hexdigest()[:32]
        else:
            name = posixpath.abspath(place).removeprefix(posixpath.abspath(self.sample.path_of("")) + "/")
        if (kind, name) not in self._indices:
            self._indices[kind, name] = len(self.found)
            self.found.append(Medium(kind, name, place))
        return self._indices[kind, name]


def whole_row(sample: Sample, conversation: Conversation, media: RowMedia) -> tuple[dict[str, Any], list[int]]:
    """The row to store, and the medium of each of its boxes in pixels."""
    sample, conversation = _with_turns_unpacked(sample, conversation)
    shown = media_of(conversation.turns)
    marks = [media.marks(item) for item in shown]  # so media are numbered in the order in which the model sees them
    fields = _with_usual_names(_own_fields(sample), sample, conversation)
    own = _own_media(sample, media)
    fields = {name: value for name, value in fields.items() if name.strip().lower().removesuffix("s") not in own}
    row = own | _as_json(fields, "", sample, [(item.value, mark) for item, mark in zip(shown, marks, strict=True)])
    _check_by_reading_back(row, conversation, marks, media.found, sample.key)

    objects = conversation.objects
    if objects is None or objects.normalised:
        return row, []
    pictures = [media.index("image", locate(item.value, sample)) for item in shown if item.kind == "image"]
    return row, [pictures[index] for index in objects.pictures]


def _with_turns_unpacked(sample: Sample, conversation: Conversation) -> tuple[Sample, Conversation]:
    """A table's cell may spell out turns. As lists, the very values that are media can be found in them."""
    holders = {name for role in _MAY_HOLD_MEDIA for name in sample.roles.get(role, ())}
    packed = {
        name: turns
        for name, value in sample.fields.items()
        if name.strip().lower() in holders and _is_list_of_mappings(turns := unpacked(value)) and turns is not value
    }
    if not packed:
        return sample, conversation
    sample = dataclasses.replace(sample, fields=sample.fields | packed, roles={})
    return sample, read_conversation(sample, needs_answer=False)


def _is_list_of_mappings(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _own_media(sample: Sample, media: RowMedia) -> dict[str, Any]:
    """The fields `image` and `video`, for the media that stand at the top of the row."""
    fields: dict[str, Any] = {}
    items = row_media(sample)
    for kind in ("image", "video"):
        if marks := [media.marks(item) for item in items if item.kind == kind]:
            fields[kind] = marks if len(marks) > 1 else marks[0]
    return fields


def _own_fields(sample: Sample) -> dict[str, Any]:
    """With those of a shard's `json`, and without the fields at the top that hold media."""
    row, fields = sample.row, dict(sample.fields)
    if isinstance(inner := row.peek("json"), dict):
        fields = {name: value for name, value in fields.items() if name.strip().lower() != "json"}
        fields = {name: value for name, value in inner.items() if f"json.{name.strip().lower()}" not in row} | fields
    taken = {name for kind in ("image", "video") if sample.find(kind) is not None for name in sample.roles[kind]}
    contents = [item.value for item in row_media(sample) if is_held(item.value)]
    kept = {}
    for spelling, value in fields.items():
        name = spelling.strip().lower()
        if name in taken or name in row.members or name in row.hidden or value in contents:
            continue
        if name in sample.class_names and not is_missing(value):
            names = sample.named_classes(name, value if isinstance(value, list) else [value])
            value = names if isinstance(value, list) else next(iter(names), None)
        if name in sample.roles.get("objects", ()):
            spelling, value = name, {key.strip().lower(): item for key, item in unpacked(value).items()}
        kept[spelling] = value
    return kept


def _with_usual_names(fields: dict[str, Any], sample: Sample, conversation: Conversation) -> dict[str, Any]:
    """A field that has such a name already, and was passed over for the chosen one, becomes `unused_NAME`."""
    renamed = {}
    if chosen := sample.chosen("question"):
        renamed[chosen] = "question"
    if chosen := sample.chosen("answer") or sample.chosen("text"):
        usual = "caption" if conversation.captions else "answer"
        renamed[chosen] = usual + "s" if chosen.endswith("s") else usual
    displaced = {name.removesuffix("s") for name in renamed.values()}
    kept = {}
    for spelling, value in fields.items():
        name = spelling.strip().lower()
        if name not in renamed:
            kept[f"unused_{spelling}" if name.removesuffix("s") in displaced else spelling] = value
    for chosen, usual in renamed.items():
        values = [value for spelling, value in fields.items() if spelling.strip().lower() == chosen]
        kept[usual] = values[0] if values else sample.row.follow(chosen)
    if conversation.layout == "answer alone":  # an empty question asks for one of `data.prompts`
        kept["QA"] = [{"q": "", "a": conversation.turns[-1].text}]
    return kept


def _as_json(value: Any, path: str, sample: Sample, marks: list[tuple[Any, str | list[str]]]) -> Any:
    """Without ignored fields, and with a mark for each medium. An answer may equal a path, so identity decides."""
    for medium, mark in marks:
        is_same_list = isinstance(medium, list) and isinstance(value, list) and value and value[0] is medium[0]
        if value is medium or is_same_list:
            return mark
    if isinstance(value, dict):
        fields = Row(sample.config.ignore_fields, path)
        for name, item in value.items() if path else ():
            fields.add(str(name), item)
        return {
            name: _as_json(item, f"{path}{name}.", sample, marks)
            for name, item in value.items()
            if str(name).strip().lower() not in fields.hidden and not (path and sample.columnar and item is None)
        }
    if isinstance(value, list | tuple):
        return [_as_json(item, path, sample, marks) for item in value]
    if isinstance(value, str):
        paths = {medium: mark for medium, mark in marks if isinstance(medium, str) and isinstance(mark, str)}
        return _TAG_WITH_PATH.sub(lambda tag: tag[1] + paths.get(tag[2], tag[2]) + tag[3], value)
    if is_missing(value):
        return None
    if isinstance(value, bytes):
        try:
            return as_text(value)
        except BadSample:
            return as_json(value)
    return value if isinstance(value, int | float) else as_json(value)


def _check_by_reading_back(
    row: dict[str, Any], original: Conversation, marks: list[str | list[str]], media: list[Medium], key: str
) -> None:
    stand_ins = []
    for index, medium in enumerate(media):
        suffix, signature = _STAND_INS[medium.kind]
        stand_ins.append(Stored(medium.kind, suffix, signature + str(index).encode()))
    mark_of = {stand_in.content: mark_for(index) for index, stand_in in enumerate(stand_ins)}
    stored = Sample(key, dict(as_members(row, stand_ins)), f"the stored form of the row {key}", os.devnull)

    def stored_mark(value: Any) -> Any:
        if isinstance(value, list):
            return [stored_mark(frame) for frame in value]
        return mark_of.get(place) if isinstance(place := locate(value, stored), bytes) else None

    again = read_conversation(stored, needs_answer=False)
    expected = _meaning(original, marks)
    found = _meaning(again, [stored_mark(item.value) for item in media_of(again.turns)])
    if differing := [name for name in expected if expected[name] != found[name]]:
        raise BadSample("bad_row", f"once stored, it would have other {differing[0]}; train on the input as it is")


def _meaning(conversation: Conversation, marks: list[Any]) -> dict[str, Any]:
    """All that training takes from a conversation, with a mark for each medium."""
    remaining = iter(marks)
    turns = []
    for turn in conversation.turns:
        parts = [
            part if isinstance(part, str) else dataclasses.replace(part, value=next(remaining)) for part in turn.parts
        ]
        turns.append(dataclasses.replace(turn, parts=parts))
    references = conversation.references or [conversation.turns[-1].text]
    independent = conversation.independent and len(turns) > 2
    return vars(conversation) | {"turns": turns, "references": references, "independent": independent, "layout": None}
