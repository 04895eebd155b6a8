"""A whole VLM training step, data and logging included, against the stock loop and TRL on the same samples."""

import itertools
import json
import math
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import torch

import train_vlm
from data import Stream
from models import VLMTask
from models.task import Batch
from models.vlm.objectives import REWARDS
from training import fit, start_run
from training.config import build_config
from training.run.records import read_metrics

from . import vlm_peers as peers
from .inputs import PROMPT, Inputs
from .timing import matmul_peak, report, require
from .vlm_turns import Side, Step, take_turns

SUPERVISED = {"stock loop": peers.stock_loop, "TRL SFTTrainer": peers.trl_sft}
WARM_UP = 1  # steps


def captions(inputs: Inputs) -> None:
    """Qwen3-VL, one caption a picture"""
    _compare(inputs, "vlm_captions", inputs.conversations("captions", 0), SUPERVISED)


def mixed(inputs: Inputs) -> None:
    """half captions and half long answers"""
    _compare(inputs, "vlm_mixed", inputs.conversations("mixed", 0.5), SUPERVISED)


def five_captions(inputs: Inputs) -> None:
    """five captions a picture; the baselines get a row for each"""
    rows = inputs.write_rows("five_captions", inputs.five_captions)
    _compare(inputs, "vlm_five_captions", rows, SUPERVISED, "data.captions=all")


def dpo(inputs: Inputs) -> None:
    """DPO on pairs of captions, with a frozen copy as the reference"""
    rows = inputs.write_rows("pairs", inputs.pairs)
    _compare(inputs, "vlm_dpo", rows, {"TRL DPOTrainer": peers.trl_dpo}, "loss.objective=dpo")


def grpo(inputs: Inputs) -> None:
    """GRPO with 8 answers of 32 tokens a prompt, and a quarter of the prompts a step"""
    settings = {"objective": "grpo", "rewards": {"letters": 1}, "show_every": 0}
    loss = json.dumps(settings | {"group_size": peers.GROUP_SIZE, "max_new_tokens": peers.ANSWER_TOKENS})
    rows, prompts = inputs.conversations("prompts", 0), max(1, inputs.batch_size // 4)
    sizes = (f"train.{kind}_batch_size={prompts}" for kind in ("global", "micro"))
    _compare(inputs, "vlm_grpo", rows, {"TRL GRPOTrainer": peers.trl_grpo}, f"loss={loss}", *sizes)


def config_values(inputs: Inputs, rows: Path) -> dict[str, Any]:
    return {
        "output_dir": str(rows.with_suffix(".run")),
        "model": {"name": inputs.qwen},
        "data": {"train": [str(rows)], "prompts": [PROMPT], "num_workers": 0},
        "train": {
            "steps": 1_000_000,
            "global_batch_size": inputs.batch_size,
            "micro_batch_size": inputs.batch_size,
            "precision": inputs.options.precision,
        },
        "optimizer": {"lr": peers.LEARNING_RATE, "part_lr": {"vision": 0}, "schedule": "constant"},
        "checkpoint": {"every": 0},
        "log": {"every": 1},
    }


class _Observed(VLMTask):
    """Samples with the seed that TRL's side uses, and keeps the last batch for counting."""

    def before_step(self, batch: Batch) -> Batch:
        torch.manual_seed(self.step)
        self.last_batch = super().before_step(batch)
        return self.last_batch


def _ours(values: dict[str, Any], overrides: list[str], step_done: peers.StepDone) -> None:
    """The real loop, held between steps by its stream."""
    REWARDS["letters"] = lambda answer, references, row: peers.letter_reward(answer)
    config = build_config(train_vlm.Config, values, overrides)

    class Held(Stream):
        def batches(self, *arguments: Any, **options: Any) -> Any:
            for batch in super().batches(*arguments, **options):
                yield batch
                logged = read_metrics(Path(config.output_dir) / "metrics.jsonl")[-1]
                tokens = sum(task.last_batch["counts"]["tokens"])
                step_done(logged["loss"], logged["grad_norm"], tokens, task.flops(task.last_batch))

    with start_run(config) as run:
        recipe = train_vlm.build_recipe(config)
        task: Any = train_vlm.build_model(config, recipe, _Observed)
        fit(run, task, Held(config.data, recipe, **run.stream_options()))


def _compare(inputs: Inputs, name: str, path: Path, baselines: dict[str, Any], *overrides: str) -> None:
    options, values, steps = inputs.options, config_values(inputs, path), WARM_UP + inputs.rounds
    rows = _rows_in_our_order(build_config(train_vlm.Config, values, overrides), path, steps)
    work = peers.Work(inputs.qwen, rows, len(rows) // steps, options.precision, str(inputs.folder / "trl"))
    sides: dict[str, Side] = {
        side: partial(train, work) for side, train in baselines.items() if not (options.no_trl and "TRL" in side)
    }
    if not sides:
        print("  skipped: its only baseline is TRL")
        return
    sides["ours"] = partial(_ours, values, [*overrides])
    if options.set:
        sides["ours, with --set"] = partial(_ours, values, [*overrides, *options.set, f"output_dir={path}.set"])
    # One GPU cannot hold two sides of the real 2B shape at once, so there they run one after the other.
    groups = [{side: train} for side, train in sides.items()] if options.shape == "2b" else [sides]
    results = {side: done for group in groups for side, done in take_turns(group, steps, options.cpu_time).items()}
    _require_agreement(results, options.precision)
    inputs.figures[name] = _report({side: done[WARM_UP:] for side, done in results.items()}, options)


def _rows_in_our_order(config: Any, path: Path, steps: int) -> list[peers.Row]:
    """What our stream will train on, as the baselines take it: a row for each answer."""
    stored = [json.loads(line) for line in path.read_text().splitlines()]
    stream = Stream(config.data, train_vlm.build_recipe(config), seed=0, batch_size=config.train.micro_batch_size)
    rows = []
    for batch in itertools.islice(stream.batches(), steps):
        for key in batch["keys"]:
            row = stored[int(key)]
            image = {"image": str(path.parent / row["image"])}
            if "QA" in row:
                rows += [image | {"question": pair["q"], "answer": pair["a"]} for pair in row["QA"]]
            elif "captions" in row:
                rows += [image | {"question": PROMPT, "answer": caption} for caption in row["captions"]]
            else:
                rows.append(row | image)
    return rows


def _require_agreement(results: dict[str, list[Step]], precision: str) -> None:
    """On every step, so the updates agree as well."""
    tolerance = 1e-3 if precision == "fp32" else 5e-2
    for turn in zip(*results.values(), strict=True):
        losses, norms = [step.loss for step in turn], [step.grad_norm for step in turn]
        require(max(losses) - min(losses) < tolerance, f"losses {losses}")
        require(math.isclose(max(norms), min(norms), rel_tol=5 * tolerance), f"gradient norms {norms}")


def _report(results: dict[str, list[Step]], options: Any) -> dict[str, dict[str, float]]:
    """Tokens and MFU count the work that our side needs, for every side."""
    seconds = {side: statistics.median(step.seconds for step in done) for side, done in results.items()}
    report(seconds)
    tokens, flops = sum(step.tokens for step in results["ours"]), sum(step.flops for step in results["ours"])
    dtype = torch.float32 if options.precision == "fp32" else torch.bfloat16
    peak = options.peak_tflops * 1e12 if options.peak_tflops else matmul_peak(dtype, options.cpu_time)
    figures = {}
    for side, done in results.items():
        total, memory = sum(step.seconds for step in done), done[-1].peak_bytes / 1e9
        figures[side] = {"seconds": seconds[side], "peak_gb": memory, "mfu": flops / total / peak}
        print(
            f"  {side:<31}{tokens / total:9.0f} tokens/s, peak memory {memory:.2f} GB, "
            f"MFU {figures[side]['mfu']:.0%} of {peak / 1e9:.0f} GFLOP/s"
        )
    return figures
