"""What every tokenizer does, pixels to codes and back, and what an architecture has to supply for it."""

import hashlib
import json
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from .quantizers import QUANTIZERS, Quantizer
from .settings import TokenizerConfig


class Latents(NamedTuple):
    continuous: torch.Tensor  # (B, dim, h, w), before quantization
    quantized: torch.Tensor  # (B, dim, h, w); its gradient passes straight through to `continuous`
    codes: torch.Tensor  # (B, h, w)


class Reconstruction(NamedTuple):
    """The decoder's side of one training pass."""

    images: torch.Tensor  # (B, 3, H, W): what the perceptual network and the discriminator see
    error: torch.Tensor  # (B, ...): prediction less target, of which the loss takes the square or the size
    features: torch.Tensor | None = None  # (B, C, h, w): the input of the stage that was asked for
    token_weights: torch.Tensor | None = None  # (B, h, w): scales the codebook and commitment errors


class VisualTokenizer(nn.Module):
    """Images are (B, 3, H, W) in [-1, 1], with sides that are multiples of `config.downsampling`.

    Codes are (B, h, w), and (B, 1, N) where they form a sequence.
    """

    config_class = TokenizerConfig  # an architecture with settings of its own names a subclass
    error_name = "reconstruction"  # what the logs call the loss on `Reconstruction.error`
    encoder_modules: tuple[str, ...] = ("encoder",)  # the attributes in front of the quantizer
    quantize: Quantizer

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.config = config

    # An architecture sets `self.quantize = self.build_quantizer()`, and supplies these four.

    @staticmethod
    def side_multiple(config: TokenizerConfig) -> int:
        """The number that must divide the sides of a picture."""
        raise NotImplementedError

    def encode_features(self, images: torch.Tensor) -> torch.Tensor:
        """The quantizer's input, (B, quantize.dim, h, w)."""
        raise NotImplementedError

    def decode_latents(
        self, quantized: torch.Tensor, noise: torch.Tensor | None = None, steps: int | None = None
    ) -> torch.Tensor:
        """Images from (B, dim, h, w), not clamped."""
        raise NotImplementedError

    def blocks(self) -> list[nn.Module]:
        """The units that are sharded and compiled."""
        raise NotImplementedError

    # It overrides these where the defaults do not fit.

    @classmethod
    def grid(cls, config: TokenizerConfig, side: int) -> tuple[int, int]:
        """The rows and columns of codes for a square picture."""
        return side // cls.side_multiple(config), side // cls.side_multiple(config)

    def reconstruct(self, quantized: torch.Tensor, images: torch.Tensor, stage: int | None = None) -> Reconstruction:
        """The training pass. With `stage` it also returns that decoder stage's input, for alignment."""
        made = self.decode_latents(quantized).float()
        return Reconstruction(made, made - images)

    def previews(self, quantized: torch.Tensor, size: Sequence[int]) -> list[torch.Tensor]:
        """The pictures after each group of tokens. The last one is the full decode."""
        return [self.decode_latents(quantized)]

    def stage_widths(self) -> list[int]:
        """The channels that enter each decoder stage. An architecture with none cannot be aligned."""
        return []

    def default_stage(self) -> int:
        return 0

    def last_layer(self) -> torch.Tensor | None:
        """The weight at which the GAN's adaptive weight compares gradients."""
        return None

    def unshaped_settings(self) -> dict[str, object]:
        """The settings under `model` that change what the weights compute, and that their shapes do not show."""
        settings: dict[str, object] = {"architecture": self.config.architecture, "quantizer": self.config.quantizer}
        return settings | ({"levels": self.config.levels} if self.config.quantizer == "fsq" else {})

    # The same for all architectures

    def build_quantizer(self) -> Quantizer:
        return QUANTIZERS[self.config.quantizer](self.config)

    @property
    def codebook_size(self) -> int:
        return self.quantize.size

    @torch.no_grad()
    def encode(self, images: torch.Tensor) -> torch.Tensor:
        """Codes, (B, h, w)."""
        return self.latents(images).codes

    def decode(self, codes: torch.Tensor, noise: torch.Tensor | None = None, steps: int | None = None) -> torch.Tensor:
        """Images, clamped to [-1, 1].

        A diffusion decoder starts from `noise`, (B, 3, H, W), which it draws if none is given. After fewer `steps`
        than it has, or from a prefix of whole groups of codes, it gives a preview.
        """
        if codes.ndim != 3:
            raise ValueError(f"expected codes of shape (B, h, w) or (B, 1, N), not {tuple(codes.shape)}")
        return self.decode_latents(self.quantize.lookup(codes.long()).permute(0, 3, 1, 2), noise, steps).clamp(-1, 1)

    def latents(self, images: torch.Tensor) -> Latents:
        """The latents before and after quantization, with gradients."""
        factor = self.side_multiple(self.config)
        if images.ndim != 4 or not images.is_floating_point() or images.shape[2] % factor or images.shape[3] % factor:
            raise ValueError(
                f"expected floats of shape (B, 3, H, W) with sides divisible by {factor}, "
                f"not {images.dtype} {tuple(images.shape)}"
            )
        features = self.encode_features(images)
        with torch.autocast(images.device.type, enabled=False):
            continuous, codes = self.quantize(features.float().permute(0, 2, 3, 1))
            quantized = self.quantize.lookup(codes).detach() + (continuous - continuous.detach())
        return Latents(continuous.permute(0, 3, 1, 2), quantized.permute(0, 3, 1, 2), codes)

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, Latents]:
        latents = self.latents(images)
        return self.previews(latents.quantized, images.shape[2:])[-1], latents

    def part_of(self, parameter: str) -> str:
        module = parameter.partition(".")[0]
        if module == "quantize":
            return "quantizer"
        return "encoder" if module in self.encoder_modules else "decoder"

    def fingerprint(self) -> str:
        """Names what decides a picture's codes. It stays the same when only the decoder is trained further."""
        digest = hashlib.sha256(json.dumps(self.unshaped_settings(), sort_keys=True).encode())
        for name, parameter in sorted(self.named_parameters()):
            if self.part_of(name) != "decoder":
                digest.update(name.encode())
                digest.update(parameter.detach().float().cpu().contiguous().numpy().data)
        return digest.hexdigest()[:16]
