"""A finite pass in stored order, for validation and the tools. Its batches do not depend on who reads them."""

import itertools
from collections.abc import Iterator

from ..recipes.base import Batch, Recipe, Skip, attempt, make_batch
from ..sample import Sample
from ..sources.base import Source
from .shuffle import seeded


def one_pass(
    sources: list[Source], recipe: Recipe, batch_size: int, max_samples: int | None = None,
    share: int = 0, shares: int = 1, held_out: bool = False,
) -> Iterator[Batch]:  # fmt: skip
    """Every `shares`-th batch. Batches are cut before bad samples are dropped, so one may be short or empty."""
    rows = itertools.chain.from_iterable(
        itertools.islice(_rows(source, held_out), limit)
        for source, limit in zip(sources, _limits(sources, max_samples), strict=True)
    )
    groups = iter(lambda: list(itertools.islice(rows, batch_size)), [])
    for group in itertools.islice(groups, share, None, shares):
        samples = [row if isinstance(row, Sample) else row[0].get(row[1]) for row in group]
        outcomes = [attempt(recipe, sample, seeded("fixed", sample.place), train=False) for sample in samples]
        skips = [outcome for outcome in outcomes if isinstance(outcome, Skip)]
        examples = [example for outcome in outcomes if not isinstance(outcome, Skip) for example in outcome]
        yield make_batch(recipe, examples) | {"skips": skips, "skipped": len(skips)}


def _rows(source: Source, held_out: bool) -> Iterator[Sample | tuple[Source, int]]:
    """Samples, or just their positions where those can be fetched later by whoever needs them."""
    if held_out and source.config.holdout:
        return filter(source.held_out, source)
    return ((source, position) for position in range(source.size or 0)) if source.seekable else iter(source)


def _limits(sources: list[Source], total: int | None) -> list[int | None]:
    """Equal shares of `total`. What a small source cannot use goes to the others."""
    if total is None:
        return [None] * len(sources)
    limits: list[int | None] = [0] * len(sources)
    sizes = [total if source.size is None else source.size for source in sources]
    for done, index in enumerate(sorted(range(len(sources)), key=sizes.__getitem__)):
        limits[index] = share = min(sizes[index], -(-total // (len(sources) - done)))
        total -= share
    return limits
