"""From pictures with labelled boxes to questions about them, as rows with ms-swift's `objects`.

The rows hold corners in the upright picture's pixels. Training writes them in each model's own convention.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from data import BadSample
from data.media.images import ON_ITS_SIDE, stored_frame
from data.settings import Limits
from data.stream.shuffle import hashed

from .item import Item, Medium, Options, bad_item, mark_for, row_name

FIND_ALL, FIND_CLASS, NOTHING = "<image>Find all objects.", "<image>Find every <ref-object>.", "[]"
_OVERHANG = 0.1  # a box may pass the picture's edge by this share of it, and is then clipped
_SAME_SHAPE = 0.02  # two sizes whose proportions differ by less are the same picture, resized


class Box(NamedTuple):
    label: str
    corners: tuple[float, ...]  # x1, y1, x2, y2


@dataclass
class Labelled:
    """One picture, as its annotation describes it."""

    name: str
    path: Path
    boxes: list[Box] = field(default_factory=list)
    size: tuple[float, float] | None = None  # the width and height that the annotation states
    normalised: bool = False  # the corners run from 0 to 1
    crowded: set[str] = field(default_factory=set)  # classes that are there without a box for each
    split: str | None = None


def box_questions(pictures: list[Labelled | Item], form: str, options: Options) -> Iterator[Item]:
    """An `Item` among the pictures is a problem that their reader met."""
    classes = sorted({box.label for picture in pictures if isinstance(picture, Labelled) for box in picture.boxes})
    print(f"layout: {form} boxes\nclasses ({len(classes)}): {', '.join(classes[:100])}")
    notes: Counter[str] = Counter()
    for picture in pictures:
        if isinstance(picture, Item):
            yield picture
            continue
        try:
            boxes = _upright_boxes(picture, options.box_frame, notes)
        except BadSample as bad:
            yield bad_item(str(picture.path), bad.detail)
        else:
            yield from _questions(picture, boxes, classes, options)
    for note, count in notes.items():
        print(f"{note}: {count}")


def _questions(picture: Labelled, boxes: list[Box], classes: list[str], options: Options) -> Iterator[Item]:
    present = {box.label for box in boxes}
    if options.find != "class" and (boxes or not picture.crowded):
        yield _question(picture, None, boxes)
    if options.find != "all":
        absent = [label for label in classes if label not in present | picture.crowded]
        absent.sort(key=lambda label: hashed(options.seed, picture.name, label))
        for label in [*sorted(present - picture.crowded), *absent[: options.absent]]:
            yield _question(picture, label, [box for box in boxes if box.label == label])


def _question(picture: Labelled, label: str | None, boxes: list[Box]) -> Item:
    asked = [] if label is None else [label]
    row = {
        "images": [mark_for(0)],
        "messages": [
            {"role": "user", "content": FIND_CLASS if asked else FIND_ALL},
            {"role": "assistant", "content": "\n".join("<ref-object><bbox>" for _ in boxes) or NOTHING},
        ],
        "objects": {"ref": asked + [box.label for box in boxes], "bbox": [list(box.corners) for box in boxes]},
    }
    name = f"{Path(picture.name).with_suffix('')}_{label or 'all'}"
    medium = Medium("image", picture.name, str(picture.path))
    return Item(row_name(name), media=[medium], row=row, box_media=[0] * len(boxes), split=picture.split)


def _upright_boxes(picture: Labelled, box_frame: str, notes: Counter[str]) -> list[Box]:
    """From left to right, so that an answer's order can be learned."""
    stored, orientation = stored_frame(str(picture.path), Limits())
    upright = stored[::-1] if orientation in ON_ITS_SIDE else stored
    unturned = orientation != 1 and _drawn_unturned(picture, stored, upright, box_frame, notes)
    frame = stored if unturned else upright
    width, height = (1, 1) if picture.normalised else picture.size or frame
    if picture.size and not _same_shape(picture.size, frame):
        stated = " x ".join(f"{side:g}" for side in picture.size)
        raise BadSample("bad_box", f"its annotation is of a {stated} picture, and it is {frame[0]} x {frame[1]}")
    if picture.size and picture.size != frame:
        notes["pictures resized since they were labelled, whose boxes were scaled to fit"] += 1
    boxes = []
    for label, corners in picture.boxes:
        shares = [value / side for value, side in zip(corners, (width, height) * 2, strict=True)]
        x1, y1, x2, y2 = shares
        if not all(-_OVERHANG <= share <= 1 + _OVERHANG for share in shares) or x2 < x1 or y2 < y1:
            raise BadSample(
                "bad_box", f"the {label} at {list(corners)} does not lie in its {width:g} x {height:g} frame"
            )
        x1, y1, x2, y2 = (min(1.0, max(0.0, share)) for share in shares)
        if x1 == x2 or y1 == y2:
            notes["boxes without an area, left out"] += 1
            continue
        if unturned:
            (x1, x2), (y1, y2) = map(sorted, zip(_turn(x1, y1, orientation), _turn(x2, y2, orientation), strict=True))
        pixels = (round(share * side, 2) for share, side in zip((x1, y1, x2, y2), upright * 2, strict=True))
        boxes.append(Box(label, tuple(pixels)))
    return sorted(boxes, key=lambda box: box.corners)


def _drawn_unturned(
    picture: Labelled, stored: tuple[int, int], upright: tuple[int, int], box_frame: str, notes: Counter[str]
) -> bool:
    """Whether the labelling tool ignored the picture's EXIF rotation. The size that it states may tell."""
    if box_frame != "auto":
        return box_frame == "stored"
    if not picture.size or _same_shape(stored, upright):
        notes["pictures with an EXIF rotation whose boxes were taken to be upright (see --box-frame)"] += 1
        return False
    unturned = _same_shape(picture.size, stored)
    if unturned:
        notes["pictures labelled without their EXIF rotation, whose boxes were turned"] += 1
    return unturned


def _turn(x: float, y: float, orientation: int) -> tuple[float, float]:
    """A point of the stored picture in the upright one, both from 0 to 1."""
    if orientation in ON_ITS_SIDE:
        x, y = y, x
    return 1 - x if orientation in (2, 3, 6, 7) else x, 1 - y if orientation in (3, 4, 7, 8) else y


def _same_shape(one: tuple[float, float], other: tuple[float, float]) -> bool:
    return math.isclose(one[0] * other[1], one[1] * other[0], rel_tol=_SAME_SHAPE)


def stated_size(width: object, height: object) -> tuple[float, float] | None:
    """Labelling tools write zero, or nothing, where they did not look."""
    try:
        size = float(str(width)), float(str(height))
    except ValueError:
        return None
    return size if min(size) > 0 else None
