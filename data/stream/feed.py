"""A reader whose next few samples are already being decoded. Its cursor shows only what the lane has taken."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ..recipes.base import Example, Recipe, Skip, attempt
from ..sample import Sample
from .reader import Reader, ReaderCursor
from .shuffle import seeded
from .workers import Helpers


class Row(NamedTuple):
    before: ReaderCursor
    ends_pass: bool = False
    outcome: Callable[[], list[Example] | Skip] | None = None  # None at the end of a pass, and for a held-out row


def decode(recipe: Recipe, sample: Sample, seed: tuple[object, ...]) -> list[Example] | Skip:
    return attempt(recipe, sample, seeded(*seed), train=True)


class Feed:
    def __init__(self, reader: Reader, number: int, seed: int, helpers: Helpers, depth: int) -> None:
        self.reader, self.number, self.seed, self.helpers, self.depth = reader, number, seed, helpers, depth
        self.given = 0
        self._ahead: deque[Row] = deque()
        self._decoding = 0

    def cursor(self) -> ReaderCursor:
        return self._ahead[0].before if self._ahead else self.reader.cursor()

    def remaining(self) -> int | None:
        return self.reader.remaining(self.cursor())

    def next(self) -> Row:
        while not self._ahead or (self._decoding < self.depth and len(self._ahead) < 16 * self.depth):
            self._ahead.append(self._read())
            self._decoding += self._ahead[-1].outcome is not None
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

    def _read(self) -> Row:
        before, sample = self.reader.cursor(), self.reader.next()
        if sample is None or self.reader.source.held_out(sample):
            return Row(before, ends_pass=sample is None)
        seed = (self.seed, self.reader.epoch, self.number, sample.place)
        return Row(before, outcome=self.helpers.submit(sample, seed))
