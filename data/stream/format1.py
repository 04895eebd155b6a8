"""Runs that began with format 1 of the stream's state go on in its order, so that they lose and repeat nothing.

There, lanes have equal shares of each pass, a block takes one sample from each stretch in turn, and a packed row ends
at the first example that does not fit. New runs use nothing in this file.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

from ..errors import BadSample
from ..sample import Sample
from ..sources.base import Rows, Source, spans_between
from ..sources.paths import file_name
from .reader import Reader
from .room import content_bytes
from .shuffle import seeded
from .stretch import Mark, Segment


def upgrade(state: dict[str, Any], batch_size: int) -> dict[str, Any]:
    """The same position, spelled as in format 2."""
    cursors = {}
    for lane, cursor in state["cursors"].items():
        waiting = [[number, 0, list(range(used))] for number, used in cursor.get("carried", [])]
        ahead = [sum(number == each for each, *_ in waiting) for number in range(len(cursor["readers"]))]
        kept = {name: value for name, value in cursor.items() if name != "carried"}
        rows = [
            epoch * (source["size"] or 0) // state["lanes"] + done + taken + extra
            for (epoch, done, taken, _), source, extra in zip(
                cursor["readers"], state["sources"]["train"], ahead, strict=True
            )
        ]
        cursors[lane] = {"tallies": {}} | kept | {"waiting": waiting, "ahead": ahead, "rows": rows}
    order = {"version": 1, "deal": 1, "whole_passes": False}
    return state | {"order": order, "holdout_version": 1, "slots": state["next"] * batch_size, "cursors": cursors}


def digest(source: Source) -> str:
    """What format 1 recorded of a source: its files' names and counts, and the media of 16 rows."""

    def media_key(position: int) -> str | None:
        try:
            return source.get(position).media_key()
        except BadSample:
            return None

    size = source.size or 0
    spots = [media_key(position) for position in range(0, size, -(-size // 16) or 1)] if source.seekable else None
    listing = repr((spots, [(file_name(shard.path), shard.count) for shard in source.shards]))
    return hashlib.sha256(listing.encode()).hexdigest()[:16]


class Format1Reader(Reader):
    def _slots(self, epoch: int) -> tuple[range, int]:
        """Which of the pass's equal parts are this lane's, and how many parts there are."""
        parts = self.lanes * (1 if self.source.seekable else self.config.interleave)
        return range((self.lane + epoch + self.seed) % self.lanes, parts, self.lanes), parts

    def _ranges(self, epoch: int) -> list[range]:
        slots, parts = self._slots(epoch)
        each, odd = divmod(self.source.size or 0, parts)
        return [range(slot * each + min(slot, odd), (slot + 1) * each + min(slot + 1, odd)) for slot in slots]

    def _positions(self, epoch: int) -> range:
        return self._ranges(epoch)[0]

    def _share_size(self, epoch: int) -> int:
        return sum(map(len, self._ranges(epoch)))

    def _read_stretches(self) -> Iterator[tuple[Sample, int]]:
        if self._stretches is None:
            self._stretches = self._new_stretches()
            for stretch, mark in zip(self._stretches, self.marks or (), strict=False):
                stretch.mark = Mark(*mark)
        count, unfinished = 0, list(self._stretches)
        while unfinished and count < self.config.shuffle_block:
            turn = (self.done + count) % len(unfinished)
            if (sample := unfinished[turn].next()) is None:
                del unfinished[turn]
            else:
                count += 1
                yield sample, content_bytes(sample)

    def _new_stretches(self) -> list["_Stretch"]:
        source, rng = self.source, seeded(self.seed, self.epoch)
        if source.size is not None:
            spans = rng.sample(source.spans, len(source.spans))
            return [
                _Stretch(source, [Segment(*span) for span in spans_between(spans, wanted.start, wanted.stop)])
                for wanted in self._ranges(self.epoch)
            ]
        slots, parts = self._slots(self.epoch)
        order = [Segment(shard, 0, None) for shard in rng.sample(range(len(source.shards)), len(source.shards))]
        if len(order) >= self.lanes:
            return [_Stretch(source, order[slot::parts]) for slot in slots]
        phase, place = divmod(slots[0], len(order))
        return [_Stretch(source, [order[place]], len(range(place, self.lanes, len(order))), phase)]


class _Stretch:
    """Gives the rows with `row % step == phase`, and keeps its file open."""

    def __init__(self, source: Source, segments: list[Segment], step: int = 1, phase: int = 0) -> None:
        self.source, self.segments, self.step, self.phase = source, segments, step, phase
        self.mark = Mark()
        self._rows: Rows | None = None

    def next(self) -> Sample | None:
        while self.mark.segment < len(self.segments):
            number, row, offset = self.mark
            shard, start, stop = self.segments[number]
            if self._rows is None:
                self._rows = self.source.read(shard, start if row is None else row, stop, offset)
            for sample, offset in self._rows:
                self.mark = Mark(number, sample.place[1] + 1, offset)
                if sample.place[1] % self.step == self.phase:
                    return sample
            self.mark, self._rows = Mark(number + 1), None
        return None
