"""The interface of a source: a list of shards, each read by position or in order."""

import bisect
import hashlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import BadSample, DataError
from ..sample import Sample
from ..settings import Limits, SourceConfig
from .cache import Cache
from .data_file import DataFile

# A sample, and the byte offset of the next one where the format has such a thing.
Rows = Generator[tuple[Sample, int | None], None, None]


class Span(NamedTuple):
    """Rows `start` to `stop` of one shard."""

    shard: int
    start: int
    stop: int


@dataclass
class Opening:
    """What a function that opens shards gets."""

    config: SourceConfig
    paths: list[str]  # without the `scheme://` that chose the opener
    role: str  # "train" or "val"
    limits: Limits
    cache: Cache
    revision: str | None = None  # in: what the run pinned; out: what was opened


class Shard:
    """One file. Implement `get` and set `seekable`, or implement `read`. It must survive pickling.

    The rest has defaults. It lets a shard that is read in order be shared among lanes at less cost.
    """

    path: str
    count: int | None = None
    seekable = False
    file: DataFile | None = None
    entrances = 1  # rows at which reading can start without reading what lies before them
    reading_bytes = 0  # the memory that reading takes, beside the samples

    def get(self, row: int) -> Sample:
        raise NotImplementedError

    def read(self, row: int = 0, offset: int | None = None) -> Rows:
        """Samples from `row` on. `offset`, if given, is the one that came with the row before."""
        for index in range(row, self.count or 0):
            yield self.get(index), None

    def read_until(self, row: int, stop: int | None, offset: int | None = None) -> Rows:
        """`read`, for a caller that will take nothing from `stop` on, so that less need be fetched."""
        return self.read(row, offset)

    def next_pause(self, row: int) -> int:
        """The first row from `row` on before which a reader can wait without holding much memory."""
        return row

    def prepare_for_sharing(self) -> int:
        """Called before several lanes start in its middle, to make that cheap. Returns the number of rows."""
        if self.count is not None:
            return self.count
        return sum(1 for _ in self.read())

    def count_rows(self) -> None:
        """Set `count`, if that is possible and was put off for its cost."""


class Source:
    identity: dict[str, Any]  # set by the stream: what tells this data from other data, wherever it lies
    holdout_version = 2  # runs of version 1 go by a row's first medium alone, as it is spelled

    def __init__(self, name: str, config: SourceConfig, shards: list[Shard], revision: str | None = None) -> None:
        self.name, self.config, self.shards, self.revision = name, config, shards, revision
        self.seekable = all(shard.seekable for shard in shards)
        self.is_remote = any(shard.file is not None and shard.file.is_remote for shard in shards)
        if config.skip or config.take or config.count_rows:
            self.count_rows()
        else:
            self._cut()

    def count_rows(self) -> None:
        uncounted = [shard for shard in self.shards if shard.count is None]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda shard: shard.count_rows(), uncounted))
        self._cut()

    def forget_counts(self) -> None:
        """For a run that began without them, since its order depends on that."""
        for shard in self.shards:
            if shard.file is not None and shard.file.is_remote:
                shard.count = None
        self._cut()

    def _cut(self) -> None:
        self.size: int | None = None
        self.spans: list[Span] = []
        self.entrances = sum(shard.entrances for shard in self.shards)
        if any(shard.count is None for shard in self.shards):
            if self.config.skip or self.config.take:
                raise DataError(f"source {self.name}: skip and take need known sample counts")
            return
        first, passed = self.config.skip, 0
        end = first + (self.config.take or 1 << 62)
        for index, shard in enumerate(self.shards):
            start, stop = max(0, first - passed), min(shard.count or 0, end - passed)
            passed += shard.count or 0
            if start < stop:
                self.spans.append(Span(index, start, stop))
        self._starts = [0, *itertools.accumulate(stop - start for _, start, stop in self.spans)]
        self.size = self._starts[-1]

    def get(self, position: int) -> Sample:
        span = bisect.bisect_right(self._starts, position) - 1
        shard, start, _ = self.spans[span]
        row = start + position - self._starts[span]
        return self.stamp(self.shards[shard].get(row), shard, row)

    def read(self, shard: int, row: int, stop: int | None, offset: int | None = None) -> Rows:
        """Rows `row` to `stop` of one shard. Its last span reads on to the real end, whatever a sidecar said."""
        if stop == self.shards[shard].count and not self.config.take:
            stop = None
        if stop is not None and row >= stop:
            return
        with closing(self.shards[shard].read_until(row, stop, offset)) as rows:
            wanted = itertools.islice(rows, None if stop is None else stop - row)
            for index, (sample, after) in enumerate(wanted, row):
                yield self.stamp(sample, shard, index), after

    def __iter__(self) -> Iterator[Sample]:
        """One pass, in stored order."""
        return self.first(None)

    def first(self, count: int | None) -> Generator[Sample, None, None]:
        """The first `count` samples in stored order, with no more fetched than they need."""
        spans: Any = self.spans if self.size is not None else [(index, 0, None) for index in range(len(self.shards))]
        for shard, start, stop in spans:
            if count is not None and count <= 0:
                return
            if count is not None:
                stop = start + count if stop is None else min(stop, start + count)
            with closing(self.read(shard, start, stop)) as rows:
                for sample, _ in itertools.islice(rows, count):
                    count = None if count is None else count - 1
                    yield sample

    def held_out(self, sample: Sample) -> bool:
        """Training leaves it out, because one of its media belongs to the holdout."""
        return any(self._sides(sample))

    def validates_on(self, sample: Sample) -> bool:
        """All of its media belong to the holdout. A row with media on both sides is used on neither."""
        sides = self._sides(sample)
        return bool(sides) and all(sides)

    def _sides(self, sample: Sample) -> list[bool]:
        if not self.config.holdout:
            return []
        try:
            keys = (self.holdout_version > 1 and sample.media_keys()) or [sample.media_key()]
        except BadSample:
            return []  # training will report it
        digests = [hashlib.blake2b(key.encode(errors="replace"), digest_size=8).digest() for key in keys]
        return [int.from_bytes(digest, "big") < self.config.holdout * 2**64 for digest in digests]

    def stamp(self, sample: Sample, shard: int, row: int) -> Sample:
        sample.source, sample.config, sample.place = self.name, self.config, (shard, row)
        return sample


def spans_between(spans: Iterable[Span], start: int, stop: int) -> list[Span]:
    """Positions `start` to `stop` of the spans laid end to end."""
    found, passed = [], 0
    for span in spans:
        first, end = max(0, start - passed), min(span.stop - span.start, stop - passed)
        passed += span.stop - span.start
        if first < end:
            found.append(Span(span.shard, span.start + first, span.start + end))
        if passed >= stop:
            break
    return found
