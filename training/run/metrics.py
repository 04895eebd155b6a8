"""Where figures go: `metrics.jsonl`, the progress bar, `curves.png` and the trackers."""

import logging
import math
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..config import config_values
from .curves import draw_curves
from .folder import Run
from .records import append_line, json_lines, read_lines, write_atomically, writing
from .trackers import Trackers

log = logging.getLogger("triptych")


class MetricsLog:
    """Lives on the main rank. Opening it moves the lines of steps that will be run again to `replaced/`."""

    def __init__(self, run: Run, step: int, steps: int) -> None:
        self.folder = run.folder
        self.path = run.folder / "metrics.jsonl"
        first_step = step + 1 if run.checkpoint else 0
        rows = read_lines(self.path)
        self.rows = [row for row in rows if row["step"] < first_step]
        self._keep_replaced([row for row in rows if row["step"] >= first_step])
        self._rewrite()
        self.bar = tqdm(total=steps, initial=min(step, steps), unit="step", dynamic_ncols=True, disable=None)
        with writing(self.folder):
            self.trackers = Trackers(run.config.log, run.folder, config_values(run.config), first_step)

    def validated(self, step: int) -> bool:
        return bool(self.rows) and self.rows[-1]["step"] == step and "val/loss" in self.rows[-1]

    def write(self, step: int, values: dict[str, Any], picture: Path | None = None) -> None:
        """Figures for one step share one line. JSON has no NaN, so those become null."""
        values = {key: value if math.isfinite(value) else None for key, value in values.items()}
        if self.rows and self.rows[-1]["step"] == step:
            self.rows[-1] |= values
            self._rewrite()
        else:
            self.rows.append({"step": step, **values})
            append_line(self.path, self.rows[-1])
        self._show(step, values)
        with writing(self.folder):
            self.trackers.log(step, values, picture if picture and picture.exists() else None)

    def draw_curves(self) -> None:
        draw_curves({self.folder.name: self.rows}, self.folder / "curves.png")

    def close(self) -> None:
        self.bar.close()
        with writing(self.folder):
            self.trackers.close()

    def _rewrite(self) -> None:
        write_atomically(self.path, json_lines(self.rows))

    def _keep_replaced(self, rows: list[dict[str, Any]]) -> None:
        if rows:
            path = self.folder / "replaced" / "metrics.jsonl"
            with writing(path):
                path.parent.mkdir(exist_ok=True)
            write_atomically(path, json_lines(read_lines(path) + rows))

    def _show(self, step: int, values: dict[str, Any]) -> None:
        shown = {key: math.nan if value is None else value for key, value in values.items()}
        if "loss" not in shown:
            figures = ", ".join(f"{key} {value:.4g}" for key, value in shown.items())
            self.bar.write(f"step {step}: {figures}", file=sys.stderr)
            return
        status = f"loss {shown['loss']:.4f}, {shown['samples_per_s']:.1f} samples/s"
        status += f", {shown['tokens_per_s']:.0f} tokens/s, data wait {shown['data_wait']:.0%}"
        self.bar.set_postfix_str(status, refresh=False)
        if self.bar.disable:  # a log file gets lines instead of a bar
            left = tqdm.format_interval(max(0, self.bar.total - step) * shown["step_seconds"])
            log.info("step %d/%d: %s, %s left", step, self.bar.total, status, left)
