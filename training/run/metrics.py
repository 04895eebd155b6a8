"""Where figures go: `metrics.jsonl`, the progress bar, `curves.png` and wandb."""

import json
import logging
import math
import sys
import uuid
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ..config import config_values
from .folder import Run
from .records import read_metrics, write_atomically

log = logging.getLogger("triptych")


class MetricsLog:
    """Lives on the main rank. Opening it drops the lines of steps that will be run again."""

    def __init__(self, run: Run, step: int, steps: int) -> None:
        self.folder = run.folder
        self.path = run.folder / "metrics.jsonl"
        self.rows = read_metrics(self.path, step if run.checkpoint else -1)
        self._rewrite()
        self.bar = tqdm(total=steps, initial=min(step, steps), unit="step", dynamic_ncols=True, disable=None)
        self.wandb = None if run.config.log.wandb == "disabled" else _start_wandb(run)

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
            with self.path.open("a") as file:
                file.write(json.dumps(self.rows[-1]) + "\n")
        self._show(step, values)
        if self.wandb:
            import wandb

            self.wandb.log({"step": step, **values, **({"samples": wandb.Image(str(picture))} if picture else {})})

    def draw_curves(self) -> None:
        from matplotlib.figure import Figure

        names = dict.fromkeys(key for row in self.rows for key in row)
        panels = [name for name in names if name.startswith(("loss", "val/", "grad_norm")) and name.count("/") < 2]
        panels = [name for name in panels if name not in ("val/loss", "val/samples", "val/skipped", "loss_scale")]
        panels = sorted(panels, key=lambda name: name != "loss")[:12]
        if not panels:
            return
        columns = min(4, len(panels))
        rows = math.ceil(len(panels) / columns)
        figure = Figure(figsize=(3.6 * columns, 2.7 * rows))
        figure.subplots_adjust(
            left=0.2 / columns, right=0.98, bottom=0.18 / rows, top=1 - 0.12 / rows, hspace=0.45, wspace=0.28
        )
        for index, panel in enumerate(panels):
            axes = figure.add_subplot(rows, columns, index + 1, title=panel, xlabel="step")
            for name in (panel, "val/loss") if panel == "loss" else (panel,):
                points = [(row["step"], row[name]) for row in self.rows if row.get(name) is not None]
                if points:
                    axes.plot(
                        *zip(*points, strict=True), marker="o" if name.startswith("val/") else None, ms=3, label=name
                    )
            if len(axes.lines) > 1:
                axes.legend()
        figure.savefig(self.folder / "curves.png", dpi=80)

    def close(self) -> None:
        self.bar.close()
        if self.wandb:
            self.wandb.finish()

    def _rewrite(self) -> None:
        write_atomically(self.path, "".join(json.dumps(row) + "\n" for row in self.rows))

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


def _start_wandb(run: Run) -> Any:
    import wandb

    id_file = run.folder / "wandb_id"
    if not id_file.exists():
        write_atomically(id_file, uuid.uuid4().hex[:12])
    mode = run.config.log.wandb
    tracker = wandb.init(
        project=run.config.log.project,
        name=run.folder.name,
        id=id_file.read_text(),
        resume="allow" if mode == "online" else None,
        mode=mode,
        dir=run.folder,
        config=config_values(run.config),
        # Its system metadata would hold the command line, and with it any token in an override.
        settings=wandb.Settings(x_disable_meta=True, console="off"),
    )
    # wandb drops a step below the last one it saw, so a resumed run plots against a field of its own.
    tracker.define_metric("*", step_metric="step")
    return tracker
