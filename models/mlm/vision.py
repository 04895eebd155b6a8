"""A picture to a sequence of features, through a stock ViT or a stock ResNet with a feature pyramid."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

PRESETS = {
    "imagenet": ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    "clip": ([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]),
    "half": ([0.5] * 3, [0.5] * 3),
}


def rotate(pixels: torch.Tensor, degrees: torch.Tensor) -> torch.Tensor:
    """Turn each square picture anticlockwise about its centre. The corners fill with zeros."""
    side = pixels.shape[-1]
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    line = ((torch.arange(side, device=pixels.device) + 0.5) * (2 / side) - 1)[None, :, None]
    across, down = line * torch.stack([cos, sin], 1)[:, None], line * torch.stack([-sin, cos], 1)[:, None]
    return F.grid_sample(pixels, across[:, None] + down[:, :, None], align_corners=False)


def normalise(images: torch.Tensor, angles: torch.Tensor | None, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    if angles is None:
        return images.float().sub_(mean).div_(std)
    pixels = images.new_empty(images.shape, dtype=torch.float32)
    size = 1 if images.is_cpu else len(images)  # one picture and its sampling grid fit in a CPU's cache
    for some, turns, out in zip(images.split(size), angles.split(size), pixels.split(size), strict=True):
        turned = rotate(some.to(torch.float32, memory_format=torch.contiguous_format), turns)
        torch.addcmul(-mean / std, turned, 1 / std, out=out)
    return pixels


class VisionEncoder(nn.Module):
    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, backbone: Any, width: int, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.backbone, self.statistics = backbone, (mean, std)
        self.is_resnet = backbone.config.model_type == "resnet"
        channels = backbone.config.hidden_sizes[-3:] if self.is_resnet else [backbone.config.hidden_size]
        self.laterals = nn.ModuleList(nn.Linear(count, width) for count in channels)
        self.norm = nn.LayerNorm(width)
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(3, 1, 1), persistent=False)

    def prepare(self, images: torch.Tensor, angles: torch.Tensor | None = None) -> torch.Tensor:
        """(B, 3, S, S) uint8 to what the backbone takes."""
        return normalise(images, angles, self.mean, self.std)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """(B, positions, width)."""
        if not self.is_resnet:
            return self.norm(self.laterals[0](self.backbone(pixels, interpolate_pos_encoding=True).last_hidden_state))
        maps = self.backbone(pixels, output_hidden_states=True).hidden_states[-len(self.laterals) :]
        # The levels meet at the middle one, a sixteenth of the picture in a ResNet-50.
        size = maps[len(maps) // 2].shape[-2:]
        levels = [
            F.adaptive_avg_pool2d(level, size) if level.shape[-1] > size[-1] else F.interpolate(level, size)
            for level in maps
        ]
        fused: Any = sum(lateral(level.flatten(2).mT) for lateral, level in zip(self.laterals, levels, strict=True))
        return self.norm(fused) + _positions(size[0], size[1], fused.shape[-1], fused.device)

    def train(self, mode: bool = True) -> "VisionEncoder":
        super().train(mode)
        if not any(parameter.requires_grad for parameter in self.backbone.parameters()):
            self.backbone.eval()  # frozen means its batch-norm statistics too
        return self


def _positions(height: int, width: int, channels: int, device: torch.device) -> torch.Tensor:
    """Sines and cosines of each cell's place as a share of the picture, so any size works.

    (height * width, channels).
    """
    rows, columns = torch.meshgrid(
        *((torch.arange(n, device=device) + 0.5) / n for n in (height, width)), indexing="ij"
    )
    frequencies = torch.pi * torch.logspace(0, 4, -(-channels // 4), base=2, device=device)
    angles = torch.cat([rows.reshape(-1, 1) * frequencies, columns.reshape(-1, 1) * frequencies], dim=1)
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :channels]
