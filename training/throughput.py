"""The figures on speed, waiting and memory of each line of `metrics.jsonl`."""

import resource
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

import torch

from .protocols import Batch
from .run.folder import Run
from .speed import utilization


class Throughput:
    """Adds up the steps since the last logged one."""

    def __init__(self, run: Run) -> None:
        self.run, self.ranks = run, run.ranks
        self._totals: Counter[str] = Counter()
        self._work: list[int] = []  # this rank's, between each two points at which the ranks meet

    def add(self, batches: list[Batch], counts: dict[str, float], seconds: float, waited: float) -> None:
        """One step: this rank's micro-batches, the global batch's counts, and the time in all and waiting for data."""
        self._totals.update({unit: counts.get(unit, 0) for unit in ("samples", "tokens", "flops")})
        self._totals.update({"steps": 1, "seconds": seconds, "waited": waited})
        work = [sum(batch["counts"].get("tokens") or batch["counts"]["samples"]) for batch in batches]
        # FSDP2 gathers weights for each micro-batch, and DDP reduces once a step.
        self._work += work if self.run.layout.parallel == "fsdp" else [sum(work)]

    def figures(self, peak_bytes: int) -> dict[str, float]:
        """All ranks call this. It starts the next sum."""
        totals, seconds = self._totals, self._totals["seconds"]
        waits, peaks, work = zip(*self.ranks.gather((totals["waited"], peak_bytes, self._work)), strict=True)
        self._totals, self._work = Counter(), []
        return {
            "samples_per_s": totals["samples"] / seconds,
            "tokens_per_s": totals["tokens"] / seconds,
            "step_seconds": seconds / totals["steps"],
            "data_wait": min(1.0, max(waits) / seconds),
            "rank_wait": rank_wait(work),
            "peak_memory_gb": max(peaks) / 1e9,
            **utilization(
                totals["flops"], seconds, self.ranks, self.run.layout.precision, self.run.config.log.peak_tflops
            ),
        }


def rank_wait(work: tuple[list[int], ...]) -> float:
    """The share of the time that the average rank waits for the one with the most work, if time follows work.

    A clock would not show it, because a GPU waits inside its collectives.
    """
    meetings = list(zip(*work, strict=True))
    longest = sum(map(max, meetings))
    return 1 - sum(map(fmean, meetings)) / longest if longest else 0.0


def peak_memory(device: torch.device) -> int:
    """Bytes allocated on a GPU, or resident in this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would count the process that this one was forked from
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
