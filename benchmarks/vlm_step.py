"""A whole VLM training step, data included.

Each side has a process of its own, for its peak memory, and they take turns.
"""

import itertools
import json
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import train_vlm
from data import Stream
from training import fit, start_run
from training.config import build_config
from training.loop import peak_memory
from training.run.records import read_metrics

from .inputs import Inputs
from .timing import DEVICE, clock, matmul_peak, report, require
from .vlm_peers import BATCH_SIZE, LEARNING_RATE, stock_loop, trl_trainer


def captions(inputs: Inputs) -> None:
    """Qwen3-VL of 122M parameters, 8 captioned pictures a step"""
    _compare(inputs, "captions", 0)


def mixed(inputs: Inputs) -> None:
    """the same with half captions and half long answers"""
    _compare(inputs, "mixed", 0.5)


def config_values(inputs: Inputs, rows: Path) -> dict[str, Any]:
    return {
        "output_dir": str(rows.with_suffix(".run")),
        "model": {"name": inputs.qwen},
        "data": {"train": [str(rows)], "num_workers": 0},
        "train": {
            "steps": 1_000_000,
            "global_batch_size": BATCH_SIZE,
            "micro_batch_size": BATCH_SIZE,
            "precision": inputs.options.precision,
        },
        "optimizer": {"lr": LEARNING_RATE, "part_lr": {"vision": 0}, "schedule": "constant"},
        "checkpoint": {"every": 0},
        "log": {"every": 1},
    }


def _ours(values: dict[str, Any], overrides: list[str], step_done: Callable[[float], None]) -> None:
    """The real loop, held between steps by its stream."""
    config = build_config(train_vlm.Config, values, overrides)

    class Held(Stream):
        def batches(self, pin_memory: bool = False) -> Any:
            for batch in super().batches(pin_memory):
                yield batch
                step_done(read_metrics(Path(config.output_dir) / "metrics.jsonl")[-1]["loss"])

    with start_run(config) as run:
        recipe = train_vlm.build_recipe(config)
        fit(run, train_vlm.build_model(config, recipe), Held(config.data, recipe, **run.stream_options()))


def _serve(side: Callable[..., None], arguments: tuple[Any, ...], pipe: Any) -> None:
    started = pipe.recv() and clock()

    def step_done(loss: float) -> None:
        nonlocal started
        pipe.send((clock() - started, loss, peak_memory(DEVICE)))
        if not pipe.recv():
            os._exit(0)
        started = clock()

    side(*arguments, step_done)


def _take_turns(
    sides: dict[str, tuple[Callable[..., None], tuple[Any, ...]]], steps: int
) -> Iterator[dict[str, tuple[float, float, float]]]:
    context, pipes = multiprocessing.get_context("spawn"), {}
    for name, (side, arguments) in sides.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=_serve, args=(side, arguments, theirs)).start()
        theirs.close()
    try:
        for _ in range(steps):
            yield {name: pipe.send(True) or pipe.recv() for name, pipe in pipes.items()}  # type: ignore[func-returns-value]
    finally:
        for process in multiprocessing.active_children():
            process.kill()


def _compare(inputs: Inputs, name: str, long_share: float) -> None:
    path, warm_up = inputs.conversations(name, long_share), 2
    values, stored = config_values(inputs, path), [json.loads(line) for line in path.read_text().splitlines()]
    config = build_config(train_vlm.Config, values)
    stream = Stream(config.data, train_vlm.build_recipe(config), seed=0, batch_size=BATCH_SIZE)
    batches = list(itertools.islice(stream.batches(), warm_up + inputs.rounds))
    picked = [stored[int(key)] for batch in batches for key in batch["keys"]]  # the peers get our samples, in our order
    rows = [
        {"image": str(path.parent / row["image"]), "question": row["QA"][0]["q"], "answer": row["QA"][0]["a"]}
        for row in picked
    ]
    theirs = (inputs.qwen, rows, inputs.options.precision, str(inputs.folder / "trl"))
    sides: dict[str, Any] = {
        "stock loop": (stock_loop, theirs),
        "TRL SFTTrainer": (trl_trainer, theirs),
        "ours": (_ours, (values, [])),
    }
    if inputs.options.set:
        sides["ours, with --set"] = (_ours, (values, [*inputs.options.set, f"output_dir={path}.set"]))

    turns = list(_take_turns(sides, len(batches)))
    for turn in turns:  # every step, so the updates agree as well as the losses
        losses = [loss for _, loss, _ in turn.values()]
        require(max(losses) - min(losses) < (1e-3 if inputs.options.precision == "fp32" else 5e-2), f"losses {losses}")
    seconds = {side: statistics.median(turn[side][0] for turn in turns[warm_up:]) for side in sides}
    report(seconds)
    timed = batches[warm_up:]
    tokens, work = sum(sum(batch["counts"]["tokens"]) for batch in timed), _flops(inputs.qwen, timed)
    peak = (inputs.options.peak_tflops or 0) * 1e12 or matmul_peak(
        torch.float32 if inputs.options.precision == "fp32" else torch.bfloat16
    )
    for side in sides:
        total, memory = sum(turn[side][0] for turn in turns[warm_up:]), turns[-1][side][2]
        print(
            f"  {side:<31}{tokens / total:9.0f} tokens/s, peak memory {memory / 1e9:.2f} GB, "
            f"MFU {work / total / peak:.0%} of {peak / 1e9:.0f} GFLOP/s"
        )


def _flops(name: str, batches: list[dict[str, Any]]) -> float:
    """The matrix work that the step needs: no padding, logits for targets only, no backward pass through the
    frozen tower.
    """
    config = AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config)

    def size(*words: str) -> int:
        return sum(
            p.numel() for key, p in model.named_parameters() if p.ndim > 1 and any(word in key for word in words)
        )

    text, vision, total = config.text_config, config.vision_config, 0.0
    for batch in batches:
        for tokens, targets, grid in zip(
            batch["counts"]["tokens"], batch["counts"]["targets"], batch["host"]["media"]["image_grid_thw"], strict=True
        ):
            patches = int(grid.prod())
            total += 6 * (
                size("language_model.layers") * tokens + size("embed_tokens") * targets + size("merger") * patches / 4
            )
            total += 6 * text.num_hidden_layers * text.num_attention_heads * text.head_dim * tokens**2
            total += (
                2 * size("visual.blocks", "patch_embed") * patches + 4 * vision.depth * vision.hidden_size * patches**2
            )
    return total
