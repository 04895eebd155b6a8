"""Muon: momentum whose update of each weight matrix is made orthogonal, on one process, under DDP or under FSDP2.

It follows `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, so AdamW's rates and weight decay carry over.
It also takes convolutions and stacked experts, and the ranks share the work: each matrix is orthogonalised whole,
by one of them.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor

from ..parallel import whole
from .groups import Group

_NEWTON_SCHULZ_STEPS = 5
_COEFFICIENTS = 3.4445, -4.7750, 2.0315  # Keller Jordan's
_ADAMW_UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[Group], lr: float = 1e-3, weight_decay: float = 0.0, momentum: float = 0.95):
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        work = [(weight, group) for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        work.sort(key=lambda item: item[0].numel())  # so that the matrices of a round take equally long
        for start in range(0, len(work), size):
            self._round(work[start : start + size], rank, size)

    def _round(self, work: list[tuple[torch.Tensor, Group]], rank: int, size: int) -> None:
        """Rank `i` orthogonalises the update of `work[i]`, and sends it to the others."""
        dtype = torch.bfloat16 if work[0][0].is_cuda else torch.float32
        for owner, (weight, group) in enumerate(work):
            direction = whole(self._nesterov(weight, group["momentum"]).to(dtype))
            if owner == rank:
                mine = direction
        if rank < len(work):
            mine = orthogonalise(_as_matrices(mine)).reshape(mine.shape).contiguous()
        for owner, (weight, group) in enumerate(work):
            update = mine if owner == rank else torch.empty(weight.shape, dtype=dtype, device=weight.device)
            if size > 1:
                dist.broadcast(update, src=owner)
            rate = group["lr"] * _ADAMW_UPDATE_RMS * math.sqrt(max(_as_matrices(update).shape[1:]))
            if isinstance(weight, DTensor):
                update = distribute_tensor(update, weight.device_mesh, weight.placements, src_data_rank=None)
            weight.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-rate)

    def _nesterov(self, weight: Any, momentum: float) -> torch.Tensor:
        state = self.state[weight]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
        return weight.grad.lerp(state["momentum_buffer"], momentum)


def orthogonalise(matrices: torch.Tensor) -> torch.Tensor:
    """(N, rows, columns), with each matrix's singular values brought close to 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    a, b, c = _COEFFICIENTS
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _as_matrices(tensor: torch.Tensor) -> torch.Tensor:
    """Stacked experts are many matrices. A linear layer is one, and so is a convolution with its kernel flattened."""
    return tensor if tensor.ndim == 3 else tensor.flatten(1)[None]
