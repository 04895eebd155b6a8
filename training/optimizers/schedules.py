"""The learning rate over a run. A schedule has no state, so an edit applies at once on resume."""

import math

from ..settings import OptimizerConfig


def schedule(config: OptimizerConfig, step: int, steps: int) -> float:
    """The share of the peak rate at `step` of `steps`, counted from 1."""
    warmup = config.warmup_steps if config.warmup_ratio is None else _share_of(steps, config.warmup_ratio)
    if step <= warmup:
        return step / warmup
    last_at_peak = max(warmup, steps - _share_of(steps, config.decay_ratio)) if config.schedule == "wsd" else warmup
    if config.schedule == "constant" or step <= last_at_peak:
        return 1.0
    progress = (step - last_at_peak - 1) / max(1, steps - last_at_peak)
    left = (1 + math.cos(math.pi * progress)) / 2 if config.schedule == "cosine" else 1 - progress
    return config.final_lr_ratio + (1 - config.final_lr_ratio) * left


def _share_of(steps: int, ratio: float) -> int:
    return math.ceil(round(steps * ratio, 6))  # 100 * 0.07 is a little over 7 in floats
