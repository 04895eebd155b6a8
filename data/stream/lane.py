"""A lane mixes its sources, skips bad samples and fills micro-batches. Its cursor holds no samples."""

import bisect
import itertools
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..errors import LEFT_OUT_ON_PURPOSE, BadSample
from ..recipes.base import Batch, Example, Recipe, Skip, make_batch
from ..sample import Sample
from ..settings import DataConfig
from .feed import Feed
from .format1 import Format1Reader
from .packing import choose_row
from .reader import Reader, ReaderCursor, Reading
from .room import Room
from .shuffle import hashed
from .skips import too_many_skips as too_many_skips
from .workers import Helpers

Cursor = dict[str, Any]


def first_cursor(sources: int) -> Cursor:
    """Of a lane that has read nothing. `Lane._cursor` explains the fields."""
    counts = {name: [0] * sources for name in ("ahead", "rows", "bad_runs")}
    return {"readers": [ReaderCursor()] * sources, "waiting": [], "draws": 0, "tallies": {}, **counts}


@dataclass
class Workshop:
    """What the lanes of one process have in common."""

    readings: list[Reading]
    recipe: Recipe
    config: DataConfig
    seed: int
    batch_size: int
    order_version: int
    room: Room
    helpers: Helpers


@dataclass(eq=False)
class _Waiting:
    """A decoded sample whose examples are not all in a batch yet. A resumed lane reads it again."""

    source: int
    serial: int  # its place among the rows that its feed has given
    before: ReaderCursor
    examples: list[Example]
    used: list[int] = field(default_factory=list)

    def unused(self) -> list[int]:
        return [index for index in range(len(self.examples)) if index not in self.used]


class Lane:
    def __init__(self, index: int, shop: Workshop, cursor: Cursor | None) -> None:
        self.index, self.shop, self.recipe, self.config = index, shop, shop.recipe, shop.config
        self.sources = [reading.source for reading in shop.readings]
        self.sizes = [source.config.batch_size or shop.batch_size for source in self.sources]
        self.weights = [source.config.weight or 0.0 for source in self.sources]
        cursor = first_cursor(len(self.sources)) | (cursor or {})
        self.feeds = [self._feed(number, position) for number, position in enumerate(cursor["readers"])]
        self.draws: int = cursor["draws"]
        self.rows: list[int] = list(cursor["rows"])
        self.tallies: Counter[str] = Counter(cursor["tallies"])
        self.bad_runs: list[int] = list(cursor["bad_runs"])
        self.skips: list[Skip] = []
        self._waiting: list[_Waiting] = []  # oldest first
        self._restore(cursor["ahead"], cursor["waiting"])

    def next_batch(self) -> Batch:
        only = self._choose() if self.config.one_source_batches else None
        rows, budget = self.sizes[only or 0], self.recipe.token_budget
        if budget and self.shop.order_version > 1:
            examples = [example for _ in range(rows) for example in self._packed_row(only, budget)]
        else:
            examples = self._in_order(only, rows, budget)
        skips, self.skips = self.skips, []
        return make_batch(self.recipe, examples) | {"cursor": self._cursor(), "skips": skips}

    def _packed_row(self, only: int | None, budget: int) -> list[Example]:
        while True:
            offered = [(sample, index) for sample in self._waiting_of(only) for index in sample.unused()]
            sizes = [max(1, sample.examples[index]["counts"]["tokens"]) for sample, index in offered]
            passes = [0 if any(self.weights) else sample.before.epoch for sample, _ in offered]
            if chosen := choose_row(sizes, passes, budget):
                return [self._use(*offered[place]) for place in chosen]
            self._read(self._choose() if only is None else only)

    def _in_order(self, only: int | None, rows: int, budget: int | None) -> list[Example]:
        """`rows` examples; or, with a budget, `rows` rows that each end at the first example that does not fit."""
        examples, room = [], 0
        while rows or room:
            while not (waiting := self._waiting_of(only)):
                self._read(self._choose() if only is None else only)
            sample, index = waiting[0], waiting[0].unused()[0]
            size = sample.examples[index]["counts"]["tokens"] if budget else 1
            if size > room and not rows:
                break
            if size > room:
                rows, room = rows - 1, budget or 1
            room = max(0, room - size)
            examples.append(self._use(sample, index))
        return examples

    def _waiting_of(self, only: int | None) -> list[_Waiting]:
        return [sample for sample in self._waiting if only in (None, sample.source)]

    def _use(self, sample: _Waiting, index: int) -> Example:
        example = sample.examples[index]
        self.tallies.update([f"source/{example['source']}/samples", *example.get("notes", ())])
        sample.used.append(index)
        if len(sample.used) == len(sample.examples):
            self._waiting.remove(sample)
        return example

    def _choose(self) -> int:
        """By weight; or, with none, by what each source has left of the pass that all of them are in."""
        if len(self.feeds) == 1:
            return 0
        chances = self.weights
        if not any(chances):
            epochs = [feed.cursor().epoch for feed in self.feeds]
            left = [feed.remaining() for feed in self.feeds]
            current, counted = min(epochs), None not in left
            # One with nothing left must still be drawn in the end, to close its pass.
            chances = [
                ((count or 1e-6) / size if counted else 1.0) if epoch == current else 0.0
                for epoch, count, size in zip(epochs, left, self.sizes, strict=True)
            ]
        self.draws += 1
        bounds = list(itertools.accumulate(chances))
        draw = (hashed(self.shop.seed, self.index, self.draws) >> 12) / 2**52
        return bisect.bisect_right(bounds, draw * bounds[-1])

    def _read(self, number: int) -> None:
        """Add a source's next good sample to those that wait. Concatenated sources stop at the end of their pass."""
        feed = self.feeds[number]
        while True:
            row = feed.next()
            if row.ends_pass and not any(self.weights):
                return
            self.rows[number] += not row.ends_pass
            outcome = row.outcome() if row.outcome else []
            if isinstance(outcome, Skip):
                self._skip(number, outcome)
            elif outcome:
                self._waiting.append(_Waiting(number, feed.given - 1, row.before, outcome))
                self.bad_runs[number] = 0
                return

    def _skip(self, number: int, skip: Skip) -> None:
        self.skips.append(skip)
        kind = "left_out" if skip.reason in LEFT_OUT_ON_PURPOSE else "skipped"
        self.tallies.update([f"skipped/{skip.reason}", f"source/{skip.source}/{kind}"])
        self.bad_runs[number] += 1
        if self.bad_runs[number] >= self.config.max_skipped.run:
            recent = [each for each in self.skips if each.source == skip.source]
            raise too_many_skips(f"{self.bad_runs[number]} samples in a row were bad (data.max_skipped.run)", recent)

    def _cursor(self) -> Cursor:
        """Each reader stands before its oldest waiting sample. `ahead` rows were read from there, and `waiting` has
        the source, the place among those rows and the used examples of each sample that still waits.
        """
        readers, firsts = [feed.cursor() for feed in self.feeds], [feed.given for feed in self.feeds]
        for sample in reversed(self._waiting):
            readers[sample.source], firsts[sample.source] = sample.before, sample.serial
        return {
            "readers": [tuple(reader) for reader in readers],
            "ahead": [feed.given - first for feed, first in zip(self.feeds, firsts, strict=True)],
            "waiting": [(each.source, each.serial - firsts[each.source], list(each.used)) for each in self._waiting],
            "draws": self.draws,
            "rows": list(self.rows),
            "tallies": dict(self.tallies),
            "bad_runs": list(self.bad_runs),
        }

    def _restore(self, ahead: list[int], waiting: list[Any]) -> None:
        rows = [
            feed.replay(ahead[number], {place for source, place, _ in waiting if source == number})
            for number, feed in enumerate(self.feeds)
        ]
        for number, place, used in waiting:
            row = rows[number][place]
            outcome = row.outcome() if row.outcome else []
            if isinstance(outcome, Skip):  # its picture was there before the stop
                self._skip(number, outcome)
            elif len(used) < len(outcome):
                self._waiting.append(_Waiting(number, place, row.before, outcome, list(used)))

    def _feed(self, number: int, cursor: Any) -> Feed:
        shop = self.shop
        kind = Reader if shop.order_version > 1 else Format1Reader
        seed, length = hashed(shop.seed, number), partial(_length, shop.recipe)
        reader = kind(shop.readings[number], self.index, seed, self.config, length, cursor, shop.room)
        amounts = self.weights if any(self.weights) else [source.size or 1 for source in self.sources]
        return Feed(reader, number, shop.seed, shop.helpers, amounts[number] / sum(amounts))


def _length(recipe: Recipe, sample: Sample) -> float:
    """Not a method, since a reader that referred to its lane would keep its files open until a garbage collection."""
    try:
        return recipe.length(sample)
    except BadSample:
        return 0  # it is reported when its turn comes
