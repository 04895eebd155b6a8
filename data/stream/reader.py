"""One lane's share of one source, pass after pass, behind a cursor of a few numbers.

A pass is cut into equal ranges that rotate among the lanes. A seekable source maps its range through a
bijection. Any other is read in a few stretches at once, and shuffled a block at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ..sample import Sample
from ..settings import DataConfig
from ..sources.base import Rows, Source
from .shuffle import hashed, permute, seeded

Segment = tuple[int, int, int | None, int, int]  # shard, first row, end row; keep rows with `row % step == phase`
Mark = tuple[int, int | None, int | None]  # segment, next row, byte offset


class Reader:
    def __init__(
        self, source: Source, lane: int, lanes: int, seed: int, config: DataConfig,
        length: Callable[[Sample], float], cursor: Sequence[Any] | None = None,
    ) -> None:  # fmt: skip
        self.source, self.lane, self.lanes, self.seed, self.config, self.length = (
            source,
            lane,
            lanes,
            seed,
            config,
            length,
        )
        # `done` samples of this pass lie before the current block, and `marks` is where that block starts.
        start: Sequence[Any] = cursor or (0, 0, 0, None)
        self.epoch, self.done, self.taken, self.marks = start
        self._block: Sequence[Sample | int] | None = None
        self._stretches: list[_Stretch] | None = None

    def cursor(self) -> tuple[Any, ...]:
        return self.epoch, self.done, self.taken, self.marks

    def remaining(self) -> int | None:
        """Samples left in this pass, if the size is known."""
        if self.source.size is None:
            return None
        return max(0, sum(map(len, self._ranges())) - self.done - self.taken)

    def next(self) -> Sample | None:
        """None, once, at the end of each pass."""
        if self._block is None:
            self._block = self._load()
        if self._block and self.taken >= len(self._block):
            self.done, self.taken = self.done + len(self._block), 0
            self.marks = [stretch.mark for stretch in self._stretches] if self._stretches else None
            self._block = self._load()
        if not self._block:
            self.epoch, self.done, self.taken, self.marks = self.epoch + 1, 0, 0, None
            self._block = self._stretches = None
            return None
        item = self._block[self.taken]
        self.taken += 1
        return self._fetch(item) if isinstance(item, int) else item

    def _fetch(self, position: int) -> Sample:
        return self.source.get(permute(position, self.source.size or 0, hashed(self.seed, self.epoch)))

    def _slots(self) -> tuple[range, int]:
        """Which of the pass's equal parts are this lane's, and how many parts there are."""
        parts = self.lanes * (1 if self.source.seekable else self.config.interleave)
        return range((self.lane + self.epoch + self.seed) % self.lanes, parts, self.lanes), parts

    def _ranges(self) -> list[range]:
        (slots, parts), size = self._slots(), self.source.size or 0
        # The odd samples are spread lane by lane, so that no two shares differ by more than one.
        each, odd = divmod(size, parts)
        return [range(slot * each + min(slot, odd), (slot + 1) * each + min(slot + 1, odd)) for slot in slots]

    def _load(self) -> Sequence[Sample | int]:
        size, group = self.config.shuffle_block, self.config.group_by_length
        if self.source.seekable:
            positions = self._ranges()[0][self.done :]
            if not group:
                return positions
            block = [self._fetch(position) for position in positions[:size]]
        else:
            if self._stretches is None:
                plans = self._plan()
                marks = self.marks or [(0, None, None)] * len(plans)
                self._stretches = [_Stretch(self.source, plan, mark) for plan, mark in zip(plans, marks, strict=True)]
            block, open_stretches = [], list(self._stretches)
            while open_stretches and len(block) < size:
                turn = (self.done + len(block)) % len(open_stretches)
                sample = open_stretches[turn].next()
                if sample is None:
                    del open_stretches[turn]
                else:
                    block.append(sample)
        rng = seeded(self.seed, self.epoch, self.lane, self.done)
        rng.shuffle(block)
        if group:
            block.sort(key=self.length)
            groups = [block[start : start + group] for start in range(0, len(block), group)]
            whole = groups[: len(block) // group]
            rng.shuffle(whole)
            block = [sample for run in whole + groups[len(whole) :] for sample in run]
        return block

    def _plan(self) -> list[list[Segment]]:
        """The segments of each stretch in this pass."""
        source, (slots, parts) = self.source, self._slots()
        rng = seeded(self.seed, self.epoch)
        if source.size is None:
            order = rng.sample(range(len(source.shards)), len(source.shards))
            if len(order) >= self.lanes:
                return [[(shard, 0, None, 1, 0) for shard in order[slot::parts]] for slot in slots]
            # Too few shards to deal out: the lanes that share one take every n-th row of it.
            phase, shard = divmod(slots[0], len(order))
            return [[(order[shard], 0, None, len(range(shard, self.lanes, len(order))), phase)]]
        spans = rng.sample(source.spans, len(source.spans))
        plans: list[list[Segment]] = []
        for wanted in self._ranges():
            plans.append([])
            passed = 0
            for shard, start, stop in spans:
                first, end = max(0, wanted.start - passed), min(stop - start, wanted.stop - passed)
                passed += stop - start
                if first < end:
                    plans[-1].append((shard, start + first, start + end, 1, 0))
        return plans


class _Stretch:
    """Reads its segments in order, and keeps its file open between blocks."""

    def __init__(self, source: Source, segments: list[Segment], mark: Mark) -> None:
        self.source, self.segments, self.mark = source, segments, mark
        self._rows: Rows | None = None

    def next(self) -> Sample | None:
        while self.mark[0] < len(self.segments):
            segment, row, offset = self.mark
            shard, first, end, step, phase = self.segments[segment]
            if self._rows is None:
                self._rows = self.source.read(shard, first if row is None else row, end, offset)
            for sample, offset in self._rows:
                self.mark = (segment, sample.place[1] + 1, offset)
                if sample.place[1] % step == phase:
                    return sample
            self.mark, self._rows = (segment + 1, None, None), None
        return None
