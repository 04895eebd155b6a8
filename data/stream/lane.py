"""A lane mixes its readers, skips bad samples and fills micro-batches. Its cursor holds no samples."""

import bisect
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ..errors import BadSample, DataError
from ..recipes.base import Batch, Example, Recipe, Skip, attempt, make_batch
from ..sample import Sample
from ..settings import DataConfig
from ..sources.base import Source
from .reader import Reader
from .shuffle import hashed, seeded

Cursor = dict[str, Any]


@dataclass
class _Carry:
    """A sample whose examples are not all in a batch yet. A cursor says: read it again, and drop the first `used`."""

    examples: list[Example]
    before: tuple[Any, ...]  # its reader's cursor
    used: int = 0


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
        self._carried: dict[int, _Carry] = {}  # at most one sample; one a source with `one_source_batches`
        for number, used in cursor.get("carried", []):
            self._read(number)
            if number in self._carried:
                self._carried[number].used = min(used, len(self._carried[number].examples) - 1)

    def next_batch(self) -> Batch:
        budget, examples = self.recipe.token_budget, []
        only = self._choose() if self.config.one_source_batches else None
        rows, room = self.sizes[only or 0], 0
        while rows or room:
            number = only if only is not None else next(iter(self._carried)) if self._carried else self._choose()
            if number not in self._carried and not self._read(number):
                continue
            carry = self._carried[number]
            example = carry.examples[carry.used]
            size = example["counts"]["tokens"] if budget else 1
            if size > room and not rows:
                break
            if size > room:
                rows, room = rows - 1, budget or 1
            room = max(0, room - size)
            examples.append(example)
            self.tallies.update([f"source/{example['source']}/samples", *example.get("notes", ())])
            carry.used += 1
            if carry.used == len(carry.examples):
                del self._carried[number]
        skips, self.skips = self.skips, []
        return make_batch(self.recipe, examples) | {"cursor": self._cursor(), "skips": skips}

    def _cursor(self) -> Cursor:
        carried = self._carried
        return {
            "readers": [
                carried[n].before if n in carried else reader.cursor() for n, reader in enumerate(self.readers)
            ],
            "carried": [(number, carry.used) for number, carry in carried.items()],
            "draws": self.draws,
            "tallies": dict(self.tallies),
            "bad_runs": list(self.bad_runs),
        }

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

    def _read(self, number: int) -> bool:
        """Put a source's next good sample in `_carried`. Concatenated sources stop at the end of their pass."""
        reader, source = self.readers[number], self.sources[number]
        while True:
            before = reader.cursor()
            sample = reader.next()
            if sample is None and not any(self.weights):
                return False
            if sample is None or source.held_out(sample):
                continue
            outcome = attempt(self.recipe, sample, seeded(self.seed, reader.epoch, number, sample.place), train=True)
            if not isinstance(outcome, Skip):
                self._carried[number], self.bad_runs[number] = _Carry(outcome, before), 0
                return True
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
