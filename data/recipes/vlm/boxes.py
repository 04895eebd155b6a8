"""Writes a row's boxes in the model's own convention, for the pictures as the model sees them.

A box goes from the row's numbers to fractions of the upright picture, then through the picture's crop and flip, and
then to the family's frame. Resizing leaves fractions as they are.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...errors import BadSample
from .box_text import MARKED_BOX, NUMBER, BoxStyle, LabelledBox, numbers_in
from .conversation import Conversation, Media, Objects, Turn, media_of
from .loading import MediaLoader

_TAG = re.compile("<ref-object>|<bbox>")
_BOX_ENTRY = re.compile(r"(<ref-object>)?\s*<bbox>")
_ONLY_BOXES = re.compile(r"(?:\s*+(?:<ref-object>\s*+)?<bbox>)++\s*")
_OVERHANG = 0.02  # annotations often pass the edge a little; further out, they belong to another frame


@dataclass
class _Box:
    picture: Media
    fractions: list[float]  # x1, y1, x2, y2, or x, y for a point
    written: list[float] | None = None  # in the model's convention


def has_boxes(conversation: Conversation) -> bool:
    return conversation.objects is not None or has_written_boxes(conversation)


def has_written_boxes(conversation: Conversation) -> bool:
    """Whether the row's text already holds coordinates."""
    if any(map(MARKED_BOX.search, conversation.captions)):
        return True
    return any(MARKED_BOX.search(text) for turn in _all_turns(conversation) for text in _texts_of(turn))


def write_boxes(conversation: Conversation, loader: MediaLoader) -> str | None:
    """Decode and augment the row's media, and put the coordinates into its text. Returns a warning, if any."""
    media = media_of(_all_turns(conversation))
    loader.decode_all(media)
    pictures = [item for item in media if item.kind == "image"] or media
    convention = loader.config.box_convention
    tagged = _tagged_boxes(conversation.objects, pictures) if conversation.objects else []
    in_text = _numbers_in_text(conversation, pictures)

    if convention is None and in_text:  # numbers of an unknown meaning cannot follow a crop or flip
        for item in media:
            loader.augment_colours(item)
        _place(tagged, loader)
        warning = _misfit(in_text, pictures, loader)
    else:
        stated = [_stated_box(numbers, picture, convention, pictures) for numbers, picture in in_text]
        for item in media:
            boxes = [box for box in tagged + stated if box.picture is item]
            moved = loader.augment(item, [box.fractions for box in boxes])
            for box, fractions in zip(boxes, moved, strict=True):
                box.fractions = fractions
        _place(tagged + stated, loader)
        _replace_numbers(conversation, iter(stated), pictures)
        warning = None
    if conversation.objects:
        _fill_tags(conversation, iter(conversation.objects.refs), iter(tagged), loader.family.box_style)
    return warning


def _tagged_boxes(objects: Objects, pictures: list[Media]) -> list[_Box]:
    boxes = []
    for numbers, index in zip(objects.boxes, objects.pictures, strict=True):
        if not 0 <= index < len(pictures):
            raise BadSample("bad_box", f"a box belongs to picture {index}, counted from 0, of {len(pictures)}")
        boxes.append(_box(numbers, pictures[index], (1, 1) if objects.normalised else pictures[index].loaded["size"]))
    return boxes


def _stated_box(numbers: list[float], picture: Media | None, convention: str | None, pictures: list[Media]) -> _Box:
    if picture is None:
        raise BadSample(
            "bad_box",
            f"box_convention cannot tell which of the row's {len(pictures)} pictures {_spelled(numbers)} belongs to; "
            "give such boxes as `objects`, with `image_id`",
        )
    frames = {"pixels": picture.loaded["size"], "norm1000": (1000, 1000), "norm1": (1, 1)}
    return _box(numbers, picture, frames[str(convention)])


def _box(numbers: list[float], picture: Media, frame: tuple[int, int]) -> _Box:
    fractions = [number / frame[index % 2] for index, number in enumerate(numbers)]
    if not all(-_OVERHANG <= fraction <= 1 + _OVERHANG for fraction in fractions):
        raise BadSample("bad_box", f"{_spelled(numbers)} lies outside the upright picture's {frame[0]} x {frame[1]}")
    if len(numbers) == 4 and (numbers[2] < numbers[0] or numbers[3] < numbers[1]):
        raise BadSample("bad_box", f"{_spelled(numbers)} is not x1, y1, x2, y2: it ends before it starts")
    return _Box(picture, [min(1.0, max(0.0, fraction)) for fraction in fractions])


def _place(boxes: list[_Box], loader: MediaLoader) -> None:
    for box in boxes:
        frame = loader.family.box_frame(box.picture.loaded)
        written: list[float] = [round(fraction * frame[index % 2]) for index, fraction in enumerate(box.fractions)]
        box.written = written
        box.picture.loaded.setdefault("boxes", []).append(written)


def _misfit(in_text: list[tuple[list[float], Media | None]], pictures: list[Media], loader: MediaLoader) -> str | None:
    """Numbers that are trained as they stand should at least be possible in the model's convention."""
    warning = None
    for numbers, picture in in_text:
        if picture:
            picture.loaded.setdefault("boxes", []).append(numbers)
        frames = [loader.family.box_frame(item.loaded) for item in ([picture] if picture else pictures)]
        fits = any(max(numbers[::2]) <= width and max(numbers[1::2]) <= height for width, height in frames)
        are_fractions = max(numbers) <= 1 and not all(number.is_integer() for number in numbers)
        if frames and (are_fractions or not fits):
            warning = (
                f"the box {_spelled(numbers)} cannot be in this model's coordinates, which are whole numbers up to "
                f"{frames[0][0]} x {frames[0][1]} for that picture. It is trained as it stands; "
                "the source's box_convention (pixels, norm1000 or norm1) has such boxes converted"
            )
    return warning


def _numbers_in_text(conversation: Conversation, pictures: list[Media]) -> list[tuple[list[float], Media | None]]:
    found: list[tuple[list[float], Media | None]] = []

    def note(text: str, picture: Media | None) -> str:
        found.extend((numbers_in(match[2]), picture) for match in MARKED_BOX.finditer(text))
        return text

    _rewrite_texts(conversation, pictures, note)
    return found


def _replace_numbers(conversation: Conversation, boxes: Iterator[_Box], pictures: list[Media]) -> None:
    """Only the numbers change; the text around and between them stays the author's."""

    def converted(match: re.Match[str]) -> str:
        numbers = iter(next(boxes).written or ())
        return match[1] + NUMBER.sub(lambda _: str(next(numbers)), match[2])

    _rewrite_texts(conversation, pictures, lambda text, _: MARKED_BOX.sub(converted, text))


def _rewrite_texts(
    conversation: Conversation, pictures: list[Media], rewrite: Callable[[str, Media | None], str]
) -> None:
    """Pass every text through `rewrite`, with the picture that it speaks of, or None where that is not certain.

    It is certain when a row has one picture, or when each question brings at most one and no tool does.
    """
    turns, is_picture = _all_turns(conversation), {id(item) for item in pictures}
    brought = [[item for item in media_of([turn]) if id(item) in is_picture] for turn in turns]
    certain = all(len(new) <= (1 if turn.role == "user" else 0) for turn, new in zip(turns, brought, strict=True))
    picture = pictures[0] if len(pictures) == 1 else None
    for turn, new in zip(turns, brought, strict=True):
        if certain and new:
            picture = new[0]
        turn.reasoning = rewrite(turn.reasoning, picture)
        turn.parts = [rewrite(part, picture) if isinstance(part, str) else part for part in turn.parts]
        for call in turn.tool_calls:
            call.arguments = json.loads(rewrite(json.dumps(call.arguments), picture))
    conversation.captions = [rewrite(text, picture) for text in conversation.captions]
    conversation.references = [rewrite(text, picture) for text in conversation.references]


def _fill_tags(conversation: Conversation, refs: Iterator[str], boxes: Iterator[_Box], style: BoxStyle) -> None:
    def filled(match: re.Match[str]) -> str:
        before = match.string[max(0, match.start() - 16) : match.start()].rstrip()
        if match[0] == "<bbox>":
            coordinates = next(boxes).written or []
            return json.dumps(coordinates) if before.endswith('":') else style.box(coordinates)
        if match.string[match.start() - 1 : match.end() + 1] == '"<ref-object>"':  # inside the author's own JSON
            return json.dumps(next(refs), ensure_ascii=False)[1:-1]
        return style.name(next(refs))

    for turn in _all_turns(conversation):
        if turn.role == "assistant" and _ONLY_BOXES.fullmatch(turn.text):
            named = _BOX_ENTRY.findall(turn.text)
            entries = [LabelledBox(next(refs) if name else None, next(boxes).written or []) for name in named]
            turn.parts = [style.answer(entries)]
        else:
            turn.parts = [_TAG.sub(filled, part) if isinstance(part, str) else part for part in turn.parts]


def _all_turns(conversation: Conversation) -> list[Turn]:
    return conversation.turns + conversation.rejected


def _texts_of(turn: Turn) -> list[str]:
    return [turn.text, turn.reasoning, *(json.dumps(call.arguments) for call in turn.tool_calls)]


def _spelled(numbers: list[float]) -> str:
    return "[" + ", ".join(f"{number:g}" for number in numbers) + "]"
