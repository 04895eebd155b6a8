"""Scores of answers that should be JSON. A Markdown code fence around it is allowed."""

import json
import re
from typing import Any

from ...task import ModelError


def json_valid(prediction: str, references: list[str]) -> float:
    try:
        _parse(prediction)
    except ValueError:
        return 0.0
    return 1.0


def json_match(prediction: str, references: list[str]) -> float:
    """The share of a reference's fields, at any depth, that have the same value in the prediction."""
    if not json_valid(prediction, references):
        return 0.0
    predicted, shares = _fields(_parse(prediction)), []
    for reference in references:
        try:
            wanted = _fields(_parse(reference))
        except ValueError:
            raise ModelError(f"json_match needs references that are JSON, and {reference!r:.80} is not") from None
        right = [path for path, value in wanted.items() if path in predicted and _same(predicted[path], value)]
        shares.append(len(right) / len(wanted))
    return max(shares, default=0.0)


def _parse(text: str) -> Any:
    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not JSON")

    fenced = re.fullmatch(r"\s*```(?:json)?(.*)```\s*", text, re.DOTALL | re.IGNORECASE)
    try:
        return json.loads(fenced[1] if fenced else text, parse_constant=refuse)
    except RecursionError:  # a model can repeat "[" to its last token
        raise ValueError("it is nested too deeply") from None


def _fields(value: Any, path: tuple[str | int, ...] = ()) -> dict[tuple[str | int, ...], Any]:
    """Each innermost value, by the keys and list positions that lead to it."""
    if not value or not isinstance(value, dict | list):
        return {path: value}
    fields: dict[tuple[str | int, ...], Any] = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        fields |= _fields(item, (*path, key))
    return fields


def _same(first: Any, second: Any) -> bool:
    return first == second and isinstance(first, bool) == isinstance(second, bool)  # in Python, True == 1
