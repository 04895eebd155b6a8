"""The convolutional encoder and decoder. Parameter names are those of LlamaGen's checkpoints."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .settings import TokenizerConfig


def group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(math.gcd(32, channels), channels, eps=1e-6)


def _conv(channels: int, out: int) -> nn.Conv2d:
    return nn.Conv2d(channels, out, 3, padding=1)


def _match_channels(x: torch.Tensor, channels: int) -> torch.Tensor:
    """(B, C, H, W) to (B, channels, H, W) with no parameters: average neighbouring channels, or repeat them."""
    repeats = math.ceil(channels / x.shape[1])
    if repeats > 1:
        return x.repeat(1, repeats, 1, 1)[:, :channels]
    group = x.shape[1] // channels
    return x[:, : group * channels].unflatten(1, (channels, group)).mean(2)


class Residual(nn.Module):
    def __init__(self, channels: int, out: int, config: TokenizerConfig) -> None:
        super().__init__()
        self.norm1, self.conv1 = group_norm(channels), _conv(channels, out)
        self.norm2, self.conv2 = group_norm(out), _conv(out, out)
        self.nin_shortcut = nn.Conv2d(channels, out, 1) if channels != out else nn.Identity()
        self.recompute = config.activation_checkpointing

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        branch = (
            checkpoint(self._branch, x, use_reentrant=False) if self.recompute and self.training else self._branch(x)
        )
        return self.nin_shortcut(x) + branch

    def _branch(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv2(F.silu(self.norm2(self.conv1(F.silu(self.norm1(x))))))


class Attention(nn.Module):
    """One head over all positions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = group_norm(channels)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(channels, channels, 1) for _ in range(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norm(x)
        q, k, v = (layer(normed).flatten(2).mT[:, None].contiguous() for layer in (self.q, self.k, self.v))
        return x + self.proj_out(F.scaled_dot_product_attention(q, k, v)[:, 0].mT.reshape(x.shape))


class Down(nn.Module):
    def __init__(self, channels: int, shortcut: bool) -> None:
        super().__init__()
        self.conv, self.shortcut = nn.Conv2d(channels, channels, 3, stride=2), shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.conv(F.pad(x, (0, 1, 0, 1)))
        # At an unchanged width, a pixel unshuffle with its channels averaged is this pooling.
        return out + F.avg_pool2d(x, 2) if self.shortcut else out


class Up(nn.Module):
    def __init__(self, channels: int, shortcut: bool) -> None:
        super().__init__()
        self.conv, self.shortcut = _conv(channels, channels), shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.interpolate(x, scale_factor=2.0, mode="nearest")
        return self.conv(x) + x if self.shortcut else self.conv(x)


class Level(nn.Module):
    def __init__(self, channels: int, out: int, blocks: int, lowest: bool, config: TokenizerConfig) -> None:
        super().__init__()
        self.res = nn.ModuleList(Residual(out if index else channels, out, config) for index in range(blocks))
        self.attn = nn.ModuleList(Attention(out) for _ in range(blocks if lowest and config.attention else 0))
        self.downsample: nn.Module = nn.Identity()
        self.upsample: nn.Module = nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for index, block in enumerate(self.res):
            x = self.attn[index](block(x)) if self.attn else block(x)
        return self.upsample(self.downsample(x))


class Coder(nn.Module):
    """The encoder, (B, 3, H, W) to (B, latent_channels, h, w), or the decoder, which is its mirror."""

    def __init__(self, config: TokenizerConfig, decoder: bool) -> None:
        super().__init__()
        self.config, self.decoder = config, decoder
        widths = [config.width * multiplier for multiplier in config.multipliers]
        pixels, lowest, last = 3 * config.patch_size**2, widths[-1], len(widths) - 1
        widths = widths[::-1] if decoder else widths
        channels = lowest if decoder else config.width
        self.conv_in = _conv(config.latent_channels if decoder else pixels, channels)
        self.conv_blocks = nn.ModuleList()
        for index, width in enumerate(widths):
            level = Level(channels, width, config.blocks + decoder, index == (0 if decoder else last), config)
            if index < last and decoder:
                level.upsample = Up(width, config.shortcuts)
            elif index < last:
                level.downsample = Down(width, config.shortcuts)
            self.conv_blocks.append(level)
            channels = width
        between = Attention(lowest) if config.attention else nn.Identity()
        self.mid = nn.Sequential(Residual(lowest, lowest, config), between, Residual(lowest, lowest, config))
        self.norm_out = group_norm(channels)
        self.conv_out = _conv(channels, pixels if decoder else config.latent_channels)
        if config.shortcuts:
            # With the branches silent at first, training starts from a nearly linear autoencoder.
            for name, parameter in self.named_parameters():
                if any(layer in name for layer in ("conv2.", "proj_out.", "conv_out.", "upsample.")):
                    nn.init.zeros_(parameter)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.decoder:
            x = F.pixel_unshuffle(x, self.config.patch_size)
        x = self.conv_in(x.contiguous(memory_format=torch.channels_last))
        for stage in (self.mid, *self.conv_blocks) if self.decoder else (*self.conv_blocks, self.mid):
            x = stage(x)
        out = self.conv_out(F.silu(self.norm_out(x)))
        if self.config.shortcuts:  # also carries the brightness and contrast that the norm takes away
            out = out + _match_channels(x, out.shape[1])
        return F.pixel_shuffle(out, self.config.patch_size) if self.decoder else out
