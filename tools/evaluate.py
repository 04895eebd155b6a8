"""Evaluate a model on a source, or on the validation data of its run.

Given a config instead of a model, it evaluates the model that the run would start from: its baseline.
Start it with `accelerate launch -m` to share the work among processes. It prints the figures as JSON.
"""

import argparse
import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from models import shown
from training import RunError, command
from training.config import config_values
from training.parallel import Parallel
from training.ranks import Ranks
from training.run.checkpoints import list_checkpoints, read_state
from training.run.export import export_record
from training.run.launcher import Layout, launcher_precision
from training.run.records import unused_path
from training.validation import validate

from .jobs import open_model, parser_for, split_overrides

_PRODUCTS = ("metrics.json", "predictions.jsonl", "samples.png")


def parse_arguments() -> argparse.Namespace:
    parser = parser_for("evaluate", __doc__)
    parser.add_argument(
        "model", help="an export, a run or checkpoint folder, a config, a VLM's Hub name, or a tokenizer's .pt file"
    )
    parser.add_argument(
        "words", nargs="*", metavar="SOURCE | key=value", help="sources, and overrides such as eval.max_samples=500"
    )
    parser.add_argument("--config", help="use this config's data and settings instead of the model's own")
    parser.add_argument("--output", type=Path, default=Path("evaluation"), help="for " + ", ".join(_PRODUCTS))
    return parser.parse_intermixed_args()


def split_of_run(folder: Path) -> dict[str, int]:
    """The stream options that hold out the same rows as the run did. A model from elsewhere needs none."""
    for checkpoint in [folder, *list_checkpoints(folder / "checkpoints")]:
        with suppress(OSError, ValueError):  # not a checkpoint, or a damaged one
            return {"holdout_version": read_state(checkpoint)["stream"].get("holdout_version", 1)}
    record = export_record(folder) or export_record(folder / "export")
    return {"holdout_version": record["holdout_version"]} if record else {}


def move_earlier_aside(output: Path) -> None:
    """Only this tool's own files move, since `output` may hold others."""
    if earlier := [output / name for name in _PRODUCTS if (output / name).exists()]:
        aside = unused_path(output, "old")
        aside.mkdir()
        for path in earlier:
            path.rename(aside / path.name)
        print(f"moved the earlier evaluation to {aside}", file=sys.stderr)


def save(output: Path, report: dict[str, Any], model: Any, records: list[Any]) -> None:
    try:
        output.mkdir(parents=True, exist_ok=True)
        move_earlier_aside(output)
        (output / "metrics.json").write_text(json.dumps(report, indent=1) + "\n")
        if predictions := shown(records, "predictions"):
            lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in predictions)
            (output / "predictions.jsonl").write_text(lines, encoding="utf-8")
        if any(record["shown"] for record in records):
            model.draw(records, output / "samples.png")
    except OSError as error:
        raise RunError(f"could not save the evaluation in {output}: {error}") from None
    print(f"saved in {output}", file=sys.stderr)


def main() -> None:
    arguments = parse_arguments()
    paths, overrides = split_overrides(arguments.words)
    whole_set = ["eval.max_samples=null", f"eval.generate_samples={sys.maxsize}"]
    chosen = ["data.train=[]", f"data.val={json.dumps(paths)}"] if paths else []

    ranks = Ranks()
    with ranks.one_per_node_first():
        job, trained = open_model(arguments.model, [*whole_set, *chosen, *overrides], arguments.job, arguments.config)
        config, recipe, model = trained
        config.data.train = [source for source in config.data.train if source.holdout]
        named = Path(arguments.model).expanduser()
        split = split_of_run(Path(config.output_dir) if named.suffix in (".yaml", ".yml") else named)
        stream = job.build_stream(
            config, recipe, seed=config.seed, batch_size=1, rank=ranks.rank, world_size=ranks.size, **split
        )
    if not stream.validates:
        raise RunError("name a source to evaluate on: this model's run had no validation data")
    config.train.precision = launcher_precision() or config.train.precision or "fp32"
    parallel = Parallel(model.requires_grad_(False), Layout(precision=config.train.precision), ranks)
    figures, records = validate(parallel, stream, config)
    ranks.close()
    if ranks.is_main:
        print(json.dumps(figures, indent=1))
        settings = config_values(config)
        data = [source["path"] for role in ("val", "train") for source in settings["data"][role]]
        report = figures | {"model": arguments.model, "data": data, "settings": settings}
        save(arguments.output, report, model, records)


if __name__ == "__main__":
    command(main)
