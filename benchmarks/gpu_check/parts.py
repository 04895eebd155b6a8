"""The parts of the GPU check. With `small`, each has a size at which a CPU shows that it runs."""

import gc
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from tools.jobs import TREE, open_config
from tools.plan import plan
from training import command
from training.run.checkpoints import find_checkpoint
from training.run.records import read_metrics
from training.speed import known_peak_tflops
from training.step import Stepper

from ..plans import open_with_stand_in, real_peak_gb
from .runner import Skip

# The validation figure that each demo must improve, and whether higher is better.
DEMOS = {
    "vlm/demo": ("val/exact_match", True),
    "vlm/dpo_demo": ("val/loss/preference", False),
    "vlm/grpo_demo": ("val/reward", True),
    "tokenizer/demo": ("val/psnr", True),
    "tokenizer/dar_demo": ("val/psnr", True),
    "mlm/demo": ("val/loss", False),
}
_TUNINGS = {"full": [], "LoRA": ["model.lora={}"], "checkpointing": ["model.activation_checkpointing=true"]}
_SMALL_RUN = ["train.steps=2", "train.global_batch_size=2", "train.micro_batch_size=2", "eval.max_samples=2"]
_SMALL_PLAN = ["data.max_length=128", "train.micro_batch_size=2", "model.tiny.text={num_hidden_layers: 1}"]


def processes() -> Any:
    """On a CPU they fork from a server that has done the slow imports once. CUDA does not survive a fork."""
    if torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "train_vlm", "transformers.models.qwen3_vl.modeling_qwen3_vl"])
    return context


def gpu_tests(folder: Path) -> str:
    if not torch.cuda.is_available():
        raise Skip("There is no CUDA device.")
    options = ["-q", "--tb=short", "--show-capture=no", "-n", "3", "--basetemp", str(folder.resolve() / "tmp")]
    return _python("-m", "pytest", "tests/test_gpu.py", *options).splitlines()[-1]


def demo(name: str, small: bool, folder: Path) -> str:
    """Trains in bf16, validates and exports."""
    metric, higher_is_better = DEMOS[name]
    rows = _train(name, folder / "run", *(_SMALL_RUN if small else ()))
    first, *_, last = (row[metric] for row in rows if metric in row)
    steps = [row for row in rows if "loss" in row]
    skipped = steps[-1]["nonfinite_steps"]
    findings = (
        f"{metric} went from {first:.3f} to {last:.3f} in {steps[-1]['step']} steps, of which {skipped} were skipped."
    )
    learned = last > first if higher_is_better else last < first
    _require(math.isfinite(last) and not skipped and (learned or small), findings)
    return findings


def kill_and_resume(small: bool, folder: Path) -> str:
    saved = 2 if small else 10
    overrides = [*_SMALL_RUN] if small else []
    overrides += [f"train.steps={3 * saved}", f"checkpoint.every={saved}", "log.every=1", "data.val=[]"]
    doomed = processes() if torch.cuda.is_available() else multiprocessing.get_context("fork")
    killed = doomed.Process(target=_train_until_killed, args=(folder / "killed", overrides, saved + 2))
    killed.start()
    killed.join()
    _require(killed.exitcode == -signal.SIGKILL, f"the run ended with {killed.exitcode} before it was killed")
    resumed, whole = (_train("vlm/demo", folder / name, *overrides) for name in ("killed", "whole"))
    starts = [launch["step"] for launch in read_metrics(folder / "killed/launches.jsonl")]
    gap = max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in zip(resumed, whole, strict=True))
    findings = f"Launches began at steps {starts}. The losses are within {gap:.2g} of a run that was never killed."
    # A GPU's kernels add floats in no fixed order.
    _require(starts == [0, saved] and gap <= (0.05 if torch.cuda.is_available() else 0), findings)
    return findings


def planned_memory(small: bool, folder: Path) -> str:
    """tools.plan against the allocator, for the shipped 2B config."""
    path = TREE / "configs/vlm" / ("demo.yaml" if small else "qwen3_vl_2b_captions.yaml")
    lines, errors = [], []
    for tuning, overrides in _TUNINGS.items():
        job, config = open_with_stand_in(path, overrides + (_SMALL_PLAN if small else []), folder)
        planned, real = plan(job, config, 1)["peak_gb"], real_peak_gb(job, config)
        errors.append(planned / real - 1)
        lines.append(f"{tuning}: planned {planned:.4g} GB, real {real:.4g} GB ({errors[-1]:+.1%})")
        print(lines[-1], flush=True)
        gc.collect()
    _require(all(abs(error) <= 0.15 for error in errors), "a plan is more than 15% off")
    return "\n".join(lines)


def step_benchmark(small: bool, folder: Path) -> str:
    """A random Qwen3-VL of the real 2B shape, beside the stock loop."""
    options = ["--small", "--rounds", "1"] if small else ["--shape", "2b", "--precision", "bf16", "--rounds", "8"]
    if torch.cuda.is_available() and (peak := known_peak_tflops(torch.cuda.get_device_name())) and not small:
        options += ["--peak-tflops", str(peak)]
    return _python("-m", "benchmarks", "vlm_captions", "--no-trl", *options)


def _train(name: str, output: Path, *overrides: str) -> list[dict[str, Any]]:
    words = [str(TREE / f"configs/{name}.yaml"), f"output_dir={output}", "train.precision=bf16", *overrides]
    job, _ = open_config(words[0], words[1:])
    with mock.patch.object(sys, "argv", [job.name, *words]):
        command(job.train)
    return read_metrics(output / "metrics.jsonl")


def _train_until_killed(output: Path, overrides: list[str], fatal_step: int) -> None:
    take_step = Stepper.step

    def step(stepper: Stepper, number: int, batches: Any) -> Any:
        if number == fatal_step:
            while not find_checkpoint(output):  # it is written in the background
                time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        return take_step(stepper, number, batches)

    with mock.patch.object(Stepper, "step", step):
        _train("vlm/demo", output, *overrides)


def _python(*words: str) -> str:
    """What the command printed. It is also logged line by line, in case the part runs out of time."""
    lines = []
    with subprocess.Popen([sys.executable, "-u", *words], cwd=TREE, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    _require(process.returncode == 0, f"`python {' '.join(words)}` ended with {process.returncode}")
    return "".join(lines).strip()


def _require(condition: bool, findings: str) -> None:
    if not condition:
        sys.exit(findings)
