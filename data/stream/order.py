"""What fixes the order of a run's samples, beside its seed and settings. It is chosen at the first launch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from ..settings import DataConfig
from ..sources.base import Source
from .reader import LANE_BLOCK_BYTES, Reading, choose_bands
from .shares import Shares

_SURE_TO_FIT = 0.75  # of the rows that a packed micro-batch holds on average
_MOST_ROWS_A_PACK = 1024


@dataclass
class Order:
    version: int = 2
    deal: int = 1  # see shares.py
    bands: list[int] = field(default_factory=list)  # for each source; see `Reading`
    whole_passes: bool = True  # all lanes have followed `deal` since sample 0, so each knows where an epoch ends

    def readings(self, sources: list[Source], lanes: int) -> list[Reading]:
        sizes = tuple(source.size or 0 for source in sources)
        block_bytes = LANE_BLOCK_BYTES / max(1, sum(not source.seekable for source in sources))
        readings = []
        for number, source in enumerate(sources):
            bands = self.bands[number] if self.bands else 1
            if are_concatenated(sources):
                readings.append(Reading(source, Shares(lanes, self.deal, sizes), number, bands, block_bytes))
            else:
                readings.append(Reading(source, Shares(lanes, 1, (sizes[number],)), 0, bands, block_bytes))
        return readings


def choose_order(
    sources: list[Source], config: DataConfig, lanes: int, batch_size: int, varying: bool,
    rates: Callable[[], list[float]],
) -> Order:  # fmt: skip
    """`varying` says that micro-batches take varying numbers of rows. epochs.py defines `rates`."""
    bands = [choose_bands(source, lanes, config.interleave) for source in sources]
    if not sources or not are_concatenated(sources):
        return Order(bands=bands)
    if not varying and not any(source.config.holdout for source in sources):
        return Order(deal=batch_size, bands=bands)
    # Otherwise lanes get equal shares. But a pass that fills fewer micro-batches than there are lanes is dealt to fewer
    # lanes, or an epoch would last until every lane had had a turn.
    size = sum(source.size or 0 for source in sources)
    if size >= lanes * batch_size * _MOST_ROWS_A_PACK:
        return Order(bands=bands)
    deal = max(1, math.floor(_SURE_TO_FIT * batch_size * sum(rates()))) if varying else batch_size
    return Order(deal=deal if size < lanes * deal else 1, bands=bands)


def are_concatenated(sources: list[Source]) -> bool:
    """Without weights and with known sizes, the sources go through each pass together."""
    return all(source.config.weight is None and source.size is not None for source in sources)
