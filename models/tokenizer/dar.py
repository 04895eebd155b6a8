"""D-AR's sequential diffusion tokenizer (Gao and Shou, 2025). Parameter names are those of its checkpoints.

    picture -> encoder with causal queries -> N codes -> causal decoder -> N conditions
    noise -> denoiser, which reads one group of conditions in each stretch of the way -> picture

The first groups act at high noise, so they come to hold the layout, and the last ones the detail.
`progress` runs evenly from noise (0) to the picture (1) and chooses the group; the flow's `time` is a bent copy of it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .dar_shortcuts import low_frequencies, position_sinusoids, velocity_towards, visible_signal
from .network import Reconstruction, VisualTokenizer
from .settings import TokenizerConfig
from .transformer import DenoiserBlock, GatedBlock, normalize, rotary_table, time_sinusoids

_TABLE_ROWS, _QUERY_RANK = 1024, 8  # as stored, whatever the number of tokens
Progress = TypeVar("Progress", float, torch.Tensor)


def _run_block(block: nn.Module, config: TokenizerConfig, *inputs: torch.Tensor) -> torch.Tensor:
    if config.activation_checkpointing and block.training:
        return checkpoint(block, *inputs, use_reentrant=False)
    return block(*inputs)


def _pointwise(conv: nn.Conv2d, x: torch.Tensor) -> torch.Tensor:
    """A convolution whose kernel covers one patch, as the linear layer that it is, on (B, L, values of a patch)."""
    return F.linear(x, conv.weight.flatten(1), conv.bias)


def _patches(images: torch.Tensor, size: int) -> torch.Tensor:
    return F.pixel_unshuffle(images, size).flatten(2).mT


class Denoiser(nn.Module):
    """Predicts the velocity from noise towards the picture, on pixels."""

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.config, dar = config, config.dar
        width, pixels = dar.denoiser_width, 3 * dar.denoiser_patch_size**2
        self.cond_mlp = nn.Linear(dar.decoder_width, width)
        self.conv_in, self.conv_out = nn.Conv2d(pixels, width, 1), nn.Conv2d(width, pixels, 1)
        self.blocks = nn.ModuleList(
            DenoiserBlock(width, dar.head_dim, dar.shortcuts) for _ in range(dar.denoiser_layers)
        )
        nn.init.zeros_(self.conv_out.weight)
        nn.init.constant_(cast(torch.Tensor, self.conv_out.bias), dar.data_mean)

    def forward(
        self, noisy: torch.Tensor, time: torch.Tensor, conditions: torch.Tensor, stage: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The fp32 velocity, shaped like `noisy`, and the input of block `stage` as (B, width, rows, columns).

        `time` is (B, 1, 1, 1), and `conditions` is one group for each picture, (B, tokens of a group, width).
        """
        dar = self.config.dar
        grid = (noisy.shape[2] // dar.denoiser_patch_size, noisy.shape[3] // dar.denoiser_patch_size)
        pixels = visible_signal(noisy, time, dar.data_std) if dar.shortcuts else noisy
        x = _pointwise(self.conv_in, _patches(pixels, dar.denoiser_patch_size).to(self.conv_in.weight.dtype))
        if dar.shortcuts:
            x = x + position_sinusoids(*grid, dar.denoiser_width, x.device).to(x.dtype)
        conditions = normalize(self.cond_mlp(conditions))
        sinusoids = time_sinusoids(time.flatten(), dar.denoiser_width).to(x.dtype)
        rotary = rotary_table(*grid, dar.head_dim, noisy.device)
        features = None
        for index, block in enumerate(self.blocks):
            if index == stage:
                features = x.mT.unflatten(2, grid)
            x = _run_block(block, self.config, x, conditions, sinusoids, rotary)
        patches = _pointwise(self.conv_out, normalize(x)).mT.unflatten(2, grid)
        output = F.pixel_shuffle(patches, dar.denoiser_patch_size).float()
        return velocity_towards(output, noisy, time, dar.data_std) if dar.shortcuts else output, features


class DarTokenizer(VisualTokenizer):
    error_name = "flow"
    encoder_modules = ("patchify", "query_embedding", "query_linear", "encoder_layers", "quant_in_conv")

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__(config)
        dar = self.dar = config.dar
        self.group_size, self.steps = dar.tokens // dar.groups, dar.steps or dar.groups
        self.patchify = nn.Conv2d(3, dar.encoder_width, dar.encoder_patch_size, stride=dar.encoder_patch_size)
        self.query_embedding = nn.Embedding(_TABLE_ROWS, _QUERY_RANK)
        self.query_linear = nn.Linear(_QUERY_RANK, dar.encoder_width)
        self.encoder_layers = nn.ModuleList(
            GatedBlock(dar.encoder_width, dar.head_dim, dar.shortcuts) for _ in range(dar.encoder_layers)
        )
        self.quantize = self.build_quantizer()
        self.quant_in_conv = nn.Conv2d(dar.encoder_width, self.quantize.dim, 1, bias=False)
        self.quant_out_conv = nn.Conv2d(self.quantize.dim, dar.decoder_width, 1, bias=False)
        self.decoder_embedding = nn.Embedding(_TABLE_ROWS, dar.decoder_width)
        self.decoder_layers = nn.ModuleList(
            GatedBlock(dar.decoder_width, dar.head_dim, dar.shortcuts) for _ in range(dar.decoder_layers)
        )
        self.diff_decoder = nn.ModuleDict({"net": Denoiser(config)})
        nn.init.trunc_normal_(self.query_embedding.weight)
        nn.init.normal_(self.decoder_embedding.weight, std=0.02)

    @property
    def denoiser(self) -> Denoiser:
        return cast(Denoiser, self.diff_decoder["net"])

    # Pictures to codes

    def encode_features(self, images: torch.Tensor) -> torch.Tensor:
        size, tokens = self.dar.encoder_patch_size, self.dar.tokens
        grid = (images.shape[2] // size, images.shape[3] // size)
        patches = _pointwise(self.patchify, _patches(images, size))
        queries = self.query_linear(self.query_embedding.weight[:tokens]).expand(len(images), -1, -1)
        if self.dar.shortcuts:
            queries = queries + low_frequencies(patches, *grid, tokens)
            patches = patches + position_sinusoids(*grid, self.dar.encoder_width, images.device).to(patches.dtype)
        x = torch.cat([normalize(patches), queries], dim=1)
        rotary = rotary_table(*grid, self.dar.head_dim, x.device, tokens)
        place = torch.arange(x.shape[1], device=x.device)
        visible = (place < patches.shape[1]) | (place <= place[:, None])  # all patches, and the queries so far
        for block in self.encoder_layers:
            x = _run_block(block, self.config, x, rotary, visible)
        return _pointwise(self.quant_in_conv, normalize(x[:, -tokens:])).mT[:, :, None]

    # Codes to pictures

    def conditions(self, quantized: torch.Tensor) -> torch.Tensor:
        """(B, dim, 1, n) to (B, groups, tokens of a group, width). A prefix of the codes gives a prefix of these."""
        rows, count = quantized.shape[2:]
        if rows != 1 or not 0 < count <= self.dar.tokens or count % self.group_size:
            raise ValueError(
                f"expected codes of shape (B, 1, {self.dar.tokens}), or a prefix in whole groups of {self.group_size}, "
                f"not (B, {rows}, {count})"
            )
        x = _pointwise(self.quant_out_conv, quantized[:, :, 0].mT.to(self.quant_out_conv.weight.dtype))
        x = x + self.decoder_embedding.weight[:count]
        for block in self.decoder_layers:
            x = _run_block(block, self.config, x)
        return normalize(x).unflatten(1, (-1, self.group_size))

    def decode_latents(
        self, quantized: torch.Tensor, noise: torch.Tensor | None = None, steps: int | None = None
    ) -> torch.Tensor:
        conditions = self.conditions(quantized)
        possible = sum(group < conditions.shape[1] for group in self._step_groups())
        if steps is not None and not 1 <= steps <= possible:
            raise ValueError(f"steps must be from 1 to {possible} with {quantized.shape[3]} codes, not {steps}")
        if noise is None:
            side = self.config.image_size or 256
            noise = torch.randn(len(quantized), 3, side, side, device=quantized.device)
        if noise.ndim != 4 or noise.shape[:2] != (len(quantized), 3):
            raise ValueError(f"expected noise of shape ({len(quantized)}, 3, H, W), not {tuple(noise.shape)}")
        *_, picture = self._denoise(conditions, noise.to(quantized.device), steps or possible)
        return picture

    def previews(self, quantized: torch.Tensor, size: Sequence[int]) -> list[torch.Tensor]:
        noise = torch.randn(len(quantized), 3, *size, device=quantized.device)
        pictures = self._denoise(self.conditions(quantized), noise, self.steps)
        last_of_each_group = dict(zip(self._step_groups(), pictures, strict=True))
        return list(last_of_each_group.values())

    @torch.no_grad()
    def _denoise(self, conditions: torch.Tensor, noise: torch.Tensor, steps: int) -> Iterator[torch.Tensor]:
        """One Euler step, then second-order Adams-Bashforth steps. Yields where each would end if it were the last."""
        x, previous = noise.float(), None
        for step, group in enumerate(self._step_groups()[:steps]):
            time, next_time = self._time(step / self.steps), self._time((step + 1) / self.steps)
            times = torch.full((len(x), 1, 1, 1), time, device=x.device)
            velocity, _ = self.denoiser(x, times, conditions[:, group])
            direction = velocity if previous is None else 1.5 * velocity - 0.5 * previous
            yield (x + (1 - time) * direction) / self.dar.data_std
            x, previous = x + (next_time - time) * direction, velocity

    def _step_groups(self) -> list[int]:
        """The group that each denoising step reads."""
        groups = self.dar.groups
        return [min(groups - 1, math.floor(step / self.steps * groups + 0.5)) for step in range(self.steps)]

    def _time(self, progress: Progress) -> Progress:
        return progress / (progress + self.dar.time_shift * (1 - progress))

    # Training

    def reconstruct(self, quantized: torch.Tensor, images: torch.Tensor, stage: int | None = None) -> Reconstruction:
        """Flow matching at one random time for each picture, from the group that belongs to that time."""
        groups, scale, device = self.dar.groups, self.dar.data_std, images.device
        progress = torch.rand(len(images), device=device)
        noise = torch.randn(images.shape, device=device)
        group = (progress * groups + 0.5).long().clamp(max=groups - 1)
        time = self._time(progress).view(-1, 1, 1, 1)
        target = scale * images
        noisy = time * target + (1 - time) * noise
        conditions = self.conditions(quantized)[torch.arange(len(images), device=device), group]
        velocity, features = self.denoiser(noisy, time, conditions, stage)
        # Later tokens had no say, so they get no codebook loss. Dividing by the expected share of the others,
        # and not by this micro-batch's, keeps the loss a plain sum over pictures.
        had_a_say = torch.arange(self.dar.tokens, device=device) // self.group_size <= group[:, None, None]
        expected_share = (1 + (groups - 1) * (groups + 1) / (2 * groups)) / groups
        return Reconstruction(
            images=(noisy + (1 - time) * velocity) / scale,
            error=(velocity - (target - noise)) / scale,
            features=features,
            token_weights=had_a_say / expected_share,
        )

    @staticmethod
    def side_multiple(config: TokenizerConfig) -> int:
        return math.lcm(config.dar.encoder_patch_size, config.dar.denoiser_patch_size)

    @classmethod
    def grid(cls, config: TokenizerConfig, side: int) -> tuple[int, int]:
        return 1, config.dar.tokens

    def blocks(self) -> list[nn.Module]:
        return [*self.encoder_layers, *self.decoder_layers, *self.denoiser.blocks]

    def stage_widths(self) -> list[int]:
        return [self.dar.denoiser_width] * self.dar.denoiser_layers

    def default_stage(self) -> int:
        return 2 * self.dar.denoiser_layers // 3

    def last_layer(self) -> torch.Tensor:
        return self.denoiser.conv_out.weight

    def unshaped_settings(self) -> dict[str, object]:
        sizes = {"dar.tokens": self.dar.tokens, "dar.groups": self.dar.groups, "dar.shortcuts": self.dar.shortcuts}
        schedule = {"dar.data_std": float(self.dar.data_std), "dar.time_shift": float(self.dar.time_shift)}
        return super().unshaped_settings() | sizes | schedule
