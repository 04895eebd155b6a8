"""Draws the figures of `metrics.jsonl`, of one run or of several together."""

import math
from pathlib import Path
from typing import Any

from .records import replacing

Rows = list[dict[str, Any]]

# Bookkeeping, and figures that are given again for each source or part.
_COUNTERS = (
    "step", "samples", "skipped", "samples_per_s", "tokens_per_s", "step_seconds", "data_wait", "mfu",
    "rank_wait", "tflops_per_device", "peak_memory_gb", "loss_scale", "nonfinite_steps",
)  # fmt: skip
_GROUPS = ("source/", "lr/", "cut/", "skipped/")


def figure_names(rows: Rows) -> list[str]:
    """The figures that tell how a model does, without `val/`. The loss and its terms come first."""
    names = dict.fromkeys(key.removeprefix("val/") for row in rows for key in row)
    kept = [name for name in names if name not in _COUNTERS and not name.startswith(_GROUPS)]
    return sorted(kept, key=lambda name: (name != "loss", not name.startswith("loss/")))


def draw_curves(runs: dict[str, Rows], path: Path) -> bool:
    """A panel for each figure, with a line for training and dots for validation. False if there is none to draw."""
    from matplotlib.figure import Figure

    names = figure_names([row for rows in runs.values() for row in rows])
    if not names:
        return False
    columns = min(4, len(names))
    height = 2.7 * math.ceil(len(names) / columns)
    legend_height = 0.25 * len(runs) if len(runs) > 1 else 0
    figure = Figure(figsize=(3.6 * columns, height + legend_height))
    top = 1 - (0.35 + legend_height) / (height + legend_height)
    figure.subplots_adjust(left=0.2 / columns, right=0.98, bottom=0.5 / height, top=top, hspace=0.45, wspace=0.28)
    lines = {}
    for index, name in enumerate(names):
        axes = figure.add_subplot(math.ceil(len(names) / columns), columns, index + 1, xlabel="step")
        axes.set_title(name, parse_math=False)
        for number, (run, rows) in enumerate(runs.items()):
            for key, style in ((name, "-"), (f"val/{name}", "o--")):
                if points := [(row["step"], row[key]) for row in rows if row.get(key) is not None]:
                    colour = f"C{number}" if len(runs) > 1 or key == name else "C1"
                    label = "training" if key == name else "validation"
                    (lines[run],) = axes.plot(*zip(*points, strict=True), style, ms=3, color=colour, label=label)
        if index == 0 and len(runs) == 1 and axes.lines:
            axes.legend()
    if len(runs) > 1:
        figure.legend(lines.values(), [run.replace("$", r"\$") for run in lines], loc="upper center", frameon=False)
    with replacing(path) as partial:
        figure.savefig(partial, dpi=80, format=path.suffix[1:] or "png")
    return True
