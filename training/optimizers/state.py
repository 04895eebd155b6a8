"""Any optimizer's state as tensors named `optimizer.PARAMETER.KEY`, and back. Settings are never part of it."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..errors import RunError

Load = Callable[[dict[str, torch.Tensor]], None]  # fills the tensors in place, from a checkpoint
Names = dict[Any, str]  # of parameters


def state_tensors(optimizer: Optimizer, names: Names) -> dict[str, torch.Tensor]:
    tensors = {}
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            name = f"optimizer.{names[parameter]}.{key}"
            if isinstance(value, torch.Tensor):
                tensors[name] = value
            elif isinstance(value, int | float):
                tensors[name] = torch.tensor(value, dtype=torch.float64)
            elif value is not None:
                raise RunError(f"a checkpoint holds tensors and numbers, and {name} is a {type(value).__name__}")
    return tensors


def restore_state(optimizer: Optimizer, names: Names, stored: Collection[str], load: Load) -> None:
    """A parameter that the checkpoint has no state for, such as a thawed one, starts fresh."""
    stored_keys = defaultdict(set)
    for name in stored:
        owner, _, key = name.rpartition(".")
        stored_keys[owner].add(key)
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if keys := stored_keys.get(f"optimizer.{names[parameter]}"):
            _make_room(optimizer, parameter)
            kept = {key for key, value in optimizer.state[parameter].items() if value is not None}
            if kept != keys:
                raise RunError(
                    f"the checkpoint holds {sorted(keys)} for {names[parameter]}, and {type(optimizer).__name__} keeps "
                    f"{sorted(kept)}. Undo the change of optimizer, or start from these weights with init_from"
                )
    tensors = {name: tensor for name, tensor in state_tensors(optimizer, names).items() if name in stored}
    if tensors:
        load(tensors)
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            name = f"optimizer.{names[parameter]}.{key}"
            if isinstance(value, int | float) and name in tensors:
                state[key] = type(value)(tensors[name].item())


def group_numbers(optimizer: Optimizer) -> list[dict[str, Any]]:
    """What an optimizer keeps in its groups, beside the rate. No checkpoint holds it, so it must not move."""
    return [
        {key: value for key, value in group.items() if key != "lr" and isinstance(value, int | float)}
        for group in optimizer.param_groups
    ]


@torch.no_grad()
def _make_room(optimizer: Optimizer, parameter: nn.Parameter) -> None:
    """Only a step shows the shapes, types and devices of an optimizer's state. Take one, and undo it."""
    weights = parameter.detach().clone()
    parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    parameter.grad = None
    parameter.copy_(weights)
