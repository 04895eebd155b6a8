"""The interface of a source: a list of shards, each read by position or in order."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import BadSample, DataError
from ..sample import Sample
from ..settings import Limits, SourceConfig
from .cache import Cache
from .paths import file_name

# A sample, and the byte offset of the next one where the format has such a thing.
Rows = Generator[tuple[Sample, int | None], None, None]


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
    """One file. Implement `get` and set `seekable`, or implement `read`. It must survive pickling."""

    path: str
    count: int | None = None
    seekable = False

    def get(self, row: int) -> Sample:
        raise NotImplementedError

    def read(self, row: int = 0, offset: int | None = None) -> Rows:
        """Samples from `row` on. `offset`, if given, is the one that came with the row before."""
        for index in range(row, self.count or 0):
            yield self.get(index), None


class Source:
    def __init__(self, name: str, config: SourceConfig, shards: list[Shard], revision: str | None = None) -> None:
        self.name, self.config, self.shards, self.revision = name, config, shards, revision
        self.seekable = all(shard.seekable for shard in shards)
        self.size: int | None = None
        self.spans: list[tuple[int, int, int]] = []  # shard, first row, end row
        if all(shard.count is not None for shard in shards):
            self._cut()
        elif config.skip or config.take:
            raise DataError(f"source {name}: skip and take need known sample counts")

    def _cut(self) -> None:
        first, passed = self.config.skip, 0
        end = first + (self.config.take or 1 << 62)
        for index, shard in enumerate(self.shards):
            start, stop = max(0, first - passed), min(shard.count or 0, end - passed)
            passed += shard.count or 0
            if start < stop:
                self.spans.append((index, start, stop))
        self._starts = [0, *itertools.accumulate(stop - start for _, start, stop in self.spans)]
        self.size = self._starts[-1]

    def get(self, position: int) -> Sample:
        span = bisect.bisect_right(self._starts, position) - 1
        shard, start, _ = self.spans[span]
        row = start + position - self._starts[span]
        return self._stamp(self.shards[shard].get(row), shard, row)

    def read(self, shard: int, row: int, stop: int | None, offset: int | None = None) -> Rows:
        """Rows `row` to `stop` of one shard. Its last span reads on to the real end, whatever a sidecar said."""
        if stop == self.shards[shard].count and not self.config.take:
            stop = None
        rows = self.shards[shard].read(row, offset)
        try:
            for index, (sample, after) in enumerate(
                itertools.islice(rows, None if stop is None else max(0, stop - row)), row
            ):
                yield self._stamp(sample, shard, index), after
        finally:
            rows.close()

    def __iter__(self) -> Iterator[Sample]:
        """One pass, in stored order."""
        spans: Any = self.spans if self.size is not None else [(index, 0, None) for index in range(len(self.shards))]
        return (sample for span in spans for sample, _ in self.read(*span))

    def held_out(self, sample: Sample) -> bool:
        if not self.config.holdout:
            return False
        if (key := _media_key(sample)) is None:
            return False  # training will report it
        digest = hashlib.blake2b(key.encode(errors="replace"), digest_size=8).digest()
        return int.from_bytes(digest, "big") < self.config.holdout * 2**64

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """Cursors are positions, so a resume needs the same files with the same counts, and rows in the same order."""
        size = self.size or 0
        spots = (
            [_media_key(self.get(position)) for position in range(0, size, -(-size // 16) or 1)]
            if self.seekable
            else None
        )
        listing = repr((spots, [(file_name(shard.path), shard.count) for shard in self.shards]))
        return {
            "files": len(self.shards),
            "size": self.size,
            "digest": hashlib.sha256(listing.encode()).hexdigest()[:16],
            "revision": self.revision,
        }

    def _stamp(self, sample: Sample, shard: int, row: int) -> Sample:
        sample.source, sample.config, sample.place = self.name, self.config, (shard, row)
        return sample


def _media_key(sample: Sample) -> str | None:
    try:
        return sample.media_key()
    except BadSample:
        return None
