"""Tries the recipe on a source at start-up, so that a source that gives nothing fails before any model loads."""

import itertools
import statistics
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple

from ..errors import DataError
from ..fields import probe_fields
from ..recipes.base import Recipe, Skip, attempt
from ..sample import Sample
from ..settings import DataConfig
from ..sources.base import Source
from ..sources.sharing import shared
from .room import content_bytes
from .shuffle import permute, seeded
from .skips import too_many_skips

_PROBED = 32  # samples of each source
_LOCAL_ROWS, _REMOTE_ROWS = 512, 64  # that the report on fields looks at
_ENOUGH_BUDGETS, _FEWEST_MEASURED = 8, 4  # long samples are slow to decode, and few of them tell enough


class Findings(NamedTuple):
    sample_bytes: float
    fields_line: str
    unused_fields: list[str]
    warnings: list[str]


def probe(source: Source, recipe: Recipe, config: DataConfig) -> Findings:
    return Findings(*_once_if_remote("probe", source, recipe, config, lambda: _probe(source, recipe, config)))


def slots_a_sample(source: Source, recipe: Recipe, config: DataConfig) -> float:
    """How many of a micro-batch's examples, or of its packed rows, one sample fills. Estimated from a few samples."""
    budget = recipe.token_budget
    if not budget and recipe.one_example_a_sample:
        return 1.0

    def measure() -> float:
        slots: list[float] = []
        with closing(_spread(source)) as samples:
            for sample in itertools.islice(samples, _PROBED):
                outcome = attempt(recipe, sample, seeded(0, sample.place), train=True)
                if not isinstance(outcome, Skip):
                    slots.append(sum(each["counts"]["tokens"] / budget if budget else 1 for each in outcome))
                if budget and len(slots) >= _FEWEST_MEASURED and sum(slots) >= _ENOUGH_BUDGETS:
                    break
        return statistics.fmean(slots or [1]) or 1.0

    return _once_if_remote("slots", source, recipe, config, measure)


def _once_if_remote(what: str, source: Source, recipe: Recipe, config: DataConfig, find: Callable[[], Any]) -> Any:
    if not source.is_remote:
        return find()
    return shared((what, source.name, source.config, source.revision, type(recipe).__name__, config), find)


def _probe(source: Source, recipe: Recipe, config: DataConfig) -> Findings:
    with closing(_spread(source)) as samples:
        first = list(itertools.islice(samples, _PROBED))
        if not first:
            raise DataError(f"source {source.name} ({source.config.path}) has no samples")
        rows = _REMOTE_ROWS if source.is_remote else _LOCAL_ROWS
        report = probe_fields(recipe, source.name, source.config, itertools.chain(first, samples), rows=rows)
    skips: list[Skip] = []
    with closing(_spread(source)) as samples:
        for sample in itertools.chain(first, itertools.islice(samples, _PROBED, None)):
            if source.held_out(sample):
                continue
            outcome = attempt(recipe, sample, seeded(0), train=False)
            if not isinstance(outcome, Skip):
                warnings = recipe.idle_settings(first)
                return Findings(statistics.fmean(map(content_bytes, first)), report.line, report.unused, warnings)
            skips.append(outcome)
            if len(skips) >= config.max_skipped.run:
                break
    if not skips:
        raise DataError(f"source {source.name} ({source.config.path}) has no samples outside its holdout")
    raise too_many_skips(f"source {source.name} gave no usable sample in {len(skips)} tries", skips)


def _spread(source: Source) -> Generator[Sample, None, None]:
    """All samples: in a random order if that is free, and otherwise with a short first request."""
    if source.seekable:
        size = source.size or 0
        yield from (source.get(permute(index, size, 0)) for index in range(size))
    elif source.is_remote:
        yield from source.first(_REMOTE_ROWS)
        yield from itertools.islice(source, _REMOTE_ROWS, None)
    else:
        yield from source
