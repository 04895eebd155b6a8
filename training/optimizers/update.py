"""One update for any optimizer: unscale, clip, skip if non-finite, step.

Fused Adam and AdamW do all of that inside their kernel, with no host-device synchronisation. For every other optimizer
the host reads one number a step, to learn whether the gradients are finite.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..errors import RunError
from ..parallel import local, whole
from ..protocols import Model
from ..settings import OptimizerConfig
from .groups import Group, parameter_groups
from .kinds import build_optimizers
from .state import Load, group_numbers, restore_state, state_tensors

_INITIAL_SCALE, _GROWTH_INTERVAL = 2.0**14, 2000


class SkippedSteps:
    """Counts of non-finite steps, kept on the device."""

    def __init__(self, device: torch.device) -> None:
        self.total = torch.zeros((), device=device)
        self.in_a_row = torch.zeros((), device=device)
        self.longest_row = torch.zeros((), device=device)  # since this launch

    def count(self, skipped: torch.Tensor) -> None:
        self.total = self.total + skipped
        self.in_a_row = (self.in_a_row + 1) * skipped
        self.longest_row = self.longest_row.maximum(self.in_a_row)


class Optimizers:
    """The optimizers of the model and those of each adversary part. Each of these networks is clipped by itself."""

    def __init__(self, model: Model, config: OptimizerConfig, device: torch.device, fp16: bool) -> None:
        self.config, self.fp16 = config, fp16
        self.scale = torch.full((), _INITIAL_SCALE if fp16 else 1.0, device=device)  # multiplies the loss
        self.good_steps = torch.zeros((), dtype=torch.int32, device=device)
        self.skipped = SkippedSteps(device)
        self.norms: dict[str, torch.Tensor] = {}
        self.names = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}
        groups: dict[str, list[Group]] = {}
        for group in parameter_groups(model, config):
            groups.setdefault(group["part"] if group["part"] in model.adversaries else "", []).append(group)
        self.networks = {name: build_optimizers(own, config) for name, own in groups.items()}
        self.optimizers = [optimizer for network in self.networks.values() for optimizer in network]
        # An optimizer's function may have given a group another rate than its part's.
        self._peak_rates = [(group, group["lr"]) for each in self.optimizers for group in each.param_groups]
        self._unchecked = {optimizer: group_numbers(optimizer) for optimizer in self.optimizers}
        self._share = 0.0

    def step(self, share: float) -> None:
        """Update at `share` of the peak rates. Gradient norms are the same on all ranks, and so is a skip."""
        self._share = share
        for group, peak in self._peak_rates:
            group["lr"] = peak * share
        self.norms = {}
        for name, network in self.networks.items():
            if gradients := [gradient for optimizer in network for gradient in _gradients(optimizer)]:
                self.norms[name] = whole(nn.utils.get_total_norm(gradients, foreach=True)) / self.scale
        non_finite = 1 - torch.stack([self.scale, *self.norms.values()]).isfinite().all().float()
        for name, norm in self.norms.items():
            excess = (norm / self.config.clip).clamp(min=1) if self.config.clip else 1
            for optimizer in self.networks[name]:
                self._update(optimizer, self.scale * excess, non_finite)
        self.skipped.count(non_finite)
        if self.fp16:
            torch._amp_update_scale_(self.scale, self.good_steps, non_finite, 2.0, 0.5, _GROWTH_INTERVAL)

    def _update(self, optimizer: Any, divisor: torch.Tensor, non_finite: torch.Tensor) -> None:
        if _is_fused_adam(optimizer):
            optimizer.grad_scale, optimizer.found_inf = divisor, non_finite  # the kernel divides as it reads
            optimizer.step()
        elif (gradients := _gradients(optimizer)) and not non_finite.item():
            torch._foreach_div_([local(gradient) for gradient in gradients], divisor)
            optimizer.step()
            if optimizer in self._unchecked:
                self._check_resumable(optimizer)
        optimizer.zero_grad()

    def _check_resumable(self, optimizer: Optimizer) -> None:
        """After the first update, so that no run learns at its first save that its state cannot be stored."""
        state_tensors(optimizer, self.names)
        if group_numbers(optimizer) != self._unchecked.pop(optimizer):
            raise RunError(
                f"{type(optimizer).__name__} keeps state in its parameter groups, which a resume would lose: "
                "make it keep that in `self.state[parameter]`"
            )

    def metrics(self) -> dict[str, float]:
        values = {f"grad_norm/{name}" if name else "grad_norm": norm.item() for name, norm in self.norms.items()}
        for group, _ in self._peak_rates:
            values[f"lr/{group['part']}"] = self.config.rate(group["part"]) * self._share
        values["nonfinite_steps"] = int(self.skipped.total)
        if self.fp16:
            values["loss_scale"] = self.scale.item()
        return values

    def tensors(self) -> dict[str, torch.Tensor]:
        tensors = self._counters()
        for optimizer in self.optimizers:
            tensors |= state_tensors(optimizer, self.names)
        return tensors

    def restore(self, stored: Collection[str], load: Load) -> None:
        """`stored` names a checkpoint's tensors. What it lacks, such as a loss scale, starts fresh."""
        counters = self._counters()
        load({name: tensor for name, tensor in counters.items() if name in stored})
        self.skipped.total, self.skipped.in_a_row = counters["optimizer.skipped"]
        for optimizer in self.optimizers:
            restore_state(optimizer, self.names, stored, load)

    def _counters(self) -> dict[str, torch.Tensor]:
        counters = {"optimizer.skipped": torch.stack([self.skipped.total, self.skipped.in_a_row])}
        if self.fp16:
            counters |= {"scaler.scale": self.scale, "scaler.good_steps": self.good_steps}
        return counters


def _gradients(optimizer: Optimizer) -> list[torch.Tensor]:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _is_fused_adam(optimizer: Optimizer) -> bool:
    """Fused SGD takes the same two tensors, but a skipped first step leaves its momentum uninitialised."""
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return is_adam and all(group["fused"] for group in optimizer.param_groups)
