"""A recipe turns raw samples into one task's examples, and examples into a batch. batch.py lists their fields."""

import random
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..errors import BadSample, redact
from ..sample import Sample

# Open types, since a fork's recipe has fields of its own.
Example = dict[str, Any]
Batch = dict[str, Any]
# Gives other samples of a sample's source, in an order that depends on nothing but the sample and the generator.
Others = Callable[[Sample, random.Random], Iterator[Sample]]


class Recipe:
    token_budget: int | None = None  # pack rows up to this many `counts["tokens"]`
    one_example_a_sample = True
    shuffles_media = False  # if set, validation calls `shuffled_examples` in place of `examples`

    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        """All randomness comes from `rng`. Raise BadSample to skip the sample."""
        raise NotImplementedError

    def shuffled_examples(self, sample: Sample, others: Iterator[Sample], rng: random.Random) -> list[Example]:
        """Validation examples for the shuffled-picture control, with pictures from `others`. See `first_different`."""
        raise NotImplementedError

    def collate(self, examples: list[Example]) -> Batch:
        raise NotImplementedError

    def length(self, sample: Sample) -> float:
        """A cheap estimate, with nothing decoded, for `data.group_by_length`."""
        return sum(map(len, sample.captions()))

    def preview(self, example: Example) -> dict[str, Any]:
        """For tools.check: `pieces` of (text, is it trained), and `media` with `frames` as the model sees them."""
        raise NotImplementedError

    def idle_settings(self, samples: list[Sample]) -> list[str]:
        """A warning for each setting of a source that finds nothing to act on in these samples of it."""
        return []


class Skip(NamedTuple):
    source: str
    key: str
    origin: str
    reason: str
    detail: str

    def __str__(self) -> str:
        return f"source {self.source}, sample {self.key!r} in {self.origin}: {self.reason}: {self.detail}"


def attempt(
    recipe: Recipe, sample: Sample, rng: random.Random, train: bool, others: Others | None = None
) -> list[Example] | Skip:
    """A sample's examples, or why it is skipped. Validation passes `others`, for the shuffled-picture control."""
    try:
        if sample.error:
            raise sample.error
        if others and recipe.shuffles_media:
            examples = recipe.shuffled_examples(sample, others(sample, rng), rng)
        else:
            examples = recipe.examples(sample, rng, train)
    except BadSample as bad:
        return Skip(sample.source, sample.key, redact(sample.origin), bad.reason, bad.detail)
    for example in examples:
        example["key"], example["source"] = sample.key, sample.source
    return examples


def make_batch(recipe: Recipe, examples: list[Example]) -> Batch:
    batch = recipe.collate(examples) if examples else {}
    if isinstance(batch.get("host"), dict):  # recipes written for the first release leave the wrapping to us
        batch["host"] = UserDict(batch["host"])
    batch["keys"] = [example["key"] for example in examples]
    batch["sources"] = [example["source"] for example in examples]
    batch["counts"] = {"samples": [1] * len(examples)}
    for unit in examples[0].get("counts", {}) if examples else ():
        batch["counts"][unit] = [example["counts"][unit] for example in examples]
    return batch


def first_different(
    own: torch.Tensor, others: Iterable[Sample], decode: Callable[[Sample], Iterable[torch.Tensor]]
) -> torch.Tensor:
    """The first picture of `others` that is not `own`. `decode` gives a sample's pictures, made as `own` was."""
    return next(different_pictures([own], others, decode))


def different_pictures(
    own: list[torch.Tensor], others: Iterable[Sample], decode: Callable[[Sample], Iterable[torch.Tensor]]
) -> Iterator[torch.Tensor]:
    """At least one picture that is none of `own`. Pixels are compared, since rows may hold copies of one picture."""
    found = False
    for other in others:
        try:
            for pixels in decode(other):
                if not any(torch.equal(pixels, mine) for mine in own):
                    found = True
                    yield pixels
        except BadSample:
            continue  # it is reported when its own turn comes
    if not found:
        raise BadSample("no_other_media", "the shuffled control found no other picture or video in its source")
