"""The training stream: an endless, numbered sequence of micro-batches, and the state that resumes it.

Micro-batch `j` comes from lane `j % lanes` and goes to rank `j % world_size`. Each carries its lane's cursor,
and the state holds the cursors of those that were consumed, so prefetched work is never lost.
"""

import itertools
import logging
import math
from collections import Counter, deque
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from ..errors import DataError
from ..recipes.base import Batch, Recipe, Skip, attempt
from ..settings import DataConfig
from ..sources import open_sources
from ..sources.base import Source
from .lane import Cursor, Lane, too_many_skips
from .passes import one_pass
from .shuffle import permute, seeded
from .workers import in_workers

log = logging.getLogger("triptych")
skip_log = logging.getLogger("triptych.skipped")
_SHOWN_SKIPS = 10  # of each reason; the run's skipped.log has all of them


class Stream:
    def __init__(
        self, config: DataConfig, recipe: Recipe, *, seed: int, batch_size: int,
        rank: int = 0, world_size: int = 1, state: dict[str, Any] | None = None, probe: bool = True,
    ) -> None:  # fmt: skip
        """Opens the sources and tries the recipe on each. `state` is a checkpoint's, from any number of ranks."""
        self.config, self.recipe, self.seed, self.batch_size = config, recipe, seed, batch_size
        self.rank, self.world_size = rank, world_size
        self.lanes: int = state["lanes"] if state else config.lanes or math.lcm(32, world_size)
        if self.lanes % world_size:
            fitting = ", ".join(str(count) for count in range(1, self.lanes + 1) if self.lanes % count == 0)
            raise DataError(
                f"{world_size} processes cannot share this run's {self.lanes} lanes: use {fitting} processes, "
                f"or start a new run with data.lanes={math.lcm(self.lanes, world_size)}"
            )
        pinned = [
            [source["revision"] for source in state["sources"][role]] if state else [] for role in ("train", "val")
        ]
        self.train = open_sources(config.train, "train", config, pinned[0])
        self.val = open_sources(config.val, "val", config, pinned[1])
        self.validation_sources = self.val + [source for source in self.train if source.config.holdout]
        self.validates = bool(self.validation_sources)
        self.next_index: int = state["next"] if state else 0
        self.cursors: dict[int, Cursor] = {
            int(lane): cursor
            for lane, cursor in (state["cursors"] if state else {}).items()
            if int(lane) % world_size == rank
        }
        for source, was in zip(self.train, state["sources"]["train"] if state else [], strict=False):
            if source.identity != was:
                raise DataError(
                    f"the files of source {source.name} changed since the checkpoint ({was['files']} files "
                    f"and {was['size']} "
                    f"samples then, {len(source.shards)} and {source.size} now): restore them, "
                    "or start anew with resume=false"
                )
        self._sample_bytes: dict[Source, int] = {}
        if probe:
            self.probe()
        self._reported: Counter[str] = Counter()
        self._recent_skips: deque[Skip] = deque(maxlen=1000)
        # A worker must own whole lanes, or the DataLoader's rotation would reorder the stream.
        owned = self.lanes // world_size
        self.workers = max(
            count for count in range(min(config.num_workers, owned) + 1) if not count or owned % count == 0
        )

    def probe(self) -> None:
        """Fail now, before any model loads, if a source gives nothing."""
        self._sample_bytes = {source: self._first_sample_bytes(source) for source in self.train + self.val}

    def batches(self, pin_memory: bool = False) -> Generator[Batch, None, None]:
        """This rank's micro-batches, from the next unconsumed one on."""
        if not self.train:
            raise DataError("data.train lists no source")
        with closing(in_workers(self._produce, self.workers, self.config.prefetch, pin_memory)) as batches:
            for batch in batches:
                self.cursors[batch["index"] % self.lanes] = batch.pop("cursor")
                self.next_index += self.world_size
                if skips := batch.pop("skips"):
                    self._report(skips)
                    self._check_skip_rate(skips)
                yield batch

    def validation(self, batch_size: int, max_samples: int | None = None) -> Generator[Batch, None, None]:
        return self.one_pass(self.validation_sources, batch_size, max_samples, held_out=True)

    def one_pass(
        self, sources: list[Source], batch_size: int, max_samples: int | None = None, held_out: bool = False
    ) -> Generator[Batch, None, None]:
        """This rank's share of a pass in stored order. A batch whose samples were all bad has no `keys`."""
        produce = partial(self._produce_pass, sources, batch_size, max_samples, held_out)
        with closing(in_workers(produce, self.workers, self.config.prefetch)) as batches:
            for batch in batches:
                self._report(batch["skips"])
                yield batch

    def state(self) -> dict[str, Any]:
        """Plain values. The ranks' states differ only in `cursors`, which a checkpoint merges."""
        return {
            "lanes": self.lanes,
            "next": self.next_index,
            "sources": {"train": [s.identity for s in self.train], "val": [s.identity for s in self.val]},
            "cursors": {str(lane): cursor for lane, cursor in self.cursors.items()},
        }

    def tallies(self) -> dict[str, int]:
        """Samples, skips and cuts of this rank's lanes since the start of the run."""
        return sum((Counter(cursor["tallies"]) for cursor in self.cursors.values()), Counter())

    def epoch_size(self) -> float:
        """Samples in an epoch. With weights, enough that the slowest source gets one pass."""
        if reason := self._why_uncounted():
            raise DataError(f"train.epochs cannot be used {reason}: set train.steps")
        return max(
            (_training_size(source) / share for source, share in zip(self.train, self._shares(), strict=True) if share),
            default=0,
        )

    def passes(self, samples: int) -> list[float | None]:
        """How often each training source is read in `samples` samples, where that can be known."""
        uncounted = self.recipe.token_budget or not self.recipe.one_example_a_sample
        sizes = [source.config.batch_size or self.batch_size for source in self.train]
        shares = self._shares()
        if any(source.config.weight for source in self.train):  # a draw gives a whole micro-batch of that size
            shares = [share * size / self.batch_size for share, size in zip(shares, sizes, strict=True)]
        elif shares and all(shares):
            samples = round(
                samples / sum(share * self.batch_size / size for share, size in zip(shares, sizes, strict=True))
            )
        else:
            uncounted = True
        return [
            None if uncounted or not s.size else samples * share / _training_size(s)
            for s, share in zip(self.train, shares, strict=True)
        ]

    def describe(self, samples: int) -> str:
        lines = [f"data: {self.lanes} lanes, {counted(self.workers, 'worker')} a process"]
        for source, passes in zip(self.train, self.passes(samples), strict=True):
            line = f"  train {_summary(source)}" + ("" if passes is None else f", {passes:.2f} passes")
            if not source.seekable or self.config.group_by_length:
                held = min(self.config.shuffle_block * self.lanes, source.size or math.inf) / self.world_size
                line += f", shuffle blocks of about {held * self._sample_bytes.get(source, 0) / 1e6:.0f} MB a process"
            lines.append(line)
            if source.size is None and self.rank == 0:
                log.warning(
                    "source %s has no sample counts, "
                    "so lanes take whole files and samples of smaller files repeat sooner",
                    source.name,
                )
        return "\n".join(lines + [f"  val {_summary(source)}" for source in self.val])

    def _produce(self, worker: int, workers: int) -> Iterator[Batch]:
        first = self.next_index + (self.rank - self.next_index) % self.world_size + worker * self.world_size
        lanes: dict[int, Lane] = {}
        for index in itertools.count(first, workers * self.world_size):
            lane = index % self.lanes
            if lane not in lanes:
                lanes[lane] = Lane(
                    lane,
                    self.lanes,
                    self.train,
                    self.recipe,
                    self.config,
                    self.seed,
                    self.batch_size,
                    self.cursors.get(lane),
                )
            yield lanes[lane].next_batch() | {"index": index}

    def _produce_pass(
        self, sources: list[Source], batch_size: int, max_samples: int | None, held_out: bool, worker: int, workers: int
    ) -> Iterator[Batch]:
        share, shares = worker * self.world_size + self.rank, workers * self.world_size
        return one_pass(sources, self.recipe, batch_size, max_samples, share, shares, held_out)

    def _first_sample_bytes(self, source: Source) -> int:
        size, skips = source.size or 0, []
        for sample in (source.get(permute(index, size, 0)) for index in range(size)) if source.seekable else source:
            if source.held_out(sample):
                continue
            outcome = attempt(self.recipe, sample, seeded(0), train=False)
            if not isinstance(outcome, Skip):
                return sum(len(value if isinstance(value, bytes) else str(value)) for value in _leaves(sample.fields))
            skips.append(outcome)
            if len(skips) >= self.config.max_skipped.run:
                break
        if not skips:
            raise DataError(f"source {source.name} ({source.config.path}) has no samples")
        raise too_many_skips(f"source {source.name} gave no usable sample in {len(skips)} tries", skips)

    def _report(self, skips: list[Skip]) -> None:
        for skip in skips:
            self._reported[skip.reason] += 1
            skip_log.log(
                logging.WARNING if self._reported[skip.reason] <= _SHOWN_SKIPS else logging.DEBUG, "skipped: %s", skip
            )

    def _check_skip_rate(self, skips: list[Skip]) -> None:
        self._recent_skips.extend(skips)
        tallies = Counter(self.tallies())
        for name in {skip.source for skip in skips}:
            bad = tallies[f"source/{name}/skipped"]
            read = bad + tallies[f"source/{name}/samples"]
            if read >= 100 and bad > self.config.max_skipped.rate * read:
                problem = f"{bad} of {read} samples of source {name} were bad (data.max_skipped.rate). The latest"
                raise too_many_skips(problem, [skip for skip in self._recent_skips if skip.source == name])

    def _shares(self) -> list[float]:
        """Each training source's share of the draws; all 0 if that depends on an unknown size."""
        amounts = [source.config.weight or 0.0 for source in self.train]
        if not any(amounts) and all(source.size is not None for source in self.train):
            amounts = [_training_size(source) for source in self.train]
        return [amount / (sum(amounts) or 1) for amount in amounts]

    def _why_uncounted(self) -> str | None:
        if self.recipe.token_budget:
            return "with token-budget packing"
        if not self.recipe.one_example_a_sample or any(source.config.batch_size for source in self.train):
            return "when a step takes a varying number of rows"
        return next(
            (f"while the size of source {source.name} is unknown" for source in self.train if source.size is None), None
        )


def _training_size(source: Source) -> float:
    return (source.size or 0) * (1 - source.config.holdout)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _summary(source: Source) -> str:
    size = "an unknown number of" if source.size is None else f"{source.size:,}"
    revision = f" at revision {source.revision[:10]}" if source.revision else ""
    return f"{source.name}: {size} samples in {counted(len(source.shards), 'file')}{revision}"


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value
