"""Boxes in an answer's text, and their scores.

Scaling an axis leaves IoU as it is, so boxes are compared in the model's own coordinates.
"""

import json
import re
from typing import NamedTuple

from ...task import ModelError
from .answers import exact_match

_MATCH_IOU = 0.5
_NUMBER = r"-?\d+(?:\.\d+)?"
_JSON_OBJECT = re.compile(r'\{(?:[^{}"]|"(?:[^"\\]|\\.)*")*\}')  # each by itself, so a cut-off list keeps its first
_TOKEN_SPAN = re.compile(r"<\|(object_ref|box)_start\|>(.*?)<\|\1_end\|>", re.DOTALL)


class Region(NamedTuple):
    label: str | None
    corners: list[float]  # x1, y1, x2, y2; or x, y for a point


def find_regions(text: str) -> list[Region]:
    """Boxes and points written as Qwen's JSON, between Qwen2-VL's box tokens, or as bare `[x1, y1, x2, y2]`."""
    return _json_regions(text) or _token_regions(text) or _bare_regions(text)


def box_accuracy(prediction: str, references: list[str]) -> float:
    """The share of a reference's boxes that are found with an IoU of at least 0.5, whatever their labels.

    Only as many predicted boxes count as the reference has. Where it has none, the answer must say so.
    """
    predicted, shares = _boxes(prediction), []
    for reference in references:
        wanted = _reference_boxes(reference)
        found = _matches(predicted[: len(wanted)], wanted, by_label=False)
        shares.append(found / len(wanted) if wanted else _says_none(prediction, reference))
    return max(shares, default=0.0)


def box_f1(prediction: str, references: list[str]) -> float:
    """F1 of a one-to-one matching at an IoU of at least 0.5. Labels must agree where the reference has them."""
    predicted, values = _boxes(prediction), []
    for reference in references:
        wanted = _reference_boxes(reference)
        found = _matches(predicted, wanted, by_label=True)
        values.append(2 * found / (len(predicted) + len(wanted)) if wanted else _says_none(prediction, reference))
    return max(values, default=0.0)


def iou(first: list[float], second: list[float]) -> float:
    def area(x1: float, y1: float, x2: float, y2: float) -> float:
        return max(0, x2 - x1) * max(0, y2 - y1)

    overlap = area(*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:]))
    union = area(*first) + area(*second) - overlap
    return overlap / union if union else 0.0


def _matches(predicted: list[Region], wanted: list[Region], by_label: bool) -> int:
    from scipy.optimize import linear_sum_assignment

    def fits(guess: Region, truth: Region) -> bool:
        named_alike = not truth.label or (guess.label or "").strip().lower() == truth.label.strip().lower()
        return iou(guess.corners, truth.corners) >= _MATCH_IOU and (named_alike or not by_label)

    if not predicted or not wanted:
        return 0
    table = [[int(fits(guess, truth)) for truth in wanted] for guess in predicted]
    return sum(table[row][column] for row, column in zip(*linear_sum_assignment(table, maximize=True), strict=True))


def _says_none(prediction: str, reference: str) -> float:
    """An empty list, or the reference's own words. Text that merely holds no box would reward gibberish."""
    is_empty_list = re.fullmatch(r"\s*(```(json)?)?\s*\[\s*\]\s*(```)?\s*", prediction)
    return 1.0 if is_empty_list else exact_match(prediction, [reference])


def _boxes(text: str) -> list[Region]:
    return [region for region in find_regions(text) if len(region.corners) == 4]


def _reference_boxes(text: str) -> list[Region]:
    boxes = _boxes(text)
    if not boxes and find_regions(text):
        raise ModelError(f"box scores need boxes, and the reference {text!r:.80} has only points: choose other scores")
    return boxes


def _json_regions(text: str) -> list[Region]:
    regions = []
    for candidate in _JSON_OBJECT.findall(text):
        try:
            entry = json.loads(candidate)
        except ValueError:
            continue
        for key, count in (("bbox_2d", 4), ("point_2d", 2)):
            values = entry.get(key)
            if isinstance(values, list) and len(values) == count and all(isinstance(v, int | float) for v in values):
                regions.append(Region(None if entry.get("label") is None else str(entry["label"]), values))
    return regions


def _token_regions(text: str) -> list[Region]:
    regions, label = [], None
    for kind, inside in _TOKEN_SPAN.findall(text):
        if kind == "object_ref":
            label = inside.strip()
        elif len(values := _numbers(inside)) in (2, 4):
            regions.append(Region(label, values))
    return regions


def _bare_regions(text: str) -> list[Region]:
    pair = rf"\s*{_NUMBER}\s*,\s*{_NUMBER}\s*"
    return [Region(None, _numbers(box)) for box in re.findall(rf"\[{pair},{pair}\]|\({pair}\)\s*,\s*\({pair}\)", text)]


def _numbers(text: str) -> list[float]:
    return [float(number) for number in re.findall(_NUMBER, text)]
