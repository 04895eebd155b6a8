"""The real command in fresh processes: how soon it trains, and what a second process adds."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import yaml

from training.run.records import read_metrics

from .inputs import Inputs
from .timing import require
from .vlm_step import config_values

_SCRIPT = str(Path(__file__).parent.parent / "train_vlm.py")


def first_step(inputs: Inputs) -> None:
    """from `python train_vlm.py` to the end of step 1"""
    runs = [_train(inputs, f"first{number}", 1, None, 1) for number in range(min(3, inputs.rounds))]
    total, step = (
        statistics.median(values)
        for values in zip(*((seconds, rows[0]["step_seconds"]) for seconds, rows in runs), strict=True)
    )
    print(f"  {total:.1f} s, of which the step itself takes {step:.1f} s")


def scaling(inputs: Inputs) -> None:
    """the caption step on 1 process and on 2 under DDP, one thread each, 16 samples a step"""
    one, two = (_train(inputs, f"on{processes}", processes, 1, 1 + min(3, inputs.rounds))[1] for processes in (1, 2))
    require(all(abs(ours["loss"] - theirs["loss"]) < 1e-3 for ours, theirs in zip(one, two, strict=False)), "losses")
    alone, together = (statistics.median(row["step_seconds"] for row in rows[1:]) for rows in (one, two))
    print(f"  1 process {alone:.2f} s, 2 processes {together:.2f} s: {alone / together:.2f}x")


def _train(
    inputs: Inputs, name: str, processes: int, threads: int | None, steps: int
) -> tuple[float, list[dict[str, Any]]]:
    """Seconds until that many steps are logged, and their lines."""
    values, folder = config_values(inputs, inputs.conversations("launch", 0)), inputs.folder / name
    values["train"]["global_batch_size"] *= 2 if threads else 1
    (inputs.folder / "launch.yaml").write_text(yaml.safe_dump(values | {"output_dir": str(folder)}))
    launcher = (
        ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
        if processes > 1
        else []
    )
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    started, log = time.perf_counter(), inputs.folder / f"{name}.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *launcher, _SCRIPT, str(inputs.folder / "launch.yaml")], env=environment, stderr=file
        )
    while len(rows := read_metrics(folder / "metrics.jsonl")) < steps:
        if process.poll() is not None:
            raise SystemExit(log.read_text())
        time.sleep(0.05)
    seconds = time.perf_counter() - started
    for member in (*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)):
        member.kill()
    process.wait()
    return seconds, rows
