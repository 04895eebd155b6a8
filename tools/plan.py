"""Estimate the memory that a config needs on each GPU, with no GPU, weights or data.

It runs the real training step on fake tensors, for the largest micro-batch that the settings allow.
"""

import json
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from training import Job, command
from training.memory import fewer_activations, smaller_state
from training.run.launcher import Layout, agree_with_launcher
from training.settings import TrainConfig

from .jobs import open_config, parser_for
from .planning.largest import Rows, largest_in_data
from .planning.trial import Trial, start_trial

USABLE = 0.9  # of a card; the rest is for the CUDA context, NCCL's buffers and fragmentation
_TOKEN_STEP, _MOST_TOKENS = 256, 2**17  # the token budgets that are tried
_MOST_TRIALS = 6


def main() -> None:
    parser = parser_for("plan", __doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--gpus", type=int, default=1, help="on all machines together (default: 1)")
    parser.add_argument("--gpu-memory", type=float, metavar="GB", help="of one card, to learn what fits in it")
    parser.add_argument("--images", type=int, default=1, help="pictures in each drawn sample (default: 1)")
    parser.add_argument(
        "--from-data", type=int, metavar="N", help="take the largest of the run's first N micro-batches instead"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_intermixed_args()
    for name, least in (("gpus", 1), ("images", 0), ("from_data", 1), ("gpu_memory", 1e-9)):
        if (value := getattr(arguments, name)) is not None and not value >= least:
            parser.error(f"--{name.replace('_', '-')} cannot be {value}")
    job, config = open_config(arguments.config, arguments.overrides, arguments.job)
    report = plan(job, config, arguments.gpus, arguments.gpu_memory, arguments.images, arguments.from_data)
    print(json.dumps(report, indent=1) if arguments.json else describe(report))


def plan(
    job: Job, config: Any, gpus: int, card_gb: float | None = None, images: int = 1, from_data: int | None = None
) -> dict[str, Any]:
    layout, train = agree_with_launcher(config.train, gpus), config.train
    if getattr(getattr(config, "model", None), "compile", False):
        config.model.compile = False
    recipe = job.build_recipe(config)
    with tempfile.TemporaryDirectory() as folder:
        if from_data:
            rows, batch = None, largest_in_data(job, config, recipe, from_data)
        else:
            rows = Rows(config, recipe, Path(folder), images)
            size = max(source.batch_size or train.micro_batch_size for source in config.data.train)
            batch = rows.batch(size, recipe.token_budget)
        with start_trial(job, config, recipe, layout, gpus) as trial:
            peak = trial.peak(batch, _accumulates(train, gpus))
            report = {
                "gpus": gpus,
                "parallel": layout.parallel if gpus > 1 else None,
                "precision": layout.precision,
                "samples": len(batch["keys"]),
                "tokens": sum(batch["counts"].get("tokens", [0])),
                "rows": f"drawn to the limits, each with {rows.describe()}" if rows else "the largest in the data",
                "peak_gb": peak.total / 1e9,
                **{f"{name}_gb": size / 1e9 for name, size in peak._asdict().items()},
                "checkpoint_gb": trial.checkpoint_bytes() / 1e9,
            }
            if card_gb:
                report |= _what_fits(trial, rows, config, layout, report, card_gb)
    return report


def _what_fits(
    trial: Trial, rows: Rows | None, config: Any, layout: Layout, report: dict[str, Any], card_gb: float
) -> dict[str, Any]:
    room = USABLE * card_gb
    fits = report["peak_gb"] <= room
    state = report["peak_gb"] - report["activations_gb"]
    advice = [] if fits else (fewer_activations(config, layout) if state < room else []) + smaller_state(config, layout)
    verdict = {"gpu_memory_gb": card_gb, "fits": fits, "advice": advice}
    if rows is None:
        return verdict

    train, budget = config.train, rows.recipe.token_budget
    if budget:
        key, start = "data.pack_tokens", budget
        # A budget under `data.max_length` would cut samples.
        sizes = list(range(rows.recipe.max_length, _MOST_TOKENS + 1, _TOKEN_STEP))
    else:
        key, start = "train.micro_batch_size", report["samples"]
        share = train.global_batch_size // report["gpus"]
        sizes = [size for size in range(1, share + 1) if share % size == 0]

    def peak_gb(size: int) -> float:
        if budget:
            return trial.peak(rows.batch(train.micro_batch_size, size), _accumulates(train, report["gpus"])).total / 1e9
        return trial.peak(rows.batch(size, None), accumulates=size < share).total / 1e9

    return verdict | {"largest": {key: largest_within(room, peak_gb, sizes, (start, report["peak_gb"]), state)}}


def _accumulates(train: TrainConfig, gpus: int) -> bool:
    return train.global_batch_size > train.micro_batch_size * gpus


def largest_within(
    room: float, peak: Callable[[int], float], sizes: list[int], known: tuple[int, float], fixed: float
) -> int | None:
    """The largest of `sizes` that a few trials find to peak within `room`. `fixed` is about the peak of size 0.

    The peak grows almost linearly, so each guess follows the line through the last two trials.
    """
    trials = [(0, fixed), known]
    while True:
        fitting = max((size for size, gb in trials[1:] if gb <= room), default=0)
        too_large = min((size for size, gb in trials[1:] if gb > room), default=math.inf)
        untried = [size for size in sizes if fitting < size < too_large]
        if not untried or (fitting and len(trials) > _MOST_TRIALS):
            return fitting or None
        (size, gb), (last_size, last_gb) = trials[-2:]
        slope = max((last_gb - gb) / (last_size - size), 1e-12)
        limit = last_size + (room - last_gb) / slope
        guess = max((size for size in untried if size <= limit), default=untried[0])
        trials.append((guess, peak(guess)))


def describe(report: dict[str, Any]) -> str:
    where = f"{report['gpus']} GPUs under {report['parallel']}" if report["parallel"] else "one GPU"
    lines = [
        f"An estimate for {where}, in {report['precision']}.",
        f"The micro-batch has {report['tokens']:,} tokens in {report['samples']} sample(s), {report['rows']}.",
        "",
        *(
            f"  {name:<12}{report[f'{name}_gb']:9.2f} GB"
            for name in ("weights", "gradients", "optimizer", "activations")
        ),
        f"  {'peak':<12}{report['peak_gb']:9.2f} GB a GPU",
        f"  {'checkpoint':<12}{report['checkpoint_gb']:9.2f} GB on disk",
    ]
    if "fits" in report:
        verdict = "fits" if report["fits"] else "does not fit"
        lines += ["", f"It {verdict} in {USABLE:.0%} of {report['gpu_memory_gb']:g} GB."]
        for key, size in report.get("largest", {}).items():
            lines.append(f"The largest {key} found to fit is {size}." if size else f"No {key} fits.")
        if report["advice"]:
            lines += ["These need less:", *(f"  {way}" for way in report["advice"])]
    return "\n".join(lines)


if __name__ == "__main__":
    command(main)
