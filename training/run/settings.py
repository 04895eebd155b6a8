"""The settings of a run folder: its checkpoints and its logs."""

from dataclasses import dataclass
from typing import Annotated, Literal

Positive = Annotated[int, (1, None)]
Count = Annotated[int, (0, None)]


@dataclass
class CheckpointConfig:
    every: Count = 1000  # Steps between saves; 0 saves only at the end and on a signal.
    keep: Positive = 2  # How many of the newest checkpoints stay.
    best: str | None = None  # Also keep the best checkpoint by this validation metric, such as `val/loss`.
    best_mode: Literal["min", "max"] = "min"  # Whether lower or higher is better.


@dataclass
class LogConfig:
    every: Positive = 10  # Steps between lines of `metrics.jsonl`.
    wandb: Literal["disabled", "offline", "online"] = "disabled"  # Only `online` asks for a login.
    project: str = "triptych"  # The wandb project.
