"""An optimizer setting either reaches the weights, or the launch says that it does not."""

import dataclasses
from typing import Any

from ..errors import RunError
from ..settings import OptimizerConfig


def idle_settings(config: OptimizerConfig, parts: set[str]) -> dict[str, str]:
    """The keys under `optimizer` that have no effect, with the reasons. `parts` are those with trainable weights."""
    idle = {}
    for part in sorted(config.part_lr.keys() - parts):
        if config.part_lr[part] is not None:
            hint = "; LoRA adapters train at part_lr.lora" if "lora" in parts else ""
            idle[f"part_lr.{part}"] = f"only {', '.join(sorted(parts))} can be trained in this model{hint}"
    if all(config.part_lr.get(part) is not None for part in parts):
        idle["lr"] = "every part has a rate of its own in optimizer.part_lr"
    if config.kind == "adamw":
        idle["momentum"] = "AdamW takes optimizer.betas"
    if config.warmup_ratio is not None:
        idle["warmup_steps"] = "optimizer.warmup_ratio takes its place"
    if config.schedule != "wsd":
        idle["decay_ratio"] = "it belongs to optimizer.schedule=wsd"
    if config.schedule == "constant":
        idle["final_lr_ratio"] = "a constant schedule does not decay"
    return idle


def check_edits(before: dict[str, Any], config: OptimizerConfig, parts: set[str]) -> None:
    """`before` is a checkpoint's `optimizer` section. Going back to a default is never refused."""
    defaults = _flat(dataclasses.asdict(OptimizerConfig()))
    old, new = defaults | _flat(before), _flat(dataclasses.asdict(config))
    if old["kind"] != new["kind"]:
        raise RunError(
            f"cannot resume with optimizer.kind: {old['kind']} -> {new['kind']}, because one optimizer's state is of "
            "no use to another. Undo the edit, or start from these weights with init_from and another output_dir"
        )
    for key, reason in idle_settings(config, parts).items():
        if new[key] not in (old.get(key), defaults.get(key)):
            raise RunError(f"the edit optimizer.{key}: {old.get(key)} -> {new[key]} would change nothing: {reason}")


def _flat(values: dict[str, Any]) -> dict[str, Any]:
    return values | {f"part_lr.{part}": rate for part, rate in values.get("part_lr", {}).items()}
