"""Cross-entropy and log-probabilities over a large vocabulary, a chunk of targets at a time. Sums are in fp32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def cross_entropy(
    hidden: torch.Tensor, labels: torch.Tensor, head: nn.Linear, chunk: int, softcap: float | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed loss of (N, width) states, and each target's loss without a gradient."""
    device, dtype = hidden.device.type, hidden.dtype
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    if head.bias is None and not softcap and dtype != torch.float16 and torch.is_grad_enabled():
        return _OnePass.apply(hidden, head.weight, labels, chunk, dtype)
    # In fp16 the gradient must wait for the loss scale.
    each = -log_probs(hidden, labels, head, chunk, softcap)
    return each.sum(), each.detach()


def logits_of(hidden: torch.Tensor, head: nn.Linear, softcap: float | None = None) -> torch.Tensor:
    """(N, width) to (N, vocabulary), in fp32."""
    logits = head(hidden).float()
    return softcap * (logits / softcap).tanh() if softcap else logits


def log_probs(
    hidden: torch.Tensor, labels: torch.Tensor, head: nn.Linear, chunk: int, softcap: float | None = None,
    temperature: float = 1.0,
) -> torch.Tensor:  # fmt: skip
    """Each label's log-probability, (N,), with a gradient. The backward pass computes each chunk's logits again."""

    def of_chunk(states: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        logits = logits_of(states, head, softcap)
        return -F.cross_entropy(logits if temperature == 1 else logits / temperature, wanted, reduction="none")

    if len(hidden) <= chunk:
        return of_chunk(hidden, labels)
    pairs = zip(hidden.split(chunk), labels.split(chunk), strict=True)
    return torch.cat([checkpoint(of_chunk, *pair, use_reentrant=False, preserve_rng_state=False) for pair in pairs])


class _OnePass(torch.autograd.Function):
    """Turns each chunk's logits into their gradient in place, so they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, chunk: int, dtype: torch.dtype
    ) -> Any:
        table, losses, to_hidden, to_weight = weight.to(dtype), [], [], None
        space = table.new_empty(min(chunk, len(hidden)), len(table))
        for states, wanted in zip(hidden.to(dtype).split(chunk), labels[:, None].split(chunk), strict=True):
            logits = torch.mm(states, table.T, out=space[: len(states)]).float()
            right = logits.gather(1, wanted)
            top = logits.amax(1, keepdim=True)
            total = logits.sub_(top).exp_().sum(1, keepdim=True)
            losses.append((total.log() + top - right)[:, 0])
            # This is the gradient times `total`. The division is cheaper on the narrow side of each product.
            slope = logits.scatter_add_(1, wanted, -total).to(dtype)
            to_hidden.append(slope @ table / total)
            if ctx.needs_input_grad[1]:
                shares = (states / total).to(dtype)
                if to_weight is None:
                    to_weight = (slope.T @ shares).float()
                elif dtype == torch.float32:
                    to_weight.addmm_(slope.T, shares)
                else:
                    to_weight += slope.T @ shares
        each = torch.cat(losses)
        ctx.gradients = torch.cat(to_hidden), to_weight
        ctx.mark_non_differentiable(each)
        return each.sum(), each

    @staticmethod
    def backward(ctx: Any, *outer: torch.Tensor) -> Any:
        (to_hidden, to_weight), ctx.gradients = ctx.gradients, None
        return to_hidden * outer[0], None if to_weight is None else to_weight.mul_(outer[0]), None, None, None
