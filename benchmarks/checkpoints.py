"""What a save costs training, blocking and in the background, and how large a checkpoint is.

It trains a config of train_vlm.py in turns of a few steps, which begin with no save, a blocking one or a background
one. It runs under a launcher too. The checkpoints go to a temporary folder beside `output_dir`, on the same storage.
"""

import argparse
import shutil
import statistics
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

import torch

from train_vlm import JOB
from training import command, start_run
from training.protocols import Batch
from training.ranks import Ranks
from training.run.checkpoints import model_tensors
from training.run.folder import Run
from training.start import start

from .timing import clock

MODES = ("no save", "blocking", "background")


class Turn(NamedTuple):
    stall: float  # seconds in the call that saves
    total: float  # with the steps, and until the checkpoint is in place


class Trainer:
    """The loop's own step and save, without its logging and validation."""

    def __init__(self, run: Run, model: Any, batches: Iterator[Batch]) -> None:
        self.run, self.model, self.batches, self.step = run, model, batches, 0
        self.stepper, self.left_out = start(run, model, steps=10**6)

    def take_steps(self, count: int) -> None:
        train = self.run.config.train
        per_rank = train.global_batch_size // train.micro_batch_size // self.run.ranks.size
        for _ in range(count):
            self.step += 1
            self.stepper.step(self.step, [next(self.batches) for _ in range(per_rank)])

    def save(self, blocking: bool) -> None:
        weights, base = self.left_out.remove_from(model_tensors(self.model))
        tensors = weights | self.stepper.state_tensors()
        self.run.checkpoints.save(tensors, {"step": self.step, "base": base}, blocking=blocking)

    def turn(self, mode: str, steps: int) -> Turn:
        started = clock()
        if mode != "no save":
            self.save(blocking=mode == "blocking")
        stall = clock() - started
        self.take_steps(steps)
        self.run.checkpoints.wait()
        return Turn(stall, clock() - started)


def describe_size(trainer: Trainer) -> str:
    trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    needed = sum(
        tensor.numel() * tensor.element_size() for tensor in (*trained, *trainer.stepper.state_tensors().values())
    )
    millions = sum(map(torch.numel, trained)) / 1e6
    checkpoint: Any = trainer.run.checkpoints.last
    size = sum(path.stat().st_size for path in checkpoint.path.iterdir())
    return (
        f"a checkpoint has {size / 1e6:.1f} MB: {size / needed:.3f} times the {millions:.2f}M "
        f"trained weights and their optimizer state ({needed / 1e6:.1f} MB)"
    )


def describe_times(turns: dict[str, list[Turn]], steps: int) -> Iterator[str]:
    """The first background save also allocates the host copy, so it is shown apart from the medians."""
    stall, total = (
        {mode: statistics.median(getattr(turn, name) for turn in turns[mode][1:]) for mode in MODES}
        for name in Turn._fields
    )
    yield f"{steps} steps take {total['no save']:.2f} s with no save"
    for mode in MODES[1:]:
        yield f"{mode:<11} stalls {stall[mode]:.2f} s, and makes the turn {total[mode] - total['no save']:.2f} s longer"
    yield f"the background stall is {stall['background'] / stall['blocking']:.2f} of the blocking one"
    yield f"the first background save stalls {turns['background'][0].stall:.2f} s"


def measure(run: Run, rounds: int, steps: int) -> list[str]:
    _, recipe, model = JOB.build(run.config)
    with closing(JOB.build_stream(run.config, recipe, **run.stream_options()).batches()) as batches:
        trainer = Trainer(run, model, batches)
        trainer.take_steps(1)
        trainer.save(blocking=True)
        if not rounds:
            return [describe_size(trainer)]
        turns: dict[str, list[Turn]] = {mode: [] for mode in MODES}
        for _ in range(1 + rounds):
            for mode in MODES:
                turns[mode].append(trainer.turn(mode, steps))
    return [describe_size(trainer), *describe_times(turns, steps)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.checkpoints", description=__doc__)
    parser.add_argument("config", nargs="+", metavar="CONFIG | key=value")
    parser.add_argument("--rounds", type=int, default=5, help="0 measures only the size")
    parser.add_argument("--steps", type=int, default=4, help="in a turn: enough to outlast a background save")
    options = parser.parse_intermixed_args()
    if options.rounds < 0 or options.steps < 1:
        parser.error("--rounds must be at least 0, and --steps at least 1")
    config = JOB.load_config([*options.config, "checkpoint.keep=1", "checkpoint.background=true"])
    ranks, storage = Ranks(), Path(config.output_dir).expanduser().parent
    storage.mkdir(parents=True, exist_ok=True)
    config.output_dir = ranks.on_main(lambda: mkdtemp(prefix="benchmark_", dir=storage))
    try:
        with start_run(config) as run:
            lines = measure(run, options.rounds, options.steps)
    finally:
        if ranks.is_main:
            shutil.rmtree(config.output_dir, ignore_errors=True)
    if ranks.is_main:
        print("\n".join(lines))


if __name__ == "__main__":
    command(main)
