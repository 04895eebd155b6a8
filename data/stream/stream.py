"""The training stream: an endless, numbered sequence of micro-batches, and the state that resumes it.

Micro-batch `j` comes from lane `j % lanes` and goes to rank `j % world_size`. Each carries its lane's cursor,
and the state holds the cursors of those that were consumed, so prefetched work is never lost.
"""

import dataclasses
import itertools
import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Container, Generator, Iterator
from contextlib import AbstractContextManager, closing
from functools import cached_property, partial
from typing import Any

from ..errors import DataError
from ..recipes.base import Batch, Recipe
from ..settings import DataConfig
from ..sources.activity import activity
from ..sources.base import Source
from ..sources.cache import Cache
from ..sources.sharing import sharing
from . import epochs, resume, summary
from .feed import decode
from .lane import Cursor, Lane, Workshop
from .order import Order, choose_order
from .passes import Pass, share_limit
from .probe import Findings, probe, slots_a_sample
from .room import Room
from .selection import validation_rows
from .skips import SkipWatch
from .skips import skip_log as skip_log
from .summary import counted as counted
from .workers import Helpers, divide_workers, in_workers

log = logging.getLogger("triptych")
_READING_MEMORY = 1.3e9  # bytes that a rank's workers may need at once to unpack parquet pages
_FEWEST_TO_SHUFFLE = 32  # validation rows of a source among which the shuffled control looks for another picture


class Stream:
    def __init__(
        self, config: DataConfig, recipe: Recipe, *, seed: int, batch_size: int,
        rank: int = 0, world_size: int = 1, state: dict[str, Any] | None = None, probe: bool = True,
        holdout_version: int = Source.holdout_version,
    ) -> None:  # fmt: skip
        """Opens the sources and tries the recipe on each. `state` is a checkpoint's, from any number of ranks.

        `holdout_version` is for a tool that has no state, and wants the held-out rows of a stored run.
        """
        self.config, self.recipe, self.seed, self.batch_size = config, recipe, seed, batch_size
        self.rank, self.world_size, self.workers = rank, world_size, config.num_workers
        state = resume.in_current_format(state, batch_size) if state else None
        self.lanes: int = state["lanes"] if state else config.lanes or math.lcm(32, world_size)
        _check_lanes(self.lanes, world_size)
        self.next_index: int = state["next"] if state else 0
        self.slots: int = state["slots"] if state else 0  # see epochs.py
        self.holdout_version: int = state["holdout_version"] if state else holdout_version
        self.cache = Cache(config.cache_dir)
        self.findings: dict[Source, Findings] = {}
        with self._sharing():
            self.train = resume.open_role("train", config, self.cache, state)
            self.val = resume.open_role("val", config, self.cache, state)
            order, cursors = resume.position(state, self.train, self.val, config) if state else (None, {})
        for source in self.train:
            source.holdout_version = self.holdout_version
        if probe:
            self.probe()
        self.order: Order = order or choose_order(
            self.train, config, self.lanes, batch_size, self._takes_varying_rows, lambda: self._first_rates
        )
        self.readings = self.order.readings(self.train, self.lanes)
        self.cursors: dict[int, Cursor] = {
            int(lane): cursor for lane, cursor in cursors.items() if int(lane) % world_size == rank
        }
        self.validation_sources = self.val + [source for source in self.train if source.config.holdout]
        self.validates = bool(self.validation_sources)
        most_reading = max(1, math.floor(_READING_MEMORY / max(1, summary.reading_bytes(self.train))))
        self.lane_workers, self.helpers = divide_workers(self.workers, self.lanes // world_size, most_reading)
        self._selections: dict[tuple[Source, int | None], Source] = {}
        self._skips = SkipWatch(config.max_skipped)

    def probe(self) -> None:
        """Fail now, before any model loads, if a source gives nothing."""
        with self._sharing():
            self.findings = {source: probe(source, self.recipe, self.config) for source in self.train + self.val}
        for findings in self.findings.values() if self.rank == 0 else ():
            for warning in findings.warnings:
                log.warning("%s", warning)

    def batches(self, pin_memory: bool = False) -> Generator[Batch, None, None]:
        """This rank's micro-batches, from the next unconsumed one on."""
        if not self.train:
            raise DataError("data.train lists no source")
        with closing(in_workers(self._produce, self.lane_workers, self.config.prefetch, pin_memory)) as batches:
            for batch in batches:
                self.cursors[batch["index"] % self.lanes] = batch.pop("cursor")
                self.next_index += self.world_size
                self.slots += self.world_size * self.batch_size
                if skips := batch.pop("skips"):
                    self._skips.report(skips)
                    self._skips.check_rate(skips, self.tallies())
                yield batch

    def validation(self, batch_size: int, max_samples: int | None = None) -> Generator[Batch, None, None]:
        """`one_pass` over the validation rows, which are found or fetched once and then read by position."""
        limits = share_limit(self.validation_sources, max_samples)
        sources = list(map(self._selection, self.validation_sources, limits))
        yield from self._read_pass(Pass(sources, limits, self.recipe, batch_size))

    def one_pass(
        self, sources: list[Source], batch_size: int, max_samples: int | None = None, held_out: bool = False,
        *, leave_out: Container[int] = (), contiguous: bool = False,
    ) -> Generator[Batch, None, None]:  # fmt: skip
        """This rank's share of a pass in stored order. A batch whose samples were all bad has no `keys`.

        Rows are numbered from 0 through all sources, and those in `leave_out` are not decoded. Ranks take batches in
        turn. With `contiguous` and known sizes each takes one run of batches, and reads nothing of the others'.
        """
        limits = share_limit(sources, max_samples)
        return self._read_pass(Pass(sources, limits, self.recipe, batch_size, held_out, leave_out, contiguous))

    def state(self) -> dict[str, Any]:
        """Plain values. The ranks' states differ only in `cursors`, which `merge` joins."""
        return {
            "format": resume.FORMAT,
            "lanes": self.lanes,
            "next": self.next_index,
            "slots": self.slots,
            "holdout_version": self.holdout_version,
            "order": dataclasses.asdict(self.order),
            "sources": {"train": [s.identity for s in self.train], "val": [s.identity for s in self.val]},
            "cursors": {str(lane): cursor for lane, cursor in self.cursors.items()},
        }

    @staticmethod
    def merge(states: list[dict[str, Any]]) -> dict[str, Any]:
        """The state that a checkpoint holds, from that of each rank."""
        return states[0] | {"cursors": {lane: at for state in states for lane, at in state["cursors"].items()}}

    def tallies(self) -> dict[str, int]:
        """Samples, skips and cuts of this rank's lanes since the start of the run."""
        return sum((Counter(cursor["tallies"]) for cursor in self.cursors.values()), Counter())

    def epoch_size(self) -> float:
        """Samples in an epoch. With weights, enough that the slowest source gets one pass."""
        return epochs.epoch_size(self.train)

    def batches_left(self, count: float, gather: Callable[[Any], list[Any]] = lambda mine: [mine]) -> int:
        """Micro-batches, on all ranks together, until `count` epochs are complete. All ranks call it between steps.

        Where micro-batches take varying numbers of rows it is an estimate, which is 0 only at the end.
        """
        return epochs.batches_left(self, count, gather, self._first_rates, self._takes_varying_rows)

    def passes(self, samples: int) -> list[float | None]:
        """How often each training source is read in `samples` samples, where that can be known."""
        if self.recipe.token_budget or not self.recipe.one_example_a_sample:
            return [None] * len(self.train)
        return epochs.passes(self.train, self._first_rates, samples)

    def describe(self, samples: int) -> str:
        for warning in summary.warnings(self) if self.rank == 0 else ():
            log.warning("%s", warning)
        return summary.describe(self, samples)

    def activity(self) -> int:
        """A number that changes while this rank downloads, indexes or waits for a server on purpose."""
        return activity()

    def waiting_for(self) -> str:
        """The next micro-batch, for a report on a stall."""
        names = ", ".join(source.name for source in self.train)
        return f"micro-batch {self._next_of_rank()} of lane {self._next_of_rank() % self.lanes} (from {names})"

    def _produce(self, worker: int, workers: int) -> Iterator[Batch]:
        room = Room(self.config.shuffle_memory_mb * 1e6 / workers)
        lanes: dict[int, Lane] = {}
        with closing(Helpers(partial(decode, self.recipe), self.helpers)) as helpers:
            shop = Workshop(
                self.readings, self.recipe, self.config, self.seed, self.batch_size, self.order.version, room, helpers
            )
            for index in itertools.count(self._next_of_rank() + worker * self.world_size, workers * self.world_size):
                lane = index % self.lanes
                if lane not in lanes:
                    lanes[lane] = Lane(lane, shop, self.cursors.get(lane))
                yield lanes[lane].next_batch() | {"index": index}

    def _next_of_rank(self) -> int:
        return self.next_index + (self.rank - self.next_index) % self.world_size

    def _read_pass(self, plan: Pass) -> Generator[Batch, None, None]:
        workers, helpers = self.workers, 0
        if workers > 1 and not plan.is_by_position:  # one worker reads, and the others decode for it
            workers, helpers = 1, workers
        produce = partial(plan.batches, self.rank, self.world_size, helpers)
        with closing(in_workers(produce, workers, self.config.prefetch)) as batches:
            for batch in batches:
                self._skips.report(batch["skips"])
                yield batch

    def _selection(self, source: Source, limit: int | None) -> Source:
        if limit is not None and self.recipe.shuffles_media:
            limit = max(limit, _FEWEST_TO_SHUFFLE)
        if (source, limit) not in self._selections:
            self._selections[source, limit] = validation_rows(source, limit, self.cache)
        return self._selections[source, limit]

    def _sharing(self) -> AbstractContextManager[None]:
        return sharing(self.cache.folder, leads=int(os.environ.get("LOCAL_RANK", self.rank)) == 0)

    @property
    def _takes_varying_rows(self) -> bool:
        own_sizes = any(source.config.batch_size for source in self.train)
        return bool(self.recipe.token_budget) or not self.recipe.one_example_a_sample or own_sizes

    @cached_property
    def _first_rates(self) -> list[float]:
        with self._sharing():
            slots = [slots_a_sample(source, self.recipe, self.config) for source in self.train]
        return epochs.first_rates(self.train, slots, self.batch_size, self.config.one_source_batches)


def _check_lanes(lanes: int, world_size: int) -> None:
    if lanes % world_size:
        fitting = ", ".join(str(count) for count in range(1, lanes + 1) if lanes % count == 0)
        raise DataError(
            f"{world_size} processes cannot share this run's {lanes} lanes: use {fitting} processes, "
            f"or start a new run with data.lanes={math.lcm(lanes, world_size)}"
        )
