"""Run a model over a source, labelled or not, and write a JSON line for each sample.

Start it with `accelerate launch -m` to share the work among processes.
The same command continues an interrupted output.
"""

import argparse
import json
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from training import Job, RunError, Sampling, Trained, command
from training.config import config_values
from training.parallel import Parallel
from training.protocols import seed_torch, to_device
from training.ranks import Ranks
from training.run.launcher import Layout, launcher_precision

from .jobs import open_model, parser_for, split_overrides
from .predictions_file import PredictionsFile, weights_fingerprint

log = logging.getLogger("triptych")


class Done(NamedTuple):
    """One batch's outcome."""

    lines: list[dict[str, Any]]
    rows_read: int
    skipped: int


def parse_arguments() -> argparse.Namespace:
    parser = parser_for("predict", __doc__)
    parser.add_argument("model", help="an export, a run or checkpoint folder, a config, or a Hub name")
    parser.add_argument("source", help="anything that data.val can name")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="such as metrics.max_new_tokens=256 or data.val.0.root=photos"
    )
    parser.add_argument("--output", type=Path, required=True, help="a JSON Lines file")
    parser.add_argument("--prompt", help="ask this of every sample, instead of the rows' own questions")
    parser.add_argument("--batch-size", type=int, metavar="ROWS", help="default: that of the run's validation")
    parser.add_argument("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--top-k", type=int, default=0, help="0, the default, keeps every token")
    parser.add_argument("--seed", type=int, default=0, help="of the sampling")
    parser.add_argument("--overwrite", action="store_true", help="start the output anew")
    arguments = parser.parse_intermixed_args()
    if split_overrides(arguments.overrides)[0]:
        parser.error("give one source; a glob or a folder can name several files")
    if arguments.temperature < 0 or not 0 < arguments.top_p <= 1 or arguments.top_k < 0:
        parser.error("--temperature and --top-k cannot be negative, and --top-p lies above 0 and up to 1")
    if not arguments.temperature and (arguments.top_p < 1 or arguments.top_k):
        parser.error("--top-p and --top-k need a --temperature above 0")
    if arguments.batch_size is not None and arguments.batch_size < 1:
        parser.error("--batch-size must be at least 1")
    return arguments


def request_of(arguments: argparse.Namespace, trained: Trained, stream: Any) -> dict[str, Any]:
    """All that decides the predictions. An output is continued only under the same."""
    settings = config_values(trained.config)
    data = {key: value for key, value in settings["data"].items() if key not in ("num_workers", "prefetch", "limits")}
    return {
        "model": weights_fingerprint(trained.model),
        "source": stream.val[0].identity,
        "data": data | {"val": [source | {"path": None} for source in data["val"]]},
        "metrics": settings.get("metrics"),
        **{name: getattr(arguments, name) for name in ("prompt", "temperature", "top_p", "top_k", "seed")},
    }


def predict_batches(
    job: Job, trained: Trained, batches: Iterator[Any], arguments: argparse.Namespace, ranks: Ranks
) -> Iterator[Done]:
    assert job.predict
    precision = launcher_precision() or trained.config.train.precision or "fp32"
    parallel = Parallel(trained.model.requires_grad_(False), Layout(precision=precision), ranks)
    sampling = Sampling(arguments.temperature, arguments.top_p, arguments.top_k)
    for batch in batches:
        lines = []
        if batch["keys"]:
            seed_torch(arguments.seed, "predict", batch["number"])  # the same draws on whichever rank
            with torch.no_grad(), parallel.autocast():
                rows = job.predict(trained, to_device(batch, ranks.device), sampling)
            lines = [row | {"position": list(place)} for row, place in zip(rows, batch["positions"], strict=True)]
        yield Done(lines, len(batch["rows_read"]), batch["skipped"])


def in_stored_order(mine: Iterator[Done], ranks: Ranks) -> Iterator[Done]:
    """Every rank's outcomes, on every rank. The ranks take the batches in turn."""
    while outcomes := [outcome for outcome in ranks.gather(next(mine, None)) if outcome]:
        yield from outcomes


def main() -> None:
    arguments = parse_arguments()
    source = ["data.train=[]", f"data.val=[{json.dumps(arguments.source)}]", *arguments.overrides]
    ranks = Ranks()
    with ranks.one_per_node_first():
        job, trained = open_model(arguments.model, source, arguments.job, inference=True)
        if not job.predict or not job.prompt_recipe:
            raise RunError(f"the job {job.name} has no `predict` function: tools.encode runs a tokenizer over a source")
        config, recipe = trained.config, job.prompt_recipe(trained, arguments.prompt)
        stream = job.build_stream(config, recipe, seed=0, batch_size=1, rank=ranks.rank, world_size=ranks.size)
    batch_size = arguments.batch_size or config.eval.batch_size or config.train.micro_batch_size

    output = PredictionsFile(arguments.output)
    finished = ranks.on_main(lambda: output.open(request_of(arguments, trained, stream), arguments.overwrite))
    counts: Counter[str] = Counter()
    with (
        closing(output),
        closing(stream.one_pass(stream.val, batch_size, leave_out=finished)) as batches,
        tqdm(total=stream.val[0].size, unit=" rows", disable=None if ranks.is_main else True) as bar,
    ):
        for done in in_stored_order(predict_batches(job, trained, batches, arguments, ranks), ranks):
            ranks.on_main(partial(output.append, done.lines))
            counts.update(skipped=done.skipped, rows=done.rows_read)
            bar.update(done.rows_read)
            if bar.disable and counts["rows"] % 1000 < done.rows_read:  # a log file gets lines instead of a bar
                log.info("%d rows read", counts["rows"])
    ranks.close()
    if ranks.is_main:
        if output.cut_off:
            log.warning("%d of %d answers were cut off at metrics.max_new_tokens", output.cut_off, output.count)
        print(f"{output.count} predictions in {arguments.output}; {counts['skipped']} rows skipped")


if __name__ == "__main__":
    command(main)
