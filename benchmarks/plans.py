"""The manual's table of estimated memory: `python -m benchmarks.plans [CONFIG ...]`. Also a real step's peak.

Qwen's models are built from the sizes below, with a small tokenizer, so that nothing is downloaded for them.
"""

import gc
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import profile

from models.vlm.build import without_weights
from models.vlm.tiny import tiny_model, tiny_processor
from tools.jobs import TREE, open_config
from tools.plan import plan
from tools.planning.largest import Rows
from training import Job, command
from training.ranks import Ranks
from training.run.launcher import Layout
from training.step import Stepper


class Shape(NamedTuple):
    family: str
    parameters: int  # of the published model; the stand-in must have as many
    text: dict[str, Any]
    vision: dict[str, Any]


def _text(layers: int, width: int, mlp: int, heads: int, kv_heads: int, vocabulary: int, tied: bool) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    return sizes | attention | {"tie_word_embeddings": tied}


def _tower(depth: int, width: int, mlp: int, patch: int, deepstack: list[int] | None = None) -> dict[str, Any]:
    sizes = {"depth": depth, "hidden_size": width, "intermediate_size": mlp, "num_heads": 16, "patch_size": patch}
    return sizes | ({"num_position_embeddings": 2304, "deepstack_visual_indexes": deepstack} if deepstack else {})


QWEN = {
    "Qwen/Qwen3-VL-2B-Instruct": Shape(
        "qwen3_vl",
        2_127_532_032,
        _text(28, 2048, 6144, 16, 8, 151_936, tied=True),
        _tower(24, 1024, 4096, 16, deepstack=[5, 11, 17]),
    ),
    "Qwen/Qwen3-VL-8B-Instruct": Shape(
        "qwen3_vl",
        8_767_123_696,
        _text(36, 4096, 12288, 32, 8, 151_936, tied=False),
        _tower(27, 1152, 4304, 16, deepstack=[8, 16, 24]),
    ),
    "Qwen/Qwen2.5-VL-7B-Instruct": Shape(
        "qwen2_5_vl",
        8_292_166_656,
        _text(28, 3584, 18944, 28, 4, 152_064, tied=False),
        _tower(32, 1280, 3420, 14),
    ),
}
SHIPPED = ("vlm/qwen*", "vlm/mixture", "tokenizer/vq16", "mlm/bert*")
GPUS = 8


def write_stand_in(name: str, folder: Path) -> str:
    """A folder with the config of that Qwen model and a processor, and no weights."""
    shape = QWEN[name]
    processor = tiny_processor(shape.family, shape.vision["patch_size"])
    with torch.device("meta"):
        model = tiny_model(shape.family, processor, shape.text, shape.vision)
    if model.num_parameters() != shape.parameters:
        raise SystemExit(f"{name} has {shape.parameters:,} parameters, and its stand-in {model.num_parameters():,}")
    for part in (processor, model.config):
        part.save_pretrained(folder / name)
    return str(folder / name)


def open_with_stand_in(path: Path, overrides: list[str], folder: Path) -> tuple[Job, Any]:
    job, config = open_config(str(path), overrides)
    if getattr(config.model, "name", None) in QWEN:
        config.model.name = write_stand_in(config.model.name, folder)
    return job, config


def real_peak_gb(job: Job, config: Any) -> float:
    """The allocator's own count over two steps of a random model, on the micro-batch that tools.plan draws."""
    recipe, ranks = job.build_recipe(config), Ranks()
    with tempfile.TemporaryDirectory() as folder:
        batch = Rows(config, recipe, Path(folder)).batch(config.train.micro_batch_size, recipe.token_budget)
    on_gpu = ranks.device.type == "cuda"
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with nullcontext() if on_gpu else profile(profile_memory=True) as profiler:
        with ranks.device, without_weights():
            model = job.build_model(config, recipe)
        stepper = Stepper(model, config, Layout(precision=config.train.precision or "fp32"), ranks, 9)
        stepper.step(1, [batch])
        stepper.step(2, [batch, batch])
    return (torch.cuda.max_memory_allocated() if on_gpu else _peak_in(profiler)) / 1e9


def _peak_in(profiler: Any) -> int:
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    now = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        now += event.nbytes()
        peak = max(peak, now)
    return peak


def main() -> None:
    shipped = [path for pattern in SHIPPED for path in sorted(TREE.glob(f"configs/{pattern}.yaml"))]
    columns = ("weights", "gradients", "optimizer", "activations", "peak", "checkpoint")
    print("| Config | GPUs | Tokens | " + " | ".join(column.title() for column in columns) + " |")
    print("|---|---|" + "--:|" * (len(columns) + 1))
    for path in [Path(word) for word in sys.argv[1:]] or shipped:
        with tempfile.TemporaryDirectory() as folder:
            job, config = open_with_stand_in(path, [], Path(folder))
            report = plan(job, config, min(GPUS, config.train.global_batch_size // config.train.micro_batch_size))
        layout = ", ".join(str(report[key]) for key in ("gpus", "parallel", "precision") if report[key])
        figures = " | ".join(f"{report[f'{column}_gb']:.1f}" for column in columns)
        print(f"| `{path.parent.name}/{path.stem}` | {layout} | {report['tokens']:,} | {figures} |", flush=True)


if __name__ == "__main__":
    command(main)
