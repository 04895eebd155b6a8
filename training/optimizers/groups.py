"""Which parameters train, and their groups: one for each part of the model and each role in it."""

import logging
import re
from typing import Any

from torch import nn

from ..errors import RunError
from ..protocols import Model
from ..settings import OptimizerConfig

log = logging.getLogger("triptych")

# A `torch.optim` parameter group with `params`, `lr` (the peak rate), `weight_decay`, `part` and `role`. The roles:
#   hidden     the weight of a linear layer, a convolution or stacked experts inside the network
#   embedding  every other matrix: embeddings, codebooks, heads, first and last convolutions
#   vector     biases and norms, which have no weight decay
Group = dict[str, Any]

_AT_AN_END = re.compile(r"embed|(^|[._])(heads?|classifier)\.")
_NARROW = 4  # a layer with so few inputs or outputs reads or writes pixels or scores


def freeze(model: Model, config: OptimizerConfig) -> set[str]:
    """A learning rate of zero freezes a part. Returns the parts that a rate can reach, frozen by it or not."""
    if hasattr(model, "_parts_with_rates"):  # a second call could not tell what the task froze from what a rate did
        return model._parts_with_rates
    for helper in model.helpers().values():
        helper.requires_grad_(False)
    _warn_of_unmarked_helpers(model)
    parts = set()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parts.add(model.part_of(name))
            parameter.requires_grad_(config.rate(model.part_of(name)) > 0)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise RunError("every part of the model is frozen: raise optimizer.lr or an optimizer.part_lr")
    model._parts_with_rates = parts
    return parts


def parameter_groups(model: Model, config: OptimizerConfig) -> list[Group]:
    hidden = _hidden_matrices(model)
    groups: dict[tuple[str, str], Group] = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        part = model.part_of(name)
        if parameter.ndim < 2 or name.endswith("bias"):
            role, decay = "vector", 0.0
        else:
            role, decay = "hidden" if parameter in hidden else "embedding", config.weight_decay
        empty = {"params": [], "lr": config.rate(part), "weight_decay": decay, "part": part, "role": role}
        groups.setdefault((part, role), empty)["params"].append(parameter)
    return list(groups.values())


def _hidden_matrices(model: Model) -> set[nn.Parameter]:
    heads = [module.get_output_embeddings() for module in model.modules() if hasattr(module, "get_output_embeddings")]
    inside: set[nn.Parameter] = set()
    outside: set[nn.Parameter] = set()
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            if _is_matrix_product(module, name, parameter) and module not in heads and not _AT_AN_END.search(name):
                inside.add(parameter)
            else:
                outside.add(parameter)
    return inside - outside  # a head that is tied to an embedding is in both


def _is_matrix_product(module: nn.Module, name: str, parameter: nn.Parameter) -> bool:
    if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d) and parameter.ndim >= 2:
        return min(parameter.shape[:2]) > _NARROW or ".lora_" in name
    return parameter.ndim == 3 and "experts." in name


def _warn_of_unmarked_helpers(model: Model) -> None:
    """Rates have frozen nothing yet, so a child with no trainable weight is one that the task froze by hand."""
    helpers = model.helpers().values()
    marked = {parameter for helper in helpers for parameter in helper.parameters()}
    for name, child in model.named_children():
        parameters = [parameter for parameter in child.parameters() if parameter not in marked]
        if parameters and not any(parameter.requires_grad for parameter in parameters):
            log.warning(
                "self.%s has no trainable weight, yet it runs in train mode and goes into checkpoints. "
                "If it is a teacher or another fixed network, write self.%s = frozen(...)",
                name,
                name,
            )
