"""The transformer blocks of the D-AR tokenizer. Parameter names are those of its checkpoints."""

import math

import torch
import torch.nn.functional as F
from torch import nn

_BASE = 10_000  # of the rotary and the time frequencies


def normalize(x: torch.Tensor) -> torch.Tensor:
    """LayerNorm with no parameters."""
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


def rotary_table(rows: int, columns: int, head_dim: int, device: torch.device, unrotated: int = 0) -> torch.Tensor:
    """Cosines and sines, (2, rows * columns + unrotated, 1, head_dim). Half of a head turns with the row, half with
    the column. Both channels of a pair have the same angle, and the sine of the first is negated.
    """
    frequencies = _frequencies(head_dim // 4, device)
    place = torch.arange(rows * columns, device=device)[:, None]
    angles = torch.cat([place // columns * frequencies, place % columns * frequencies], dim=1)
    angles = F.pad(angles, (0, 0, 0, unrotated))
    cosines, sines = angles.cos().repeat_interleave(2, dim=1), torch.stack([-angles.sin(), angles.sin()], dim=2)
    return torch.stack([cosines, sines.flatten(1)])[:, :, None]


def rotate(x: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Turns adjacent pairs of the channels of (B, L, heads, head_dim)."""
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    swapped = torch.stack([second, first], dim=-1).flatten(-2)
    return (x * table[0] + swapped * table[1]).to(x.dtype)


def time_sinusoids(time: torch.Tensor, width: int) -> torch.Tensor:
    """(B,) in [0, 1] to (B, 1, width)."""
    angles = 1000 * time.float()[:, None, None] * _frequencies(width // 2, time.device)
    return torch.cat([angles.cos(), angles.sin()], dim=2)


def _frequencies(count: int, device: torch.device) -> torch.Tensor:
    return (torch.arange(count, device=device) * (-math.log(_BASE) / count)).exp()


def _linear(inputs: int, outputs: int, width: int) -> nn.Linear:
    """The published deviation of 0.02 at a block width of 768, and a larger one in narrower blocks."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=0.02 * math.sqrt(768 / width))
    nn.init.zeros_(layer.bias)
    return layer


def _two_layers(width: int) -> nn.Sequential:
    return nn.Sequential(_linear(width, width, width), nn.SiLU(), _linear(width, width, width))


class Attention(nn.Module):
    def __init__(self, width: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.q, self.k, self.v, self.proj = (_linear(width, width, width) for _ in range(4))
        self.q_norm, self.k_norm = nn.LayerNorm(head_dim, eps=1e-6), nn.LayerNorm(head_dim, eps=1e-6)

    def forward(
        self, x: torch.Tensor, rotary: torch.Tensor | None = None, *,
        context: torch.Tensor | None = None, mask: torch.Tensor | None = None, causal: bool = False,
    ) -> torch.Tensor:  # fmt: skip
        """`x` (B, L, width) attends to itself, or to `context`, whose keys are not rotated."""
        attended = x if context is None else context
        heads = (-1, self.head_dim)
        values = self.v(attended).unflatten(2, heads)
        queries = self.q_norm(self.q(x).unflatten(2, heads))
        keys = self.k_norm(self.k(attended).unflatten(2, heads))
        if rotary is not None:
            queries = rotate(queries, rotary)
            keys = rotate(keys, rotary) if context is None else keys
        queries, keys, values = (part.to(values.dtype).transpose(1, 2) for part in (queries, keys, values))
        mixed = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask, is_causal=causal)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = _linear(width, 4 * width, width), _linear(4 * width, width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc2(F.silu(self.fc1(x)))


class GatedBlock(nn.Module):
    """A pre-norm block whose branches are scaled by learned vectors. Without a mask it is causal."""

    def __init__(self, width: int, head_dim: int, shortcuts: bool) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width, eps=1e-6), Attention(width, head_dim)
        self.norm2, self.mlp = nn.LayerNorm(width, eps=1e-6), Mlp(width)
        self.gate1, self.gate2 = (nn.Parameter(torch.full((width,), float(shortcuts))) for _ in range(2))

    def forward(
        self, x: torch.Tensor, rotary: torch.Tensor | None = None, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        x = x + self.gate1 * self.attention(self.norm1(x), rotary, mask=mask, causal=mask is None)
        return x + self.gate2 * self.mlp(self.norm2(x))


class DenoiserBlock(nn.Module):
    """Each patch reads the conditions. What it reads, with the time, modulates its attention and its MLP (adaLN)."""

    def __init__(self, width: int, head_dim: int, shortcuts: bool) -> None:
        super().__init__()
        self.shortcuts = shortcuts
        self.time_embed = nn.ModuleDict({"mlp": _two_layers(width)})
        self.cond_embed = _two_layers(width)
        self.cross_attn, self.attention, self.mlp = Attention(width, head_dim), Attention(width, head_dim), Mlp(width)
        modulation = nn.Linear(width, 6 * width)
        nn.init.zeros_(modulation.weight)
        nn.init.zeros_(modulation.bias)
        if shortcuts:
            nn.init.ones_(modulation.bias.view(2, 3, width)[:, 2])  # the two gates
        self.adaLN_modulation = nn.Sequential(nn.SiLU(), modulation)

    def forward(
        self, x: torch.Tensor, conditions: torch.Tensor, time: torch.Tensor, rotary: torch.Tensor
    ) -> torch.Tensor:
        """`x` is (B, patches, width), `conditions` (B, tokens of a group, width) and `time` (B, 1, width)."""
        normed = normalize(x)
        read = self.cross_attn(normed, rotary, context=normalize(self.cond_embed(conditions)))
        modulation = self.adaLN_modulation(self.time_embed["mlp"](time) + read)
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = modulation.chunk(6, dim=2)
        if self.shortcuts:
            x = x + read
        x = x + gate * self.attention(normed * (1 + scale) + shift, rotary)
        return x + mlp_gate * self.mlp(normalize(x) * (1 + mlp_scale) + mlp_shift)
