"""A stretch: consecutive rows of a source that is read in order, and the place that reading has reached in them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..sample import Sample
from ..sources.base import Rows, Source
from .room import Room, content_bytes


class Segment(NamedTuple):
    """Rows `start` to `stop` of a shard. A `stop` of None is its end."""

    shard: int
    start: int
    stop: int | None


class Mark(NamedTuple):
    segment: int = 0
    row: int | None = None  # None at the segment's start
    offset: int | None = None  # the byte at which that row starts, where the format has one


class Stretch:
    def __init__(
        self, source: Source, segments: list[Segment], mark: Sequence[Any], room: Room, crowded: bool = False
    ) -> None:
        """`crowded` says that the source has fewer free starting points than there are lanes."""
        self.source, self.segments, self.mark, self.room, self.crowded = source, segments, Mark(*mark), room, crowded
        self._rows: Rows | None = None
        self._stays_open = False

    @property
    def ended(self) -> bool:
        return self.mark.segment >= len(self.segments)

    def read(self, count: int, most_bytes: float, briefly: bool = False) -> Iterator[tuple[Sample, int]]:
        """Samples and their sizes, up to `count` or `most_bytes`, and on to where the shard can pause cheaply.

        The file stays open for the next call, unless the process has too many open, or `briefly` is set.
        """
        while not self.ended and count > 0 and most_bytes > 0:
            segment = self.segments[self.mark.segment]
            shard = self.source.shards[segment.shard]
            row = segment.start if self.mark.row is None else self.mark.row
            if self._rows is None:
                self._rows = self._open(segment, row, count, briefly)
            for sample, offset in self._rows:
                row, size = row + 1, content_bytes(sample)
                count, most_bytes = count - 1, most_bytes - size
                self.mark = Mark(self.mark.segment, row, offset)
                yield sample, size
                if (count <= 0 or most_bytes <= 0) and shard.next_pause(row) == row:
                    break
            else:
                self.mark = Mark(self.mark.segment + 1)
            if not self._stays_open or self.mark.row is None:
                self._close()

    def _open(self, segment: Segment, row: int, count: int, briefly: bool) -> Rows:
        shard, stop = self.source.shards[segment.shard], segment.stop
        if self.crowded:
            shard.prepare_for_sharing()
        self._stays_open = self.room.free_files > 0 and not briefly
        if self._stays_open:
            self.room.free_files -= 1
        else:
            pause = shard.next_pause(row + count)
            if stop is None or pause < stop:
                stop = pause
        return self.source.read(segment.shard, row, stop, self.mark.offset)

    def _close(self) -> None:
        if self._rows is not None:
            self._rows.close()
        if self._stays_open:
            self.room.free_files += 1
        self._rows, self._stays_open = None, False
