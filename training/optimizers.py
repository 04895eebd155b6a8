"""From gradients to new weights: loss scaling, clipping, fused AdamW and the schedule.

Nothing here reads a value back from the device. A non-finite step is skipped inside the fused kernel.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from .errors import RunError
from .parallel import whole
from .protocols import Model
from .settings import OptimizerConfig

_INITIAL_SCALE, _GROWTH_INTERVAL = 2.0**14, 2000


def freeze(model: Model, config: OptimizerConfig) -> None:
    """A learning rate of zero freezes a part."""
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and config.rate(model.part_of(name)) == 0:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise RunError("every part of the model is frozen: raise optimizer.lr or an optimizer.part_lr")


def schedule(config: OptimizerConfig, step: int, steps: int) -> float:
    """The share of the peak rate at `step`, counted from 1. It has no state, so edits apply on resume."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    if config.schedule == "constant":
        return 1.0
    progress = (step - config.warmup_steps - 1) / max(1, steps - config.warmup_steps)
    left = 1 - progress if config.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.final_lr_ratio + (1 - config.final_lr_ratio) * left


class Optimizers:
    """One AdamW for the model and one for each adversary part, each clipped by itself."""

    def __init__(self, model: Model, config: OptimizerConfig, device: torch.device, fp16: bool) -> None:
        self.config, self.fp16 = config, fp16
        self.scale = torch.tensor(_INITIAL_SCALE if fp16 else 1.0, device=device)
        self.good_steps = torch.zeros((), dtype=torch.int32, device=device)
        self.skipped = torch.zeros(3, device=device)  # in all, in a row now, the longest row since the launch
        self.norms: dict[str, torch.Tensor] = {}
        self.names = {parameter: name for name, parameter in model.named_parameters() if parameter.requires_grad}
        groups: dict[str, dict[tuple[str, bool], list[nn.Parameter]]] = {}
        for parameter, name in self.names.items():
            part = model.part_of(name)
            network = groups.setdefault(part if part in model.adversaries else "", {})
            network.setdefault((part, parameter.ndim > 1 and not name.endswith("bias")), []).append(parameter)
        self.optimizers = {
            name: torch.optim.AdamW(
                [
                    {"params": parameters, "part": part, "weight_decay": config.weight_decay * decays}
                    for (part, decays), parameters in network.items()
                ],
                betas=(config.betas[0], config.betas[1]),
                eps=config.eps,
                fused=True,
            )
            for name, network in groups.items()
        }

    def step(self, share: float) -> None:
        """Update at `share` of the peak rates. Gradients are the same on all ranks, and so is a skip."""
        self.norms = {}
        for name, optimizer in self.optimizers.items():
            for group in optimizer.param_groups:
                group["lr"] = self.config.rate(group["part"]) * share
            grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            if grads:
                self.norms[name] = whole(nn.utils.get_total_norm(grads, foreach=True)) / self.scale
        bad = 1 - torch.stack([self.scale, *self.norms.values()]).isfinite().all().float()
        for name, norm in self.norms.items():
            excess = (norm / self.config.clip).clamp(min=1) if self.config.clip else 1
            fused: Any = self.optimizers[name]
            fused.grad_scale, fused.found_inf = self.scale * excess, bad  # the kernel divides as it reads
            fused.step()
            fused.zero_grad()
        in_a_row = (self.skipped[1] + 1) * bad
        self.skipped.copy_(torch.stack([self.skipped[0] + bad, in_a_row, self.skipped[2].maximum(in_a_row)]))
        if self.fp16:
            torch._amp_update_scale_(self.scale, self.good_steps, bad, 2.0, 0.5, _GROWTH_INTERVAL)

    def metrics(self) -> dict[str, float]:
        values = {f"grad_norm/{name}" if name else "grad_norm": norm.item() for name, norm in self.norms.items()}
        for optimizer in self.optimizers.values():
            values |= {f"lr/{group['part']}": group["lr"] for group in optimizer.param_groups}
        values["nonfinite_steps"] = int(self.skipped[0])
        return values | ({"loss_scale": self.scale.item()} if self.fp16 else {})

    def tensors(self, stored: Collection[str] = ()) -> dict[str, torch.Tensor]:
        """The state by parameter name, with room made for what `stored` holds. Settings are never part of it."""
        state = {"optimizer.skipped": self.skipped[:2]}
        if self.fp16:
            state |= {"scaler.scale": self.scale, "scaler.good_steps": self.good_steps}
        for optimizer in self.optimizers.values():
            for parameter in (p for group in optimizer.param_groups for p in group["params"]):
                prefix = f"optimizer.{self.names[parameter]}"
                if f"{prefix}.step" in stored:
                    optimizer.state[parameter] = {
                        "step": torch.zeros((), device=self.scale.device),
                        "exp_avg": torch.zeros_like(parameter),
                        "exp_avg_sq": torch.zeros_like(parameter),
                    }
                state |= {f"{prefix}.{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
        return state
