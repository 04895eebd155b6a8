"""The choices of `optimizer.kind`. Each is one function from parameter groups to `torch.optim` optimizers."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch.optim import Optimizer

from ..errors import RunError
from ..settings import OptimizerConfig
from .groups import Group
from .muon import Muon

Builder = Callable[[list[Group], OptimizerConfig], Optimizer | list[Optimizer]]
B = TypeVar("B", bound=Builder)
KINDS: dict[str, Builder] = {}


def optimizer_kind(build: B) -> B:
    """Decorates a function, here or in a fork's file, so that `optimizer.kind` accepts the function's name."""
    KINDS[build.__name__] = build
    return build


@optimizer_kind
def adamw(groups: list[Group], config: OptimizerConfig) -> Optimizer:
    return torch.optim.AdamW(groups, betas=(config.betas[0], config.betas[1]), eps=config.eps, fused=True)


@optimizer_kind
def muon(groups: list[Group], config: OptimizerConfig) -> list[Optimizer]:
    hidden = [group for group in groups if group["role"] == "hidden"]
    others = [group for group in groups if group["role"] != "hidden"]
    optimizers: list[Optimizer] = []
    if hidden:
        optimizers.append(Muon(hidden, momentum=config.momentum))
    if others:
        optimizers.append(adamw(others, config))
    return optimizers


def check_kind(config: OptimizerConfig) -> None:
    """Only a launch needs the optimizer, so a tool can open a run whose kind it does not know."""
    if config.kind not in KINDS:
        raise RunError(
            f"optimizer.kind must be one of {', '.join(KINDS)}, not {config.kind!r}. "
            "A fork adds its own with @optimizer_kind"
        )


def build_optimizers(groups: list[Group], config: OptimizerConfig) -> list[Optimizer]:
    check_kind(config)
    wanted = [parameter for group in groups for parameter in group["params"]]
    built = KINDS[config.kind](groups, config)
    optimizers = built if isinstance(built, list) else [built]
    built_groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    given = [parameter for group in built_groups for parameter in group["params"]]
    if sorted(map(id, given)) != sorted(map(id, wanted)) or not all("part" in group for group in built_groups):
        raise RunError(
            f"optimizer.kind={config.kind} must hand each of its groups, with all its keys, to exactly one optimizer"
        )
    return optimizers
