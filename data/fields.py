"""The report on a source's fields: what a recipe took from its rows, and what it left.

Readers record their use on each `Sample`, so the report needs nothing from a recipe, a fork's included.
"""

import logging
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .errors import BadSample, DataError
from .media.kinds import medium_kind
from .media.unused import unused_media
from .recipes.base import Recipe, Skip, attempt
from .row import is_empty
from .sample import ROLES, Sample
from .settings import SourceConfig

log = logging.getLogger("triptych")
# The rows and bytes that a probe looks at. It goes on to the second limits while a configured field is not found.
_ROWS, _BYTES = 512, 8 << 20
_MOST_ROWS, _MOST_BYTES = 50_000, 256 << 20
_MOST_TRIES, _TRIES_A_SHAPE = 48, 3
_MOST_NAMED = 24


@dataclass
class FieldReport:
    """Sums up the rows that were added to it. The dicts without values are ordered sets of fields' paths."""

    rows: int = 0
    with_media: int = 0
    layouts: Counter[str] = field(default_factory=Counter)
    roles: dict[str, list[str]] = field(default_factory=dict)
    left: dict[str, None] = field(default_factory=dict)  # by rows that gave a sample
    unreached: dict[str, None] = field(default_factory=dict)  # by refused rows, which were read only in part
    used: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, sample: Sample) -> "FieldReport":
        """For a sample that a recipe has read."""
        roles = {role: [sample.row.spelled(name) for name in names] for role, names in sample.roles.items()}
        has_media = "image" in roles or "video" in roles
        layout = sample.layout or " and ".join(role for role in ROLES if role in roles) or "the recipe's own fields"
        left = dict.fromkeys(sample.unused_fields())
        return cls(1, has_media, Counter([layout]), roles, left, used=set(sample.row.used_paths()))

    @classmethod
    def of_refused(cls, sample: Sample) -> "FieldReport":
        try:
            return cls(unreached=dict.fromkeys(sample.unused_fields()), used=set(sample.row.used_paths()))
        except BadSample:  # it has no readable fields
            return cls()

    def add(self, other: "FieldReport", times: int = 1) -> None:
        self.rows += other.rows * times
        self.with_media += other.with_media * times
        for layout, count in other.layouts.items():
            self.layouts[layout] += count * times
        for role, names in other.roles.items():
            self.roles[role] = list(dict.fromkeys(self.roles.get(role, []) + names))
        self.left |= other.left
        self.unreached |= other.unreached
        self.used |= other.used

    @property
    def unused(self) -> list[str]:
        return list(self.left | {path: None for path in self.unreached if path not in self.used})

    @property
    def line(self) -> str:
        if not self.rows:
            return "no row could be read"
        layouts = ", ".join(
            layout if count == self.rows else f"{layout} ({_share(count, self.rows)})"
            for layout, count in self.layouts.most_common()
        )
        roles = ", ".join(f"{role} from {' + '.join(names)}" for role, names in self.roles.items())
        unused = ", ".join(self.unused[:_MOST_NAMED]) or "none"
        if len(self.unused) > _MOST_NAMED:
            unused += f" and {len(self.unused) - _MOST_NAMED} more, which check --json lists"
        media = f"media in {_share(self.with_media, self.rows)} of {self.rows:,} rows"
        return "; ".join(filter(None, (f"layout {layouts}", roles, media, f"unused fields: {unused}")))


def _share(count: int, total: int) -> str:
    """Only none is 0%, and only all is 100%."""
    percent = round(100 * count / total)
    if percent == 0 and count:
        return "under 1%"
    return "over 99%" if percent == 100 and count < total else f"{percent}%"


class RecordedFields(dict[str, Any]):
    """Put in place of `sample.fields`, it records also what a fork's recipe takes straight from there."""

    def __init__(self, sample: Sample) -> None:
        super().__init__(sample.fields)
        self.used = sample.row.used

    def __getitem__(self, name: str) -> Any:
        self.used.add(name.strip().lower())
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.used.add(name.strip().lower())
        return super().get(name, default)


@dataclass
class _Shape:
    """The rows that have the same fields. The recipe is tried on the first, and the others are only counted."""

    rows: int = 0
    tries: int = 0
    report: FieldReport | None = None


def probe_fields(
    recipe: Recipe, name: str, config: SourceConfig, samples: Iterable[Sample], rows: int = _ROWS
) -> FieldReport:
    """The report on a source, from `rows` untried samples that are spread over it.

    More of `samples` is read only while a field that the config names has not been found. Raises DataError if it is in
    none of them, or if the recipe refuses the source.
    """
    report = FieldReport()
    shapes: dict[frozenset[str], _Shape] = {}
    left_media: dict[str, str] = {}
    tries = 0
    for sample, paths in _rows_to_look_at(name, config, samples, rows):
        shape = shapes.setdefault(paths, _Shape())
        shape.rows += 1
        if shape.report or shape.tries >= _TRIES_A_SHAPE or tries >= _MOST_TRIES:
            continue
        shape.tries, tries = shape.tries + 1, tries + 1
        sample.fields = RecordedFields(sample)
        if isinstance(attempt(recipe, sample, random.Random(0), train=False), Skip):
            report.add(FieldReport.of_refused(sample))
        else:
            shape.report = FieldReport.of(sample)
            left_media |= _media_left_out(sample)
    for path, kind in left_media.items():
        log.warning("source %s: the %s in the field %s is not used; ignore_fields accepts that", name, kind, path)
    for shape in shapes.values():
        if shape.report:
            report.add(shape.report, shape.rows)
    for role in ROLES if report.rows else ():
        wanted = getattr(config, f"{role}_field")
        if wanted and wanted.strip().lower() in {path.lower() for path in report.left} - {
            p.lower() for p in report.used
        }:
            log.warning("source %s: %s_field has no effect: no row that was tried uses its %s", name, role, wanted)
    return report


def _rows_to_look_at(
    name: str, config: SourceConfig, samples: Iterable[Sample], rows: int
) -> list[tuple[Sample, frozenset[str]]]:
    """Samples with the paths of their fields. Checks on the way that every configured field occurs."""
    missing = {role: wanted for role in ROLES if (wanted := getattr(config, f"{role}_field"))}
    kept: list[tuple[Sample, frozenset[str]]] = []
    names: dict[str, None] = {}
    count = size = 0
    for sample in samples:
        count += 1
        fields = _all_fields(sample)
        leaves = list(_leaves("", fields))
        names |= dict.fromkeys(fields)
        found = [role for role, wanted in missing.items() if _has_field(leaves, wanted)]
        missing = {role: wanted for role, wanted in missing.items() if role not in found}
        if fields and (found or (count <= rows and size <= _BYTES)):
            kept.append((sample, frozenset(_shape_of(path, value) for path, value in leaves if not is_empty(value))))
        size += sum(len(value) for _, value in leaves if isinstance(value, str | bytes))
        if count >= (_MOST_ROWS if missing else rows) or size > (_MOST_BYTES if missing else _BYTES):
            break
    if missing and names:
        role, wanted = next(iter(missing.items()))
        raise DataError(
            f"source {name}: no {wanted!r} field; the fields are {', '.join(names)}. "
            f"Its {role}_field names it, and none of {count:,} rows has it"
        )
    return kept


def _all_fields(sample: Sample) -> dict[str, Any]:
    try:
        inner = sample.row.peek("json")
    except BadSample:  # the stream reports it
        return {}
    if not isinstance(inner, dict):
        return sample.fields
    return inner | {name: value for name, value in sample.fields.items() if name != "json"}


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _leaves(f"{path}.{name}".removeprefix("."), item)
    elif isinstance(value, list) and value:
        for item in value if isinstance(value[0], dict | list | bytes) else value[:1]:
            yield from _leaves(path, item)
    else:
        yield path, value


def _shape_of(path: str, value: Any) -> str:
    """The same field means something else beside another role, and a file's name is not any text."""
    if path.lower().endswith((".role", ".from", ".type")):
        return f"{path}={value}"
    return f"{path}:{medium_kind(value)}"


def _has_field(leaves: list[tuple[str, Any]], wanted: str) -> bool:
    wanted = wanted.strip().lower()
    paths = {path.strip().lower() + "." for path, _ in leaves}
    return any(path.startswith((wanted + ".", wanted.removeprefix("json.") + ".")) for path in paths)


def _media_left_out(sample: Sample) -> dict[str, str]:
    """For recipes that take one picture of a row. The VLM's stops the source instead."""
    taken = [sample.row.follow(path) for kind in ("image", "video") for path in sample.roles.get(kind, ())]
    if not taken or sample.layout:
        return {}
    taken = [value.get("bytes") or value.get("path") if isinstance(value, dict) else value for value in taken]
    return dict(unused_media(sample, taken))
