"""One lane's share of one source, pass after pass, behind a cursor of a few numbers.

A source that is read by position maps the lane's range through a bijection. Any other is read in a few stretches at
once, and shuffled a block at a time.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..sample import Sample
from ..settings import DataConfig
from ..sources.base import Source, spans_between
from .room import Held, Room, content_bytes
from .shares import Shares, in_proportion
from .shuffle import hashed, permute, seeded
from .stretch import Mark, Segment, Stretch

LANE_BLOCK_BYTES = 256 << 20  # a lane's blocks end here, all its sources together, even if they have few samples
_OPENING_BLOCK = 16  # a pass after the first opens with a block this many times smaller


class ReaderCursor(NamedTuple):
    epoch: int = 0  # the pass
    done: int = 0  # samples of this pass that lie before the current block
    taken: int = 0  # samples that the current block has given
    marks: Sequence[Sequence[Any]] | None = None  # where each stretch stood when that block began


@dataclass(frozen=True)
class Reading:
    """How all lanes read one source."""

    source: Source
    shares: Shares
    place: int = 0  # which of the sizes in `shares` is this source's
    bands: int = 1  # distant parts of a pass, of each of which every lane gets a range
    block_bytes: float = LANE_BLOCK_BYTES

    def share(self, lane: int, epoch: int) -> range:
        return self.shares.of(lane, epoch, self.place)


def choose_bands(source: Source, lanes: int, interleave: int) -> int:
    """Each range that starts inside a shard costs a reading of what lies before it, so there must be enough shards."""
    if source.entrances < lanes or source.entrances >= (source.size or math.inf):
        return interleave  # a start costs nothing, or will once the shards are prepared for sharing
    return max(1, min(interleave, source.entrances // (2 * lanes)))


class Reader:
    def __init__(
        self, reading: Reading, lane: int, seed: int, config: DataConfig, length: Callable[[Sample], float],
        cursor: Sequence[Any] | None = None, room: Room | None = None,
    ) -> None:  # fmt: skip
        self.reading, self.source, self.lanes = reading, reading.source, reading.shares.lanes
        self.lane, self.seed, self.config, self.length = lane, seed, config, length
        self.room = room or Room()
        self.epoch, self.done, self.taken, self.marks = ReaderCursor(*cursor or ())
        self._block: list[Held] | None = None  # what is left of it, last first
        self._stretches: list[Any] | None = None
        self._share = (-1, range(0))

    def cursor(self) -> ReaderCursor:
        return ReaderCursor(self.epoch, self.done, self.taken, self.marks)

    def remaining(self, cursor: ReaderCursor) -> int | None:
        """Samples left in the pass at a cursor, if the size is known."""
        if self.source.size is None:
            return None
        return max(0, self._share_size(cursor.epoch) - cursor.done - cursor.taken)

    def next(self) -> Sample | None:
        """None, once, at the end of each pass."""
        by_position = self.source.seekable and not self.config.group_by_length
        sample = self._next_by_position() if by_position else self._next_of_block()
        if sample is None:
            self.epoch, self.done, self.taken, self.marks = ReaderCursor(self.epoch + 1)
            self._block = self._stretches = None
        else:
            self.taken += 1
        return sample

    def _positions(self, epoch: int) -> range:
        if self._share[0] != epoch:
            self._share = epoch, self.reading.share(self.lane, epoch)
        return self._share[1]

    def _share_size(self, epoch: int) -> int:
        return len(self._positions(epoch))

    def _fetch(self, position: int) -> Sample:
        return self.source.get(permute(position, self.source.size or 0, hashed(self.seed, self.epoch)))

    def _next_by_position(self) -> Sample | None:
        left = self._positions(self.epoch)[self.done + self.taken :]
        return self._fetch(left[0]) if left else None

    def _next_of_block(self) -> Sample | None:
        if self._block is None:
            block = self._load_block()
            for held in block[: self.taken]:
                self.room.drop(held)
            self._block = block[self.taken :][::-1]
        if not self._block and self.taken:
            self.done, self.taken = self.done + self.taken, 0
            self.marks = [stretch.mark for stretch in self._stretches] if self._stretches else None
            self._block = self._load_block()[::-1]
        return self.room.take(self._block.pop()) if self._block else None

    def _load_block(self) -> list[Held]:
        group = self.config.group_by_length
        block = [(self.length(sample) if group else 0, self.room.hold(sample, size)) for sample, size in self._read()]
        rng = seeded(self.seed, self.epoch, self.lane, self.done)
        rng.shuffle(block)
        if group:
            block.sort(key=lambda item: item[0])
            runs = [block[start : start + group] for start in range(0, len(block), group)]
            whole = runs[: len(block) // group]
            rng.shuffle(whole)
            block = [item for run in whole + runs[len(whole) :] for item in run]
        return [held for _, held in block]

    def _read(self) -> Iterator[tuple[Sample, int]]:
        """The samples of the next block, with their sizes in bytes."""
        if not self.source.seekable:
            return self._read_stretches()
        samples = map(self._fetch, self._positions(self.epoch)[self.done :][: self.config.shuffle_block])
        return ((sample, content_bytes(sample)) for sample in samples)

    def _read_stretches(self) -> Iterator[tuple[Sample, int]]:
        if self._stretches is None:
            plans = self._plan_uncounted() if self.source.size is None else self._plan()
            crowded = self._is_crowded()
            marks = self.marks or [Mark()] * len(plans)
            self._stretches = [
                Stretch(self.source, plan, mark, self.room, crowded) for plan, mark in zip(plans, marks, strict=True)
            ]
        # A run of whole epochs takes a few samples of the next pass to fill its last step, and should fetch no more.
        opening = self.epoch > 0 and self.done == 0 and not self.config.group_by_length
        count = max(1, self.config.shuffle_block // (_OPENING_BLOCK if opening else 1))
        stretches = [stretch for stretch in self._stretches if not stretch.ended]
        seeded(self.seed, self.epoch, self.lane, self.done, "turns").shuffle(stretches)
        free = self.reading.block_bytes
        for stretch in stretches:
            quota = math.ceil(count / len(stretches))
            for sample, size in stretch.read(quota, self.reading.block_bytes / len(stretches), briefly=opening):
                free -= size
                yield sample, size
            if free <= 0:
                return

    def _is_crowded(self) -> bool:
        starts = self.source.entrances if self.source.size is not None else len(self.source.shards)
        return starts < self.lanes

    def _plan(self) -> list[list[Segment]]:
        """The segments of each stretch. A pass has the shards in a random order, and starts at a random sample."""
        size, bands, share = self.source.size or 0, self.reading.bands, self._positions(self.epoch)
        if not share:
            return []
        rng = seeded(self.seed, self.epoch)
        spans = rng.sample(self.source.spans, len(self.source.spans)) * 2  # twice, for the range that wraps around
        start = rng.randrange(size) if self.lanes > 1 else 0
        band_sizes = [len(range(band, size, bands)) for band in range(bands)]
        ways = max(1, self.config.interleave // bands)
        plans = []
        for band_size, part in zip(band_sizes, in_proportion(share, band_sizes), strict=True):
            segments = [Segment(*span) for span in spans_between(spans, start + part.start, start + part.stop)]
            plans += [segments[way::ways] for way in range(min(ways, len(segments)))]
            start += band_size
        return plans

    def _plan_uncounted(self) -> list[list[Segment]]:
        shards, ways = len(self.source.shards), self.config.interleave
        order = seeded(self.seed, self.epoch).sample(range(shards), shards)
        slot = (self.lane + self.epoch + self.seed) % self.lanes
        if shards >= self.lanes:
            mine = [Segment(shard, 0, None) for shard in order[slot :: self.lanes]]
            return [mine[way::ways] for way in range(min(ways, len(mine)))]
        # Too few shards to deal out, so the lanes that meet in one count its rows and divide them.
        part, place = divmod(slot, shards)
        sharers = len(range(place, self.lanes, shards))
        rows, pieces = self.source.shards[order[place]].prepare_for_sharing(), sharers * ways
        return [
            [Segment(order[place], piece * rows // pieces, (piece + 1) * rows // pieces)]
            for piece in range(part, pieces, sharers)
        ]
