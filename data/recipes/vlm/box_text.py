"""How boxes and points are spelled: the styles in which models write them, and the patterns that find them."""

import json
import re
from typing import NamedTuple, Protocol

NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:[eE]-?\d+)?")
_PAIR = rf"\s*{NUMBER.pattern}\s*,\s*{NUMBER.pattern}\s*"
_LIST = rf"\[{_PAIR}(?:,{_PAIR})?\]"
_CORNERS = rf"\({_PAIR}\)(?:\s*,\s*\({_PAIR}\))?"
# Numbers that say that they are coordinates. The groups are the marker in front, and the numbers in their brackets.
MARKED_BOX = re.compile(rf"""((?:bbox|point)_2d\\?["']?\s*[:=]\s*|<\|box_start\|>\s*|<box>\s*)({_LIST}|{_CORNERS})""")
_ANY_BOX = re.compile(
    rf"(?:<\|object_ref_start\|>(?P<ref>[^<]*)<\|object_ref_end\|>\s*<\|box_start\|>)?(?P<numbers>{_LIST}|{_CORNERS})"
    r'(?:,\s*"label":\s*"(?P<label>(?:[^"\\]|\\.)*)")?'
)


class LabelledBox(NamedTuple):
    label: str | None
    coordinates: list[float]  # x1, y1, x2, y2, or x, y for a point


class BoxStyle(Protocol):
    def name(self, label: str) -> str:
        """An object's name inside a sentence."""

    def box(self, coordinates: list[float]) -> str:
        """A box or point inside a sentence."""

    def answer(self, boxes: list[LabelledBox]) -> str:
        """An answer that is nothing but boxes."""


class JsonBoxes:
    def name(self, label: str) -> str:
        return label

    def box(self, coordinates: list[float]) -> str:
        return json.dumps(coordinates)

    def answer(self, boxes: list[LabelledBox]) -> str:
        entries = []
        for label, coordinates in boxes:
            entry = {"bbox_2d" if len(coordinates) == 4 else "point_2d": coordinates}
            entries.append(entry if label is None else {**entry, "label": label})
        return json.dumps(entries, ensure_ascii=False)


class TokenBoxes:
    def name(self, label: str) -> str:
        return f"<|object_ref_start|>{label}<|object_ref_end|>"

    def box(self, coordinates: list[float]) -> str:
        corners = ",".join(f"({x},{y})" for x, y in zip(coordinates[::2], coordinates[1::2], strict=True))
        return f"<|box_start|>{corners}<|box_end|>"

    def answer(self, boxes: list[LabelledBox]) -> str:
        return "".join(("" if label is None else self.name(label)) + self.box(numbers) for label, numbers in boxes)


def numbers_in(text: str) -> list[float]:
    return [float(number) for number in NUMBER.findall(text)]


def find_boxes(text: str) -> list[LabelledBox]:
    """Everything that could be a box or point, in any style."""
    return [LabelledBox(m["ref"] or m["label"], numbers_in(m["numbers"])) for m in _ANY_BOX.finditer(text)]
