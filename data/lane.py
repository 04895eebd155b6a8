"""A lane mixes its readers, skips bad samples and fills micro-batches. Its cursor holds no samples."""

import bisect
import itertools
from collections import Counter
from typing import Any

from .errors import BadSample, DataError
from .reader import Reader
from .recipe import Batch, Example, Recipe, Skip, attempt, make_batch
from .sample import Sample
from .settings import DataConfig
from .shuffle import hashed, seeded
from .sources.base import Source

Cursor = dict[str, Any]


class Lane:
    def __init__(
        self, index: int, lanes: int, sources: list[Source], recipe: Recipe,
        config: DataConfig, seed: int, batch_size: int, cursor: Cursor | None,
    ) -> None:  # fmt: skip
        self.index, self.sources, self.recipe, self.config, self.seed = index, sources, recipe, config, seed
        self.sizes = [source.config.batch_size or batch_size for source in sources]
        self.weights = [source.config.weight or 0.0 for source in sources]
        cursor = cursor or {}
        positions = cursor.get("readers", [None] * len(sources))
        self.readers = [
            Reader(source, index, lanes, hashed(seed, number), config, self._length, positions[number])
            for number, source in enumerate(sources)
        ]
        self.draws: int = cursor.get("draws", 0)
        self.tallies: Counter[str] = Counter(cursor.get("tallies", {}))
        self.bad_runs: list[int] = list(cursor.get("bad_runs", [0] * len(sources)))
        self.skips: list[Skip] = []
        # A sample whose examples did not all fit is stored as "read it again, and drop the first `used`".
        self._carried: list[Example] = []
        self._before: Cursor = {}
        self._source, self._used = 0, 0
        if cursor.get("carried"):
            self._read(cursor["carried"][0])
            self._used = cursor["carried"][1]
            self._carried = self._carried[self._used :]

    def next_batch(self) -> Batch:
        budget, examples = self.recipe.token_budget, []
        only = (self._source if self._carried else self._choose()) if self.config.one_source_batches else None
        rows, room = self.sizes[only or 0], 0
        while rows or room:
            while not self._carried:
                self._read(self._choose() if only is None else only)
            size = self._carried[0]["counts"]["tokens"] if budget else 1
            if size > room and not rows:
                break
            if size > room:
                rows, room = rows - 1, budget or 1
            room = max(0, room - size)
            examples.append(example := self._carried.pop(0))
            self._used += 1
            self.tallies.update([f"source/{example['source']}/samples", *example.get("notes", ())])
        skips, self.skips = self.skips, []
        return make_batch(self.recipe, examples) | {"cursor": self._cursor(), "skips": skips}

    def _cursor(self) -> Cursor:
        cursor = {"draws": self.draws, "tallies": dict(self.tallies), "bad_runs": list(self.bad_runs)}
        if self._carried:
            return cursor | self._before | {"carried": (self._source, self._used)}
        return cursor | {"readers": [reader.cursor() for reader in self.readers]}

    def _choose(self) -> int:
        """By weight; or, with none, by what each source has left of the pass that all of them are in."""
        if len(self.readers) == 1:
            return 0
        chances = self.weights
        if not any(chances):
            epoch = min(reader.epoch for reader in self.readers)
            left = [reader.remaining() for reader in self.readers]
            # One with nothing left must still be drawn in the end, to close its pass.
            chances = [
                (1.0 if None in left else (count or 1e-6) / size) * (reader.epoch == epoch)
                for reader, count, size in zip(self.readers, left, self.sizes, strict=True)
            ]
        self.draws += 1
        bounds = list(itertools.accumulate(chances))
        return bisect.bisect_right(bounds, (hashed(self.seed, self.index, self.draws) >> 12) / 2**52 * bounds[-1])

    def _read(self, number: int) -> None:
        """Put a source's next good sample in `_carried`. Concatenated sources stop at the end of their pass."""
        reader, source = self.readers[number], self.sources[number]
        while True:
            self._before = {"readers": [each.cursor() for each in self.readers]}
            sample = reader.next()
            if sample is None and not any(self.weights):
                return
            if sample is None or source.held_out(sample):
                continue
            outcome = attempt(self.recipe, sample, seeded(self.seed, reader.epoch, number, sample.place), train=True)
            if not isinstance(outcome, Skip):
                self._carried, self._source, self._used, self.bad_runs[number] = outcome, number, 0, 0
                return
            self.skips.append(outcome)
            self.tallies.update([f"skipped/{outcome.reason}", f"source/{source.name}/skipped"])
            self.bad_runs[number] += 1
            if self.bad_runs[number] >= self.config.max_skipped.run:
                recent = [skip for skip in self.skips if skip.source == source.name]
                raise too_many_skips(
                    f"{self.bad_runs[number]} samples in a row were bad (data.max_skipped.run)", recent
                )

    def _length(self, sample: Sample) -> float:
        try:
            return self.recipe.length(sample)
        except BadSample:
            return 0  # it is reported when its turn comes


def too_many_skips(problem: str, skips: list[Skip]) -> DataError:
    counts, examples = Counter(skip.reason for skip in skips), {skip.reason: skip for skip in reversed(skips)}
    return DataError(
        f"{problem}:"
        + "".join(f"\n  {count} x {reason}, such as {examples[reason]}" for reason, count in counts.most_common())
    )
