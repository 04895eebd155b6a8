"""A recipe turns raw samples into one task's examples, and examples into a batch."""

import random
from typing import Any, NamedTuple

from ..errors import BadSample, redact
from ..sample import Sample

# An example has `counts` ({unit: number}) for the loss to divide by, and may have `notes` for the log to count.
Example = dict[str, Any]
Batch = dict[str, Any]


class Recipe:
    token_budget: int | None = None  # pack rows up to this many `counts["tokens"]`
    one_example_a_sample = True

    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        """All randomness comes from `rng`. Raise BadSample to skip the sample."""
        raise NotImplementedError

    def collate(self, examples: list[Example]) -> Batch:
        raise NotImplementedError

    def length(self, sample: Sample) -> float:
        """A cheap estimate, with nothing decoded, for `data.group_by_length`."""
        return sum(map(len, sample.captions()))

    def preview(self, example: Example) -> dict[str, Any]:
        """For tools.check: `pieces` of (text, is it trained), and `media` with `frames` as the model sees them."""
        raise NotImplementedError


class Skip(NamedTuple):
    source: str
    key: str
    origin: str
    reason: str
    detail: str

    def __str__(self) -> str:
        return f"source {self.source}, sample {self.key!r} in {self.origin}: {self.reason}: {self.detail}"


def attempt(recipe: Recipe, sample: Sample, rng: random.Random, train: bool) -> list[Example] | Skip:
    try:
        if sample.error:
            raise sample.error
        examples = recipe.examples(sample, rng, train)
    except BadSample as bad:
        return Skip(sample.source, sample.key, redact(sample.origin), bad.reason, bad.detail)
    for example in examples:
        example["key"], example["source"] = sample.key, sample.source
    return examples


def make_batch(recipe: Recipe, examples: list[Example]) -> Batch:
    batch = recipe.collate(examples) if examples else {}
    batch["keys"] = [example["key"] for example in examples]
    batch["sources"] = [example["source"] for example in examples]
    units = examples[0].get("counts", {}) if examples else {}
    batch["counts"] = {"samples": [1] * len(examples)} | {unit: [e["counts"][unit] for e in examples] for unit in units}
    return batch
