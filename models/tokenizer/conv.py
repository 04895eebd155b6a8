"""The convolutional tokenizer: a grid of codes. Parameter names are those of LlamaGen's checkpoints."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .network import Reconstruction, VisualTokenizer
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


def _middle(width: int, config: TokenizerConfig) -> nn.Sequential:
    between = Attention(width) if config.attention else nn.Identity()
    return nn.Sequential(Residual(width, width, config), between, Residual(width, width, config))


def _silence_branches(network: nn.Module) -> None:
    """With the branches silent at first, training starts from a nearly linear autoencoder."""
    for name, parameter in network.named_parameters():
        if any(layer in name for layer in ("conv2.", "proj_out.", "conv_out.", "upsample.")):
            nn.init.zeros_(parameter)


def _project(x: torch.Tensor, norm: nn.Module, conv: nn.Module, shortcut: bool) -> torch.Tensor:
    """A network's last layer. The shortcut carries the brightness and contrast that the norm takes away."""
    out = conv(F.silu(norm(x)))
    return out + _match_channels(x, out.shape[1]) if shortcut else out


class Encoder(nn.Module):
    """(B, 3, H, W) to (B, latent_channels, h, w)."""

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.config, channels = config, config.width
        self.conv_in = _conv(3 * config.patch_size**2, channels)
        self.conv_blocks = nn.ModuleList()
        for index, multiplier in enumerate(config.multipliers):
            width, lowest = config.width * multiplier, index == len(config.multipliers) - 1
            level = Level(channels, width, config.blocks, lowest, config)
            if not lowest:
                level.downsample = Down(width, config.shortcuts)
            self.conv_blocks.append(level)
            channels = width
        self.mid = _middle(channels, config)
        self.norm_out, self.conv_out = group_norm(channels), _conv(channels, config.latent_channels)
        if config.shortcuts:
            _silence_branches(self)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = F.pixel_unshuffle(images, self.config.patch_size)
        x = self.conv_in(x.contiguous(memory_format=torch.channels_last))
        for stage in (*self.conv_blocks, self.mid):
            x = stage(x)
        return _project(x, self.norm_out, self.conv_out, self.config.shortcuts)


class Decoder(nn.Module):
    """The encoder's mirror. Its stages are the middle and then the levels, from the lowest resolution up."""

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.config = config
        widths = [config.width * multiplier for multiplier in reversed(config.multipliers)]
        self.stage_widths = [widths[0], widths[0], *widths[:-1]]
        self.conv_in = _conv(config.latent_channels, widths[0])
        self.conv_blocks = nn.ModuleList()
        for index, (channels, width) in enumerate(zip(self.stage_widths[1:], widths, strict=True)):
            level = Level(channels, width, config.blocks + 1, index == 0, config)
            if index < len(widths) - 1:
                level.upsample = Up(width, config.shortcuts)
            self.conv_blocks.append(level)
        self.mid = _middle(widths[0], config)
        self.norm_out, self.conv_out = group_norm(widths[-1]), _conv(widths[-1], 3 * config.patch_size**2)
        if config.shortcuts:
            _silence_branches(self)

    def forward(self, latents: torch.Tensor, stage: int | None = None) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The images, and the input of `stage`."""
        x = self.conv_in(latents.contiguous(memory_format=torch.channels_last))
        features = None
        for index, layers in enumerate((self.mid, *self.conv_blocks)):
            if index == stage:
                features = x
            x = layers(x)
        patches = _project(x, self.norm_out, self.conv_out, self.config.shortcuts)
        return F.pixel_shuffle(patches, self.config.patch_size), features


class ConvTokenizer(VisualTokenizer):
    encoder_modules = ("encoder", "quant_conv")

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__(config)
        self.encoder, self.decoder = Encoder(config), Decoder(config)
        self.quantize = self.build_quantizer()
        self.quant_conv = nn.Conv2d(config.latent_channels, self.quantize.dim, 1)
        self.post_quant_conv = nn.Conv2d(self.quantize.dim, config.latent_channels, 1)

    @staticmethod
    def side_multiple(config: TokenizerConfig) -> int:
        return config.patch_size * 2 ** (len(config.multipliers) - 1)

    def encode_features(self, images: torch.Tensor) -> torch.Tensor:
        return self.quant_conv(self.encoder(images))

    def decode_latents(
        self, quantized: torch.Tensor, noise: torch.Tensor | None = None, steps: int | None = None
    ) -> torch.Tensor:
        if steps not in (None, 1):
            raise ValueError(f"the convolutional tokenizer decodes in one step, not {steps}")
        return self.decoder(self.post_quant_conv(quantized.to(self.post_quant_conv.weight.dtype)))[0]

    def reconstruct(self, quantized: torch.Tensor, images: torch.Tensor, stage: int | None = None) -> Reconstruction:
        made, features = self.decoder(self.post_quant_conv(quantized), stage)
        return Reconstruction(made.float(), made.float() - images, features)

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.modules() if isinstance(module, Residual | Attention)]

    def stage_widths(self) -> list[int]:
        return self.decoder.stage_widths

    def default_stage(self) -> int:
        return 1

    def last_layer(self) -> torch.Tensor:
        return self.decoder.conv_out.weight

    def unshaped_settings(self) -> dict[str, object]:
        return super().unshaped_settings() | {"shortcuts": self.config.shortcuts}
