"""How much is left to read until a number of epochs is complete.

A micro-batch of size `n` has `n` slots, each for one example or one packed row. A source's *rate* is the number of its
rows that are read for each slot of the stream. It is estimated from a few samples at first, and then measured.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import DataError
from ..sources.base import Source
from .lane import Cursor, first_cursor
from .order import are_concatenated
from .reader import ReaderCursor, Reading
from .shares import Shares

if TYPE_CHECKING:
    from .stream import Stream

_WEIGHT_OF_FIRST_RATES = 4  # slots


class _LaneProgress(NamedTuple):
    lane: int
    examples: int
    rows: list[int]  # of each source
    rows_left: int


def batches_left(
    stream: "Stream", epochs: float, gather: Callable[[Any], list[Any]], first: list[float], varying: bool
) -> int:
    """It depends only on the lanes' cursors, so it is the same on any number of processes and after a resume."""
    size = epoch_size(stream.train)
    by_lane = stream.order.whole_passes and are_concatenated(stream.train)
    mine = [_progress(stream, lane, epochs, by_lane) for lane in range(stream.rank, stream.lanes, stream.world_size)]
    lanes = [progress for share in gather(mine) for progress in share]
    rows = [sum(counts) for counts in zip(*(progress.rows for progress in lanes), strict=True)]
    rows_a_batch = [
        stream.batch_size * (count + rate * _WEIGHT_OF_FIRST_RATES) / (stream.slots + _WEIGHT_OF_FIRST_RATES)
        for count, rate in zip(rows, first, strict=True)
    ]
    if by_lane:  # until the last lane has had the turns that it needs
        ends = [
            (each.lane - stream.next_index) % stream.lanes
            + stream.lanes * (_whole(each.rows_left / sum(rows_a_batch)) - 1)
            for each in lanes
            if each.rows_left > 0
        ]
        return max(ends, default=-1) + 1
    if not varying:
        return _whole((epochs * size - sum(progress.examples for progress in lanes)) / stream.batch_size)
    return max(  # until the slowest source has been read often enough
        _whole((epochs * (source.size or 0) - count) / pace)
        for source, count, pace in zip(stream.train, rows, rows_a_batch, strict=True)
        if source.config.weight != 0
    )


def epoch_size(sources: list[Source]) -> float:
    """Samples in an epoch. With weights, enough that the slowest source gets one pass."""
    for source in sources:
        if source.size is None:
            raise DataError(
                f"train.epochs cannot be used while the size of source {source.name} is unknown: set train.steps, "
                "or give the source counts (count_rows=true does so for parquet)"
            )
    shares = _draw_shares(sources)
    sizes = [_training_size(source) / share for source, share in zip(sources, shares, strict=True) if share]
    return round(max(sizes, default=0), 6)


def first_rates(sources: list[Source], slots_a_sample: list[float], batch_size: int, unmixed: bool) -> list[float]:
    """Each source's rate. `unmixed` says that a micro-batch comes from one source."""
    shares = _draw_shares(sources)
    costs = [
        slots * batch_size / (source.config.batch_size or batch_size)
        for source, slots in zip(sources, slots_a_sample, strict=True)
    ]
    if unmixed and any(source.config.weight for source in sources):  # a draw then gives a whole micro-batch
        samples = [share / cost for share, cost in zip(shares, costs, strict=True)]
    else:
        mean_cost = sum(share * cost for share, cost in zip(shares, costs, strict=True))
        samples = [share / (mean_cost or 1) for share in shares]
    return [count / (1 - source.config.holdout) for source, count in zip(sources, samples, strict=True)]


def passes(sources: list[Source], rates: list[float], slots: int) -> list[float | None]:
    return [
        slots * rate / source.size if source.size and any(rates) else None
        for source, rate in zip(sources, rates, strict=True)
    ]


def _training_size(source: Source) -> float:
    return (source.size or 0) * (1 - source.config.holdout)


def _draw_shares(sources: list[Source]) -> list[float]:
    """Each source's share of the samples; all 0 if that depends on an unknown size."""
    amounts = [source.config.weight or 0.0 for source in sources]
    if are_concatenated(sources):
        amounts = [_training_size(source) for source in sources]
    return [amount / (sum(amounts) or 1) for amount in amounts]


def _whole(batches: float) -> int:
    return max(0, math.ceil(round(batches, 6)))


def _progress(stream: "Stream", lane: int, epochs: float, by_lane: bool) -> _LaneProgress:
    cursor = stream.cursors.get(lane) or first_cursor(len(stream.train))
    left = _rows_left(stream.readings, lane, cursor, epochs) if by_lane else 0
    rows = list(cursor["rows"])
    for source, *_ in cursor["waiting"]:
        rows[source] -= 1
    examples = sum(count for name, count in cursor["tallies"].items() if name.endswith("/samples"))
    return _LaneProgress(lane, examples, rows, left)


def _rows_left(readings: list[Reading], lane: int, cursor: Cursor, epochs: float) -> int:
    """A lane's rows of the first `epochs` passes over concatenated sources that are in no micro-batch yet."""
    shares = readings[0].shares
    whole = math.floor(epochs)
    of_whole_passes = consumed = 0
    for number, position in enumerate(map(ReaderCursor._make, cursor["readers"])):
        # The reader stands before its oldest waiting sample, so the rows from there on are all in doubt.
        read = _rows_before(shares, lane, number, position.epoch) + position.done + position.taken
        used_beyond = cursor["ahead"][number] - sum(source == number for source, *_ in cursor["waiting"])
        missing = _rows_before(shares, lane, number, whole) - read
        of_whole_passes += max(1, missing - used_beyond) if missing > 0 else 0
        consumed += read + used_beyond
    if epochs == whole:
        return of_whole_passes
    return max(of_whole_passes, shares.dealt(lane, math.ceil(round(epochs * sum(shares.sizes), 6))) - consumed)


def _rows_before(shares: Shares, lane: int, source: int, epoch: int) -> int:
    if len(shares.sizes) == 1:
        return shares.dealt(lane, epoch * shares.sizes[0])
    totals = _running_totals(shares, lane, source)
    while len(totals) <= epoch:
        totals.append(totals[-1] + len(shares.of(lane, len(totals) - 1, source)))
    return totals[epoch]


@functools.lru_cache(maxsize=1 << 16)
def _running_totals(shares: Shares, lane: int, source: int) -> list[int]:
    """A list that `_rows_before` extends, since the loop asks after every step."""
    return [0]
