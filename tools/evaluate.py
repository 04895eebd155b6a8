"""Evaluate a trained model on a source, or on the validation data of its run.

Start it with `accelerate launch -m` to share the work among processes. It prints the figures as JSON.
"""

import json
import sys
from pathlib import Path

from data import Stream
from models.task import shown
from training import RunError, command
from training.parallel import Parallel
from training.ranks import Ranks
from training.run.launcher import Layout, launcher_precision
from training.validation import validate

from .jobs import open_trained, parser_for, split_overrides


def main() -> None:
    parser = parser_for("evaluate", __doc__)
    parser.add_argument(
        "model", help="an export, a run or checkpoint folder, a VLM's Hub name, or a tokenizer's .pt file"
    )
    parser.add_argument(
        "words", nargs="*", metavar="SOURCE | key=value", help="sources, and overrides such as eval.max_samples=500"
    )
    parser.add_argument(
        "--output", type=Path, default=Path("evaluation"), help="for metrics.json, predictions.jsonl and samples.png"
    )
    arguments = parser.parse_intermixed_args()
    paths, overrides = split_overrides(arguments.words)
    whole_set = ["eval.max_samples=null", f"eval.generate_samples={sys.maxsize}"]
    chosen = ["data.train=[]", f"data.val={json.dumps(paths)}"] if paths else []

    ranks = Ranks()
    with ranks.one_per_node_first():
        config, recipe, model = open_trained(arguments.model, [*whole_set, *chosen, *overrides], arguments.job)
        config.data.train = [source for source in config.data.train if source.holdout]
        stream = Stream(config.data, recipe, seed=config.seed, batch_size=1, rank=ranks.rank, world_size=ranks.size)
    if not stream.validates:
        raise RunError("name a source to evaluate on: this model's run had no validation data")
    precision = launcher_precision() or config.train.precision or "fp32"
    figures, records = validate(
        Parallel(model.requires_grad_(False), Layout(precision=precision), ranks), stream, config
    )
    ranks.close()
    if ranks.is_main:
        arguments.output.mkdir(parents=True, exist_ok=True)
        (arguments.output / "metrics.json").write_text(json.dumps(figures, indent=1) + "\n")
        if predictions := shown(records, "predictions"):
            lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in predictions)
            (arguments.output / "predictions.jsonl").write_text(lines, encoding="utf-8")
        if records[0]["shown"]:
            model.draw(records, arguments.output / "samples.png")
        print(json.dumps(figures, indent=1))
        print(f"saved in {arguments.output}", file=sys.stderr)


if __name__ == "__main__":
    command(main)
