"""A finite pass in stored order, for validation and the tools. Its batches do not depend on who reads them."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..errors import DataError
from ..recipes.base import Batch, Recipe, Skip, attempt, make_batch
from ..sample import Sample
from ..sources.base import Source, spans_between
from .others import OtherSamples
from .selection import first_rows
from .shuffle import seeded
from .workers import Helpers


class _Row(NamedTuple):
    source: int
    content: Sample | int  # or just its position, where whoever needs it can fetch it


@dataclass
class Pass:
    """Batches are cut before bad samples are dropped, so one may be short or empty."""

    sources: list[Source]
    limits: list[int | None]  # the most rows of each source
    recipe: Recipe
    batch_size: int
    held_out: bool = False
    leave_out: Container[int] = ()
    contiguous: bool = False

    @property
    def is_by_position(self) -> bool:
        """If not, a rank reads its rows in order, with one worker."""
        return not self._is_cut_in_runs and all(map(self._is_by_position, self.sources))

    def batches(self, rank: int, ranks: int, helpers: int, worker: int, workers: int) -> Iterator[Batch]:
        """One worker's share of the batches."""
        share, shares = worker * ranks + rank, workers * ranks
        with closing(Helpers(self._batch, helpers)) as pool:
            started: deque[Callable[[], Batch]] = deque()
            for number, rows in self._run(share, shares) if self._is_cut_in_runs else self._every(share, shares):
                started.append(pool.submit(number, rows))
                if len(started) > helpers:
                    yield started.popleft()()
            while started:
                yield started.popleft()()

    @property
    def _is_cut_in_runs(self) -> bool:
        return self.contiguous and all(source.size is not None and not self._sifts(source) for source in self.sources)

    def _sifts(self, source: Source) -> bool:
        return bool(self.held_out and source.config.holdout)

    def _is_by_position(self, source: Source) -> bool:
        return source.seekable and not self._sifts(source)

    def _size(self, number: int) -> int:
        size, limit = self.sources[number].size or 0, self.limits[number]
        return size if limit is None else min(size, limit)

    def _every(self, share: int, shares: int) -> Iterator[tuple[int, list[_Row]]]:
        def rows() -> Iterator[_Row]:
            for number, source in enumerate(self.sources):
                if self._is_by_position(source):
                    yield from (_Row(number, position) for position in range(self._size(number)))
                else:
                    yield from (_Row(number, each) for each in first_rows(source, self.limits[number], self.held_out))

        return itertools.islice(enumerate(self._groups(rows())), share, None, shares)

    def _run(self, share: int, shares: int) -> Iterator[tuple[int, list[_Row]]]:
        sizes = [self._size(number) for number in range(len(self.sources))]
        batches = math.ceil(sum(sizes) / self.batch_size)
        first, end = (math.ceil(each * batches / shares) for each in (share, share + 1))

        def rows() -> Iterator[_Row]:
            start, stop = first * self.batch_size, end * self.batch_size
            for number, size in enumerate(sizes):
                wanted = range(max(0, start), min(size, stop))
                source = self.sources[number]
                yield from (_Row(number, each) for each in (wanted if source.seekable else _exactly(source, wanted)))
                start, stop = start - size, stop - size

        return enumerate(self._groups(rows()), first)

    def _groups(self, rows: Iterator[_Row]) -> Iterator[list[_Row]]:
        while group := list(itertools.islice(rows, self.batch_size)):
            yield group

    @cached_property
    def _others(self) -> list[OtherSamples]:
        return [OtherSamples(source) for source in self.sources]

    def _batch(self, number: int, rows: list[_Row]) -> Batch:
        numbers = range(number * self.batch_size, number * self.batch_size + len(rows))
        examples, positions, skips = [], [], []
        for row_number, (source, content) in zip(numbers, rows, strict=True):
            if row_number in self.leave_out:
                continue
            sample = self.sources[source].get(content) if isinstance(content, int) else content
            outcome = attempt(self.recipe, sample, seeded("fixed", sample.place), False, self._others[source])
            if isinstance(outcome, Skip):
                skips.append(outcome)
            else:
                examples += outcome
                positions += [(row_number, index) for index in range(len(outcome))]
        about = {"number": number, "positions": positions, "rows_read": numbers, "skips": skips, "skipped": len(skips)}
        return make_batch(self.recipe, examples) | about


def share_limit(sources: list[Source], total: int | None) -> list[int | None]:
    """Equal shares of `total`. What a small source cannot use goes to the others."""
    limits: list[int | None] = [None] * len(sources)
    if total is None:
        return limits
    sizes = [total if source.size is None else source.size for source in sources]
    for done, index in enumerate(sorted(range(len(sources)), key=sizes.__getitem__)):
        limits[index] = share = min(sizes[index], math.ceil(total / (len(sources) - done)))
        total -= share
    return limits


def _exactly(source: Source, positions: range) -> Iterator[Sample]:
    """Other processes number their rows by the counts, so a shard must hold as many as it is said to."""
    for shard, start, stop in spans_between(source.spans, positions.start, positions.stop):
        row, last = start, None
        for last, _ in source.read(shard, start, stop):
            row += 1
            if row <= stop:
                yield last
        if row < stop and last is not None and last.error:
            yield from itertools.repeat(last, stop - row)  # each row that the damage took is reported
        elif row != stop:
            raise DataError(f"{source.shards[shard].path} does not hold the number of samples that is listed for it")
