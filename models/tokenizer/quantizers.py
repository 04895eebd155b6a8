"""Latents to codes. To add a quantizer, subclass `Quantizer` and list it in `QUANTIZERS` and the config.

All of them take fp32 latents of shape (..., dim), and are called with autocast off.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .settings import TokenizerConfig

_CHUNK = 1 << 24  # latent-code pairs scored at once
_MOST_REVIVED = 8192  # a step


class Quantizer(nn.Module):
    size: int
    dim: int

    def forward(self, latents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The continuous latents in the codes' own space, and the nearest code of each."""
        raise NotImplementedError

    def lookup(self, codes: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def distances(self, latents: torch.Tensor, codes: torch.Tensor) -> dict[str, torch.Tensor]:
        """The `commitment` and `codebook` errors that apply, each shaped like `latents`."""
        return {}

    def entropy(self, latents: torch.Tensor) -> torch.Tensor:
        """The mean entropy of a latent's soft choice, less the entropy of the mean choice. `latents` is (N, dim)."""
        raise NotImplementedError

    def nearest(self, latents: torch.Tensor, count: int) -> torch.Tensor:
        """The `count` codes nearest to each latent, (..., count)."""
        book = self.lookup(torch.arange(self.size, device=latents.device))
        lengths, count = book.square().sum(1), min(count, self.size)
        codes = [(2 * chunk @ book.T - lengths).topk(count).indices for chunk in self._chunks(latents)]
        return torch.cat(codes).view(*latents.shape[:-1], count)

    def observe(self, latents: torch.Tensor, codes: torch.Tensor) -> None:
        """Sees each training micro-batch."""

    def revive(self) -> torch.Tensor | None:
        """Runs after each step. Returns a mask of the codebook rows that it replaced."""
        return None

    def _chunks(self, latents: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return latents.reshape(-1, self.dim).split(max(1, _CHUNK // self.size))


class VectorQuantizer(Quantizer):
    """Unit-length codes in few dimensions. Unused codes restart at latents of the global batch."""

    idle: torch.Tensor

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.size, self.dim, self.patience = config.codebook_size, config.code_dim, config.revive_after
        self.embedding = nn.Embedding(self.size, self.dim)
        self.embedding.weight.data = F.normalize(self.embedding.weight.data, dim=-1)
        # Steps since each code was chosen. -1 marks one that still waits for its start from data.
        self.register_buffer("idle", torch.full((self.size,), -1))
        self._seen: list[tuple[torch.Tensor, torch.Tensor]] = []

    def forward(self, latents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        latents = F.normalize(latents, dim=-1)
        with torch.no_grad():
            book = F.normalize(self.embedding.weight, dim=-1)
            codes = torch.cat([(chunk @ book.T).argmax(1) for chunk in self._chunks(latents)])
        return latents, codes.view(latents.shape[:-1])

    def lookup(self, codes: torch.Tensor) -> torch.Tensor:
        return F.normalize(self.embedding(codes), dim=-1)

    def distances(self, latents: torch.Tensor, codes: torch.Tensor) -> dict[str, torch.Tensor]:
        chosen = self.lookup(codes)
        return {"commitment": (latents - chosen.detach()).square(), "codebook": (latents.detach() - chosen).square()}

    def entropy(self, latents: torch.Tensor) -> torch.Tensor:
        def sums(chunk: torch.Tensor, book: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            log_p = (200 * chunk @ book.T).log_softmax(1)  # squared distance at a temperature of 0.01
            return log_p.exp().sum(0), -(log_p.exp() * log_p).sum()

        book = F.normalize(self.embedding.weight, dim=-1)
        chunks = [checkpoint(sums, chunk, book, use_reentrant=False) for chunk in self._chunks(latents)]
        mean_choice, mean_entropy = (torch.stack(parts).sum(0) / len(latents) for parts in zip(*chunks, strict=True))
        return mean_entropy - _entropy(mean_choice)

    def observe(self, latents: torch.Tensor, codes: torch.Tensor) -> None:
        if self.patience and self.embedding.weight.requires_grad:
            # The lottery numbers follow the micro-batch's seed, so the winners are the same on any number of ranks.
            flat = latents.detach().reshape(-1, self.dim)
            self._seen.append((torch.cat([torch.rand_like(flat[:, :1]), flat], dim=1), codes.flatten()))

    @torch.no_grad()
    def revive(self) -> torch.Tensor | None:
        if not self._seen:
            return None
        pool, codes = (torch.cat(side) for side in zip(*self._seen, strict=True))
        self._seen = []
        used = torch.zeros_like(self.idle).index_fill_(0, codes, 1)
        pool = self._winners(pool)
        if dist.is_initialized():
            dist.all_reduce(used)
            pools = [torch.empty_like(pool) for _ in range(dist.get_world_size())]
            dist.all_gather(pools, pool)
            pool = self._winners(torch.cat(pools))
        idle = torch.where(self.idle < 0, -1, (self.idle + 1) * (used == 0))
        dead = (idle < 0) | (idle >= self.patience)
        place = dead.cumsum(0) - 1
        fresh = pool[place.clamp(0, len(pool) - 1), 1:]
        dead &= (place < len(pool)) & fresh.isfinite().all(1)
        self.idle.copy_(idle.masked_fill(dead, 0))
        weight: Any = self.embedding.weight
        mask = dead[:, None].expand_as(fresh).contiguous()
        if hasattr(weight, "device_mesh"):  # under FSDP each rank writes its own rows
            from torch.distributed.tensor import distribute_tensor

            mask, fresh = (
                distribute_tensor(t, weight.device_mesh, weight.placements, src_data_rank=None) for t in (mask, fresh)
            )
        weight.copy_(torch.where(mask, fresh, weight))
        return mask

    def _winners(self, pool: torch.Tensor) -> torch.Tensor:
        """Always as many rows, so that ranks with batches of different sizes can gather them. Spare ones hold NaN."""
        count = min(self.size, _MOST_REVIVED)
        pool = F.pad(pool, (0, 0, 0, max(0, count - len(pool))), value=math.nan)
        return pool[pool[:, 0].nan_to_num(-1).topk(count).indices]


class FiniteScalarQuantizer(Quantizer):
    """Each channel is squashed and rounded to a few evenly spaced values in [-1, 1]. Nothing is learned."""

    levels: torch.Tensor
    strides: torch.Tensor

    def __init__(self, config: TokenizerConfig, levels: list[int] | None = None) -> None:
        super().__init__()
        levels = levels or config.levels
        self.size, self.dim = math.prod(levels), len(levels)
        self.register_buffer("levels", torch.tensor(levels), persistent=False)
        self.register_buffer("strides", torch.tensor([1, *levels[:-1]]).cumprod(0), persistent=False)

    def forward(self, latents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        latents = latents.tanh()
        return latents, self._codes(latents)

    def lookup(self, codes: torch.Tensor) -> torch.Tensor:
        return (codes[..., None] // self.strides % self.levels) * 2 / (self.levels - 1) - 1

    def _codes(self, latents: torch.Tensor) -> torch.Tensor:
        digits = ((latents.nan_to_num().clamp(-1, 1) + 1) / 2 * (self.levels - 1)).round().long()
        return (digits * self.strides).sum(-1)


class LookupFreeQuantizer(FiniteScalarQuantizer):
    """A code is the signs of the channels."""

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__(config, [2] * int(math.log2(config.codebook_size)))

    def forward(self, latents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return latents, self._codes(latents)

    def distances(self, latents: torch.Tensor, codes: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"commitment": (latents - self.lookup(codes)).square()}

    def entropy(self, latents: torch.Tensor) -> torch.Tensor:
        on = torch.sigmoid(4 * latents)  # the softmax of the squared distances to +1 and -1
        bits = torch.stack([1 - on, on], dim=-1)  # (N, dim, 2)
        total = _entropy(bits) / len(latents)
        for group in bits.split(9, dim=1):  # the joint choice in groups of 512 codes, since all of them would not fit
            joint = group[:, 0]
            for bit in group.unbind(1)[1:]:
                joint = (joint[:, :, None] * bit[:, None]).flatten(1)
            total = total - _entropy(joint.mean(0))
        return total


def _entropy(p: torch.Tensor) -> torch.Tensor:
    return -(p * (p + 1e-10).log()).sum()


QUANTIZERS: dict[str, Any] = {"vq": VectorQuantizer, "fsq": FiniteScalarQuantizer, "lfq": LookupFreeQuantizer}
