"""Interleaved timing, and how results are printed."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def clock() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def interleave(sides: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds of each side. They take turns, so that a slow minute hits all alike. The first turn warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds + 1):
        for name, side in sides.items():
            started = clock()
            side()
            seconds[name].append(clock() - started)
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}


def report(seconds: dict[str, float], items: int | None = None, unit: str = "samples") -> None:
    """Each side's time or rate. Sides named `ours...` get their ratio to the fastest other one."""
    best = min(value for name, value in seconds.items() if not name.startswith("ours"))
    for name, value in seconds.items():
        figure = f"{value:9.3f} s" if items is None else f"{items / value:9.1f} {unit}/s"
        print(f"  {name:<31}{figure}" + (f"   {best / value:.2f}x" if name.startswith("ours") else ""), flush=True)


def require(agrees: object, what: str) -> None:
    if not agrees:
        raise SystemExit(f"the sides did not compute the same thing: {what}")


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def matmul_peak(dtype: torch.dtype, cpu_time: bool = False) -> float:
    """FLOP/s of this machine's best of a few large `torch.mm` products."""
    side = 8192 if DEVICE.type == "cuda" else 2048
    matrix, best = torch.randn(side, side, device=DEVICE, dtype=dtype), float("inf")
    now = time.process_time if cpu_time else clock
    for _ in range(6):
        started = now()
        torch.mm(matrix, matrix)
        best = min(best, now() - started)
    return 2 * side**3 / best
