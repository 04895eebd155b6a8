"""Where the shuffled-picture control finds other pictures. The choice is the same on any batch size and processes."""

import itertools
import random
from collections.abc import Iterable, Iterator
from functools import cached_property

from ..errors import BadSample
from ..sample import Sample
from ..sources.base import Source
from .shuffle import permute

_MOST_READ = 2000  # rows that are searched for another picture
_KEPT = 16  # samples with different pictures that are held from a source that is read in order


class OtherSamples:
    """Call it with a sample, and get other samples of the same source. Nothing is read until one is asked for."""

    def __init__(self, source: Source) -> None:
        self.source = source

    def __call__(self, sample: Sample, rng: random.Random) -> Iterator[Sample]:
        candidates: Iterable[Sample]
        if self.source.seekable:
            size, seed = self.source.size or 0, rng.getrandbits(63)
            candidates = (self.source.get(permute(index, size, seed)) for index in range(min(size, _MOST_READ)))
        else:
            candidates = rng.sample(self._first_samples, len(self._first_samples))
        yield from _one_for_each_medium(candidates, {sample.media_key()})

    @cached_property
    def _first_samples(self) -> list[Sample]:
        rows = itertools.islice(self.source, _MOST_READ)
        return list(itertools.islice(_one_for_each_medium(rows, set()), _KEPT))


def _one_for_each_medium(samples: Iterable[Sample], seen: set[str]) -> Iterator[Sample]:
    for sample in samples:
        try:
            key = sample.media_key()
        except BadSample:
            continue
        if key not in seen:
            seen.add(key)
            yield sample
