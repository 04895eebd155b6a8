"""Checks one GPU in at most ten minutes, with no network, and writes one report. A failing part stops no other."""

import argparse
import os
import platform
import sys
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path
from unittest import mock

os.environ.update(HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false")  # the Hub's client reads this as it is imported

import torch

from training import RunError, command
from training.run.launcher import runs_on_cpu

from . import parts
from .runner import Part, report_of, run_parts

SHARED_SECONDS, BENCHMARK_SECONDS = 360, 210


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, which a CPU can run")
    parser.add_argument("--output", type=Path, help="a new folder (default: runs/gpu_check_DATE_TIME)")
    parser.add_argument("--patience", type=float, default=1.0, help="multiplies the time limits, for a slow machine")
    options = parser.parse_args()
    small, folder = options.small, options.output or Path(time.strftime("runs/gpu_check_%Y%m%d_%H%M%S"))
    on_cpu = runs_on_cpu()
    if on_cpu and not small:
        raise RunError("there is no CUDA device. To see the check itself run on a CPU: make gpu-check ARGS=--small")
    if folder.exists():
        raise RunError(f"{folder} exists: give --output a new folder")
    if on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

    # These share the GPU, since nothing in them is timed. The benchmark then has it to itself.
    shared: dict[str, Part] = {"gpu_tests": parts.gpu_tests, "planned_memory": partial(parts.planned_memory, small)}
    shared["kill_and_resume"] = partial(parts.kill_and_resume, small)
    shared |= {name.replace("/", "_"): partial(parts.demo, name, small) for name in parts.DEMOS}
    benchmark: dict[str, Part] = {"step_benchmark": partial(parts.step_benchmark, small)}
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        outcomes = run_parts(shared, folder, parts.processes(), os.cpu_count() or 1, SHARED_SECONDS * options.patience)
    outcomes += run_parts(benchmark, folder, parts.processes(), 1, BENCHMARK_SECONDS * options.patience)

    device = f"No GPU: {platform.machine()} CPU" if on_cpu else torch.cuda.get_device_name()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    report = report_of(f"{device}, {versions}{', small sizes' if small else ''}.", outcomes)
    (folder / "report.md").write_text(report)
    print(f"\n{report}\nThis report is {folder / 'report.md'}")
    sys.exit(any(outcome.is_bad for outcome in outcomes))


if __name__ == "__main__":
    command(main)
