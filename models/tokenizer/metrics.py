"""How close made pictures are to real ones: one by one (PSNR, SSIM), and as sets (Fréchet distances)."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from .perceptual import Backbone, Inception
from .settings import TokenizerMetrics

Features = dict[str, torch.Tensor]  # a figure's name, to the features of made and of real pictures, (2, B, D)


class FrechetDistances(nn.Module):
    """The distances that `metrics` asks for. Keep `features` of each validation batch, and `summarize` them."""

    def __init__(self, metrics: TokenizerMetrics, fid_name: str = "fid") -> None:
        super().__init__()
        self.inception = Inception(metrics.inception) if metrics.inception else None
        name = metrics.frechet_backbone
        self.backbone = Backbone(name, "metrics.frechet_backbone") if name else None
        self.fid_name, self.backbone_side = fid_name, metrics.frechet_image_size
        self.enabled = bool(self.inception or self.backbone)

    def features(self, made: torch.Tensor, real: torch.Tensor) -> Features:
        """On the host. They are computed in fp32, from pictures rounded to 8 bits as a file would hold them."""
        features = {}
        with torch.autocast(real.device.type, enabled=False):
            sides = [to_bytes(images) / 127.5 - 1 for images in (made, real)]
            if self.inception:
                features[self.fid_name] = [self.inception.features(images) for images in sides]
            if self.backbone:
                name = f"frechet_{self.backbone.name}"
                features[name] = [self.backbone.features(images, self.backbone_side) for images in sides]
        return {name: torch.stack(pair).cpu() for name, pair in features.items()}

    @staticmethod
    def summarize(batches: list[Features]) -> dict[str, float]:
        figures = {}
        for name in batches[0]:
            made, real = torch.cat([batch[name] for batch in batches], dim=1)
            figures[name] = frechet_distance(made, real) if len(made) > 1 else math.nan
        return figures


def frechet_distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """Between Gaussians fitted to two sets of features, each (N, D)."""
    ours, theirs = ours.double(), theirs.double()
    first, second = ours.T.cov(), theirs.T.cov()
    values, vectors = torch.linalg.eigh(first)
    root = vectors * values.clamp(min=0).sqrt()
    overlap = torch.linalg.eigvalsh(root.T @ second @ root).clamp(min=0).sqrt().sum()
    return float((ours.mean(0) - theirs.mean(0)).square().sum() + first.trace() + second.trace() - 2 * overlap)


def to_bytes(images: torch.Tensor) -> torch.Tensor:
    """From floats in [-1, 1] to uint8."""
    return ((images.float().clamp(-1, 1) + 1) * 127.5).round().byte()


def psnr(made: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """(B,), for pictures in [-1, 1]."""
    return 10 * torch.log10(4 / (made - real).square().mean((1, 2, 3)).clamp(min=1e-10))


def ssim(made: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """(B,), as scikit-image computes it by default: 7 x 7 windows that lie inside the picture, and sample
    covariances.
    """
    x, y, xx, yy, xy = (F.avg_pool2d(t, 7, stride=1) for t in (made, real, made * made, real * real, made * real))
    unbiased, c1, c2 = 49 / 48, (0.01 * 2) ** 2, (0.03 * 2) ** 2
    brightness = (2 * x * y + c1) / (x * x + y * y + c1)
    structure = (2 * unbiased * (xy - x * y) + c2) / (unbiased * (xx - x * x + yy - y * y) + c2)
    return (brightness * structure).mean((1, 2, 3))
