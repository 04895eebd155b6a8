"""Runs a job's recipe over its sources for tools.check, and keeps a small description of each example."""

import copy
import math
import random
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from data import Stream
from data.fields import FieldReport, RecordedFields
from data.recipes.base import Batch, Example, Recipe, Skip, attempt
from data.sample import Sample
from data.sources.base import Source

from .page import MOST_ON_PAGE, describe_medium


@dataclass
class Inspection:
    examples: list[Example] = field(default_factory=list)  # as `_Describing` describes them
    skips: list[Skip] = field(default_factory=list)
    fields: dict[Source, FieldReport] = field(default_factory=dict)


def inspect(stream: Stream, train: bool, wanted: int | None, keep_text: bool) -> Inspection:
    """Up to `wanted` examples, shared among the sources, from at most one pass."""
    sources = sorted(stream.train if train else stream.validation_sources, key=lambda source: source.size or math.inf)
    on_page = math.ceil(MOST_ON_PAGE / len(sources))
    found = Inspection()
    for done, source in enumerate(sources):
        quota = math.inf if wanted is None else math.ceil((wanted - len(found.examples)) / (len(sources) - done))
        report = found.fields[source] = FieldReport()
        if not quota:
            continue
        describing = copy.copy(stream)
        describing.recipe = _Describing(stream.recipe, train, source, on_page)
        examples: list[Example] = []
        skips: list[Skip] = []
        with closing(describing.one_pass([source], 1 if wanted else 16, held_out=not train)) as batches:
            for row in _rows_of(batches):
                report.add(row["fields"])
                skips += row["skips"]
                for example in row["examples"]:
                    if len(examples) < quota:
                        examples.append(_kept(example, len(examples) < on_page, keep_text))
                is_hopeless = wanted and not examples and len(skips) >= stream.config.max_skipped.run
                if len(examples) >= quota or is_hopeless:
                    break
        found.examples += examples
        found.skips += skips
    return found


def _rows_of(batches: Iterator[Batch]) -> Iterator[dict[str, Any]]:
    for batch in batches:
        if batch["skips"]:  # rows that their file could not give
            yield {"fields": FieldReport(), "skips": batch["skips"], "examples": []}
        yield from batch.get("rows", [])


def _kept(example: Example, on_page: bool, keep_text: bool) -> Example:
    if on_page:
        return example | {"on_page": True}
    names = ("source", "notes", "tokens", *(("key", "text", "target", "media") if keep_text else ()))
    return {name: example[name] for name in names} | {"on_page": False}


class _Describing(Recipe):
    """Makes one entry of each row, bad or not: the use of its fields, and its examples without their tensors."""

    def __init__(self, recipe: Recipe, train: bool, source: Source, on_page: int) -> None:
        self.recipe, self.train, self.source, self.left_for_page = recipe, train, source, on_page

    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        if self.train and self.source.held_out(sample):
            return []
        sample.fields = RecordedFields(sample)  # raises BadSample if the row has no readable fields
        outcome = attempt(self.recipe, sample, rng, self.train)
        if isinstance(outcome, Skip):
            return [{"fields": FieldReport.of_refused(sample), "skips": [outcome], "examples": []}]
        return [{"fields": FieldReport.of(sample), "skips": [], "examples": list(map(self._describe, outcome))}]

    def collate(self, examples: list[Example]) -> Batch:
        return {"rows": examples}

    def _describe(self, example: Example) -> Example:
        has_preview = type(self.recipe).preview is not Recipe.preview
        view = self.recipe.preview(example) if has_preview else {"pieces": [], "media": []}
        on_page, self.left_for_page = self.left_for_page > 0, self.left_for_page - 1
        described = {
            "key": example["key"],
            "source": example["source"],
            "text": view.get("text", "".join(piece for piece, _ in view["pieces"])),
            "target": view.get("target", "".join(piece for piece, trained in view["pieces"] if trained)),
            "media": [describe_medium(item, with_frames=on_page) for item in view["media"]],
            "notes": example.get("notes", []),
            "tokens": example.get("counts", {}).get("tokens"),
        }
        if on_page:
            described |= {"pieces": view["pieces"], "prefix": view.get("tokens"), "branches": view.get("branches", [])}
        return described
