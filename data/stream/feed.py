"""A reader whose next few samples are already being decoded. Its cursor shows only what the lane has taken."""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ..recipes.base import Example, Recipe, Skip, attempt
from ..sample import Sample
from .reader import Reader, ReaderCursor
from .room import content_bytes
from .shuffle import seeded
from .workers import Helpers

_BURST_ROWS, _BURST_BYTES = 16, 1 << 20


class Row(NamedTuple):
    before: ReaderCursor
    ends_pass: bool = False
    outcome: Callable[[], list[Example] | Skip] | None = None  # None at the end of a pass, and for a held-out row


def decode(recipe: Recipe, sample: Sample, seed: tuple[object, ...]) -> list[Example] | Skip:
    return attempt(recipe, sample, seeded(*seed), train=True)


class Feed:
    def __init__(self, reader: Reader, number: int, seed: int, helpers: Helpers, share: float) -> None:
        """`share` is this source's part of the lane's samples."""
        self.reader, self.number, self.seed, self.helpers, self.share = reader, number, seed, helpers, share
        # A source that gives a fifth of the samples may be nearly all of the work, as videos among captions are.
        self.depth = math.ceil(2 * helpers.count * min(1.0, 4 * share))
        self.given = 0
        self._ahead: deque[Row] = deque()
        self._decoding = 0
        self._largest = 0  # bytes of a sample

    def cursor(self) -> ReaderCursor:
        return self._ahead[0].before if self._ahead else self.reader.cursor()

    def remaining(self) -> int | None:
        return self.reader.remaining(self.cursor())

    def next(self) -> Row:
        if not self._ahead:
            self._read_burst()
        while self._decoding < self.depth and len(self._ahead) < 16 * self.depth:
            self._read_ahead()
        row = self._ahead.popleft()
        self._decoding -= row.outcome is not None
        self.given += 1
        return row

    def replay(self, count: int, wanted: set[int]) -> dict[int, Row]:
        """After a resume: pass over `count` rows, and decode only the wanted ones."""
        rows = {}
        for place in range(count):
            if place in wanted:
                rows[place] = self._read()
            else:
                self.reader.next()
        self.given = count
        return rows

    def _read_burst(self) -> None:
        """Small rows are fetched several at a time, since each picture drives that code out of the CPU's caches."""
        self._read_ahead()
        if self.reader.source.seekable:
            for _ in range(min(_BURST_ROWS, int(self.share * _BURST_BYTES) // (self._largest or 1)) - 1):
                self._read_ahead()

    def _read_ahead(self) -> None:
        self._ahead.append(self._read())
        self._decoding += self._ahead[-1].outcome is not None

    def _read(self) -> Row:
        before, sample = self.reader.cursor(), self.reader.next()
        if sample is None or self.reader.source.held_out(sample):
            return Row(before, ends_pass=sample is None)
        self._largest = max(self._largest, content_bytes(sample))
        seed = (self.seed, self.reader.epoch, self.number, sample.place)
        return Row(before, outcome=self.helpers.submit(sample, seed))
