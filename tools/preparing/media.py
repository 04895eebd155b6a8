"""Decodes each medium once, so that training meets no broken one, and shrinks pictures with their boxes."""

import io
import json
import posixpath
import re
from typing import Any, NamedTuple

from PIL import Image

from data.media.images import decode_image
from data.media.locate import read_media
from data.media.video import FrameSampling, read_video
from data.sample import VIDEO_TYPES, Sample
from data.settings import Limits

from ..importers import Item, Medium
from ..importers.stored import Stored

_UNSCALED = (1.0, 1.0)
_KEPT_AS_IS = {b"\xff\xd8\xff": "jpg", b"\x89PN": "png", b"RIF": "webp"}
# Coordinates in a text may be pixels, and only the source's config will say so.
_COORDINATES = re.compile(
    r"bbox_2d|point_2d|<\|box_start\|>|<box>|<point|[\[(] ?[\d.]+, ?[\d.]+, ?[\d.]+, ?[\d.]+ ?[\])]"
)


class Loaded(NamedTuple):
    media: list[Stored]
    row: dict[str, Any] | None
    kept_large: bool  # `--max-side` was not applied, since the row has coordinates


def load_item(item: Item, max_side: int | None) -> Loaded:
    kept_large = bool(max_side and item.media) and _holds_coordinates(item)
    loaded = [load_medium(medium, None if kept_large else max_side) for medium in item.media]
    scales = [loaded[index][1] for index in item.box_media]
    row = item.row
    if row and any(scale != _UNSCALED for scale in scales):
        row = _with_scaled_boxes(row, scales)
    return Loaded([stored for stored, _ in loaded], row, kept_large)


def load_medium(medium: Medium, max_side: int | None) -> tuple[Stored, tuple[float, float]]:
    """Also gives the factors by which the upright picture's width and height have changed."""
    limits = Limits()
    content = read_media(medium.place, limits)
    if medium.kind == "video":
        read_video(content, Sample("", {}, ""), FrameSampling(count=1), limits)
        suffix = posixpath.splitext(medium.name)[1][1:].lower()
        # Any video suffix will do, since the content chooses the reader.
        return Stored("video", suffix if suffix in VIDEO_TYPES else "mp4", content), _UNSCALED
    image = decode_image(content, limits)
    width, height = image.size
    if content[:3] in _KEPT_AS_IS and (not max_side or max(width, height) <= max_side):
        return Stored("image", _KEPT_AS_IS[content[:3]], content), _UNSCALED
    if max_side:
        image.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
    image.save(buffer := io.BytesIO(), "JPEG", quality=95)
    return Stored("image", "jpg", buffer.getvalue()), (image.width / width, image.height / height)


def _with_scaled_boxes(row: dict[str, Any], scales: list[tuple[float, float]]) -> dict[str, Any]:
    """`scales` has that of each box's picture. A point has two numbers, and a box four."""
    boxes = [
        [round(value * scale[axis % 2], 3) for axis, value in enumerate(box)]
        for box, scale in zip(row["objects"]["bbox"], scales, strict=True)
    ]
    return row | {"objects": row["objects"] | {"bbox": boxes}}


def _holds_coordinates(item: Item) -> bool:
    """In its text, or in a field that a reward may read. Those of `objects` do not count if they can be scaled."""
    fields = {name: value for name, value in (item.row or {}).items() if name != "objects" or not item.box_media}
    return bool(_COORDINATES.search(json.dumps([fields, item.captions])))
