"""Bad samples are skipped, logged and counted, and too many of them stop the run."""

import logging
from collections import Counter, deque

from ..errors import DataError
from ..recipes.base import Skip
from ..settings import SkipLimits

skip_log = logging.getLogger("triptych.skipped")
_SHOWN = 10  # of each reason; the run's skipped.log has all of them


class SkipWatch:
    def __init__(self, limits: SkipLimits) -> None:
        self.limits = limits
        self._reported: Counter[str] = Counter()
        self._recent: deque[Skip] = deque(maxlen=1000)

    def report(self, skips: list[Skip]) -> None:
        for skip in skips:
            self._reported[skip.reason] += 1
            level = logging.WARNING if self._reported[skip.reason] <= _SHOWN else logging.DEBUG
            skip_log.log(level, "skipped: %s", skip)

    def check_rate(self, skips: list[Skip], tallies: dict[str, int]) -> None:
        self._recent.extend(skips)
        for name in {skip.source for skip in skips}:
            bad = tallies.get(f"source/{name}/skipped", 0)
            read = sum(tallies.get(f"source/{name}/{kind}", 0) for kind in ("samples", "skipped", "left_out"))
            if read >= 100 and bad > self.limits.rate * read:
                problem = f"{bad} of {read} samples of source {name} were bad (data.max_skipped.rate). The latest"
                raise too_many_skips(problem, [skip for skip in self._recent if skip.source == name])


def too_many_skips(problem: str, skips: list[Skip]) -> DataError:
    counts, examples = Counter(skip.reason for skip in skips), {skip.reason: skip for skip in reversed(skips)}
    return DataError(
        f"{problem}:"
        + "".join(f"\n  {count} x {reason}, such as {examples[reason]}" for reason, count in counts.most_common())
    )
