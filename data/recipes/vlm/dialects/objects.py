"""ms-swift's `objects`: the names and boxes that the `<ref-object>` and `<bbox>` tags of a row stand for."""

import math
import re
from typing import Any, NoReturn

from ....errors import BadSample
from ....row import Row, as_text, unpacked
from ....sample import Sample
from ..conversation import Conversation, Objects, media_of

_BARE_BOX = re.compile(r"<bbox>(?!.*</bbox>|[`'\"]| tag| element)", re.DOTALL)


def read_objects(conversation: Conversation, sample: Sample) -> Objects | None:
    text = "\n".join(turn.text for turn in conversation.turns + conversation.rejected)
    if "<bbox>" not in text and "<ref-object>" not in text:
        return None
    value = unpacked(sample.row.peek("objects"))
    if not isinstance(value, dict):
        answers = [turn.text for turn in conversation.turns if turn.role == "assistant"]
        if "<ref-object>" in text or any(map(_BARE_BOX.search, answers)):
            _refuse(
                f"the text has <ref-object> or <bbox>, and no objects fill them; the fields are {sample.field_names()}"
            )
        return None
    fields = sample.row.open("objects", value)
    sample.roles["objects"] = ["objects"]
    refs = [as_text(ref) for ref in _list(fields, "ref")]
    boxes = [_box(box) for box in _list(fields, "bbox")]
    is_answered = conversation.turns[-1].role == "assistant"
    for tag, name, values in (("<ref-object>", "ref", refs), ("<bbox>", "bbox", boxes)):
        if (count := text.count(tag)) > len(values) or (count < len(values) and is_answered):
            known = ", ".join(map(fields.path_of, fields))
            _refuse(f"the text has {count} {tag} tags and objects.{name} has {len(values)}; there are {known}")
    unit = fields.get("bbox_type", "real")
    if unit not in ("real", "norm1"):
        _refuse(f"objects.bbox_type is {unit!r}; known are real (pixels) and norm1 (0 to 1)")
    pictures = _list(fields, "image_id") or [0] * len(boxes)
    images = sum(item.kind == "image" for item in media_of(conversation.turns))
    if len(pictures) != len(boxes) or not all(isinstance(index, int) and 0 <= index < images for index in pictures):
        _refuse(f"objects.image_id must give each of {len(boxes)} boxes one of the row's {images} pictures, from 0")
    for item in fields.unused():  # it may say how the numbers are meant
        if isinstance(item.value, str):
            _refuse(f"{item.path}={item.value!r:.40} is not understood; list it in ignore_fields if it does not matter")
    return Objects(refs, boxes, pictures, normalised=unit == "norm1")


def _list(fields: Row, name: str) -> list[Any]:
    value = fields.get(name, [])
    if not isinstance(value, list):
        _refuse(f"objects.{name} must be a list, not {value!r:.60}")
    return value


def _box(box: Any) -> list[float]:
    is_numbers = isinstance(box, list) and all(isinstance(x, int | float) and math.isfinite(x) for x in box)
    if not is_numbers or len(box) not in (2, 4):
        _refuse(f"objects.bbox holds {box!r:.60}; a box is x1, y1, x2, y2 and a point is x, y")
    if len(box) == 4 and (box[2] < box[0] or box[3] < box[1]):
        _refuse(f"objects.bbox holds {box}, which ends before it starts; a box is two corners, not a corner and a size")
    return [float(x) for x in box]


def _refuse(problem: str) -> NoReturn:
    raise BadSample("bad_objects", problem)
