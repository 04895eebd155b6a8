"""The tokenizer itself: pixels to codes and back."""

from typing import NamedTuple

import torch
from torch import nn

from .conv import Coder
from .quantizers import QUANTIZERS, Quantizer
from .settings import TokenizerConfig


class Latents(NamedTuple):
    continuous: torch.Tensor  # (B, dim, h, w), before quantization
    quantized: torch.Tensor  # (B, dim, h, w); its gradient passes straight through to `continuous`
    codes: torch.Tensor  # (B, h, w)


class VisualTokenizer(nn.Module):
    """Images are (B, 3, H, W) in [-1, 1], with sides that are multiples of `config.downsampling`."""

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Coder(config, decoder=False)
        self.decoder = Coder(config, decoder=True)
        self.quantize: Quantizer = QUANTIZERS[config.quantizer](config)
        self.quant_conv = nn.Conv2d(config.latent_channels, self.quantize.dim, 1)
        self.post_quant_conv = nn.Conv2d(self.quantize.dim, config.latent_channels, 1)

    @property
    def codebook_size(self) -> int:
        return self.quantize.size

    @torch.no_grad()
    def encode(self, images: torch.Tensor) -> torch.Tensor:
        """Codes, (B, h, w)."""
        return self.latents(images).codes

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """Images, clamped to [-1, 1]."""
        return self.decode_latents(self.quantize.lookup(codes.long()).permute(0, 3, 1, 2)).clamp(-1, 1)

    def latents(self, images: torch.Tensor) -> Latents:
        """The latents before and after quantization, with gradients."""
        factor = self.config.downsampling
        if images.ndim != 4 or not images.is_floating_point() or images.shape[2] % factor or images.shape[3] % factor:
            raise ValueError(
                f"expected floats of shape (B, 3, H, W) with sides divisible by {factor}, "
                f"not {images.dtype} {tuple(images.shape)}"
            )
        features = self.quant_conv(self.encoder(images))
        with torch.autocast(images.device.type, enabled=False):
            continuous, codes = self.quantize(features.float().permute(0, 2, 3, 1))
            quantized = self.quantize.lookup(codes).detach() + (continuous - continuous.detach())
        return Latents(continuous.permute(0, 3, 1, 2), quantized.permute(0, 3, 1, 2), codes)

    def decode_latents(self, quantized: torch.Tensor) -> torch.Tensor:
        """Images from (B, dim, h, w), not clamped."""
        return self.decoder(self.post_quant_conv(quantized.to(self.post_quant_conv.weight.dtype)))

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, Latents]:
        latents = self.latents(images)
        return self.decode_latents(latents.quantized), latents
