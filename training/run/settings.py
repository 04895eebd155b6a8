"""The settings of a run folder: its checkpoints and its logs."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

Positive = Annotated[int, (1, None)]
Count = Annotated[int, (0, None)]


@dataclass
class CheckpointConfig:
    every: Count = 1000  # Steps between saves; 0 saves only at the end and on a signal.
    keep: Positive = 2  # How many of the newest checkpoints stay.
    best: str | None = None  # Also keep the best checkpoint by this validation metric, such as `val/loss`.
    # Whether lower or higher is better. Null: as the task says of that metric.
    best_mode: Literal["min", "max"] | None = None
    background: bool = True  # Write while training goes on, from a copy of the state in host memory.
    frozen_weights: bool = False  # Also store the frozen weights that the base model could supply.


@dataclass
class LogConfig:
    every: Positive = 10  # Steps between lines of `metrics.jsonl`.
    wandb: Literal["disabled", "offline", "online"] = "disabled"  # Only `online` asks for a login.
    project: str = "triptych"  # The project of wandb and of the other trackers.
    trackers: list[str] = field(default_factory=list)  # Accelerate's trackers by name, such as `tensorboard`.
    # A device's peak in TFLOPS, for `mfu`. Null: known for common NVIDIA GPUs in 16 bits.
    peak_tflops: Annotated[float, (1e-9, None)] | None = None
    # Steps of which each process writes a profiler trace to `profile/`.
    profile: list[Positive] = field(default_factory=list)
