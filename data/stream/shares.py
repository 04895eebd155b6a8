"""How the samples of a pass are shared among the lanes.

Think of all passes as one endless row of samples, dealt out to the lanes in turn, `deal` samples at a time. Only the
*number* that a lane gets in a pass is taken from that picture; the lane then reads that many as one range of the pass.
When `deal` is the micro-batch size, the first `ceil(size / deal)` micro-batches therefore hold exactly one pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Shares:
    """Of sources that go through their passes together."""

    lanes: int
    deal: int
    sizes: tuple[int, ...]

    def of(self, lane: int, epoch: int, source: int) -> range:
        """A lane's positions in one pass over one of the sources."""
        size = sum(self.sizes)
        start, stop = (
            self._dealt_before(each, (epoch + 1) * size) - self._dealt_before(each, epoch * size)
            for each in (lane, lane + 1)
        )
        return in_proportion(range(start, stop), self.sizes)[source]

    def dealt(self, lane: int, samples: int) -> int:
        """How many of the first `samples` samples, over all passes, go to a lane."""
        return self._dealt_before(lane + 1, samples) - self._dealt_before(lane, samples)

    def _dealt_before(self, lane: int, samples: int) -> int:
        rounds, rest = divmod(samples, self.lanes * self.deal)
        return rounds * lane * self.deal + min(rest, lane * self.deal)


def in_proportion(whole: range, sizes: Sequence[int]) -> list[range]:
    """A range of `sum(sizes)` as one range of each size. Ranges that tile the whole give ranges that tile each part."""
    start, stop, left, parts = whole.start, whole.stop, sum(sizes), []
    for size in sizes:
        part = range(start * size // left, stop * size // left) if left else range(0)
        parts.append(part)
        start, stop, left = start - part.start, stop - part.stop, left - size
    return parts
