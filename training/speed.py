"""How well a run uses its devices: model FLOPs utilization (MFU), and profiler traces."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from .ranks import Ranks

log = logging.getLogger("triptych")

# NVIDIA's figures for dense 16-bit matrix products, by the words in a device's name. The first match counts.
_PEAK_TFLOPS = {
    "GB200": 2500.0,
    "B200": 2250.0,
    "H200 NVL": 835.0,
    "H200": 989.0,
    "GH200": 989.0,
    "H100 NVL": 835.0,
    "H100 PCIe": 756.0,
    "H100": 989.0,
    "A100": 312.0,
    "L40S": 362.0,
    "L4": 121.0,
}


def known_peak_tflops(device_name: str) -> float | None:
    words = set(device_name.replace("-", " ").split())
    if "MIG" in words:  # a slice of a card
        return None
    return next((peak for name, peak in _PEAK_TFLOPS.items() if words.issuperset(name.split())), None)


def utilization(
    flops: float, seconds: float, ranks: Ranks, precision: str, peak_tflops: float | None = None
) -> dict[str, float]:
    """`flops` is the work of all ranks in `seconds`, by `Task.flops`, and 0 if the task does not know it."""
    if not flops:
        return {}
    achieved = flops / seconds / ranks.size / 1e12
    if not peak_tflops and ranks.device.type == "cuda" and precision != "fp32":
        peak_tflops = known_peak_tflops(torch.cuda.get_device_name(ranks.device))
    if not peak_tflops:
        return {"tflops_per_device": achieved}
    return {"tflops_per_device": achieved, "mfu": achieved / peak_tflops}


@contextmanager
def profiled(step: int, steps: Collection[int], folder: Path, ranks: Ranks) -> Iterator[None]:
    """If `step` is one of `steps`, each rank writes a trace of it that Perfetto opens."""
    if step not in steps:
        yield
        return
    on_gpu = ranks.device.type == "cuda"
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with profile(activities=activities, record_shapes=True) as profiler:
        yield
        if on_gpu:
            torch.cuda.synchronize(ranks.device)
    path = folder / "profile" / f"step_{step:08d}_rank{ranks.rank}.json.gz"
    path.parent.mkdir(exist_ok=True)
    profiler.export_chrome_trace(str(path))
    log.info("wrote a profile of step %d to %s", step, path)
