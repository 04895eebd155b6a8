"""Compare runs: the settings that differ, the last and best figures, and their curves in one picture.

It reads only each folder's records, so it loads no model, and takes the runs of any job.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models.directions import higher_is_better
from models.vlm.scores import CORPUS_SCORES, SCORES
from training import RunError, command
from training.run.curves import draw_curves, figure_names
from training.run.history import read_history
from training.run.records import read_lines
from training.run.trackers import flat_settings

from .jobs import parser_for

_ABSENT = "-"
_WIDEST_CELL = 60


@dataclass
class RunRecord:
    name: str
    settings: dict[str, Any]  # of its last launch, under flat keys
    edits: list[str]
    rows: list[dict[str, Any]]
    finished: bool


def parse_arguments() -> argparse.Namespace:
    parser = parser_for("compare", __doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run folders")
    parser.add_argument("--output", type=Path, default=Path("compare.png"), help="the picture (default: compare.png)")
    parser.add_argument("--json", action="store_true", help="print the comparison as JSON")
    arguments = parser.parse_intermixed_args()
    if arguments.output.suffix not in (".png", ".svg", ".pdf"):
        parser.error("--output must end in .png, .svg or .pdf")
    return arguments


def read_run(folder: Path) -> RunRecord:
    history = read_history(folder)
    if not history.launched or history.config is None:
        raise RunError(f"{folder} is not a run folder: it has no record of a launch")
    settings = flat_settings(
        {key: value for key, value in history.config.items() if key not in ("output_dir", "resume")}
    )
    edits: list[tuple[int, str]] = []
    for launch in read_lines(folder / "launches.jsonl"):
        # A launch that goes back to a checkpoint undoes the edits that were made from there on.
        edits = [(step, text) for step, text in edits if step < launch["step"]]
        edits += [(launch["step"], text) for text in launch["edits"]]
    texts = [f"after step {step}, {text}" for step, text in edits]
    return RunRecord(
        str(folder), settings, texts, read_lines(folder / "metrics.jsonl"), history.finished_step is not None
    )


def differing_settings(runs: list[RunRecord]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]


def summarise(run: RunRecord, key: str) -> dict[str, Any] | None:
    """The last value of a figure and, for a validation figure whose direction is known, its best."""
    points = [{"step": row["step"], "value": row[key]} for row in run.rows if key in row]
    if not points:
        return None
    finite = [point for point in points if point["value"] is not None]
    higher = _direction(run, key)
    choose = max if higher else min
    best = None if higher is None else choose(finite, key=lambda point: point["value"], default=None)
    return {"last": points[-1], "best": best}


def _direction(run: RunRecord, key: str) -> bool | None:
    """Whether higher is better. None for a training figure, which is one batch's, and for an unknown name."""
    if not key.startswith("val/"):
        return None
    if key == run.settings.get("checkpoint.best") and (mode := run.settings.get("checkpoint.best_mode")):
        return mode == "max"
    name = key.removeprefix("val/")
    return True if name in SCORES | CORPUS_SCORES else higher_is_better(name)


def compare(runs: list[RunRecord]) -> dict[str, Any]:
    names = figure_names([row for run in runs for row in run.rows])
    keys = ["loss", *(f"val/{name}" for name in names), "samples_per_s"]
    differing = differing_settings(runs)
    return {
        run.name: {
            "step": run.rows[-1]["step"] if run.rows else None,
            "finished": run.finished,
            "settings": {key: run.settings[key] for key in differing if key in run.settings},
            "edits": run.edits,
            "figures": {key: summary for key in keys if (summary := summarise(run, key))},
        }
        for run in runs
    }


def as_table(report: dict[str, Any]) -> str:
    runs = list(report.values())
    rows = [["", *report], ["step", *(_progress(run) for run in runs)]]
    for key in dict.fromkeys(key for run in runs for key in run["settings"]):
        rows.append([key, *(_setting(run["settings"][key]) if key in run["settings"] else _ABSENT for run in runs)])
    rows.append([""] * len(rows[0]))
    for key in dict.fromkeys(key for run in runs for key in run["figures"]):
        for which in ("last", "best"):
            points = [run["figures"].get(key, {}).get(which) for run in runs]
            if any(points):
                rows.append([f"{key}, {which}", *map(_point, points)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines += [f"{name} was edited {edit}" for name, run in report.items() for edit in run["edits"]]
    return "\n".join(lines)


def _progress(run: dict[str, Any]) -> str:
    step = _ABSENT if run["step"] is None else str(run["step"])
    return step if run["finished"] else f"{step} (unfinished)"


def _setting(value: Any) -> str:
    """Paths and prompts often share their start, so a long one keeps both ends."""
    text, half = json.dumps(value, ensure_ascii=False), _WIDEST_CELL // 2
    return text if len(text) <= _WIDEST_CELL else f"{text[: half - 3]}...{text[-half:]}"


def _point(point: dict[str, Any] | None) -> str:
    if point is None:
        return _ABSENT
    value = "not finite" if point["value"] is None else f"{point['value']:.4g}"
    return f"{value} at {point['step']}"


def main() -> None:
    arguments = parse_arguments()
    runs = [read_run(folder.expanduser()) for folder in dict.fromkeys(arguments.runs)]
    report = compare(runs)
    print(json.dumps(report, indent=1) if arguments.json else as_table(report))
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    if draw_curves({run.name: run.rows for run in runs}, arguments.output):
        print(f"drew the curves in {arguments.output}", file=sys.stderr)


if __name__ == "__main__":
    command(main)
