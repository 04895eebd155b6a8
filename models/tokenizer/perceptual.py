"""Pretrained networks that compare pictures. A task holds them as `frozen` helpers, so no checkpoint has them.

Pictures are (B, 3, H, W) in [-1, 1]. A network's `name` says in the logs what was measured.
"""

import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ..loading import from_pretrained
from ..task import ModelError


class Lpips(nn.Module):
    def __init__(self, name: str) -> None:
        from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

        super().__init__()
        try:
            metric = LearnedPerceptualImagePatchSimilarity(name.removeprefix("lpips_"))  # type: ignore[arg-type]
        except (OSError, ValueError) as error:
            raise ModelError(
                f"loss.perceptual: cannot load {name} ({error}). Put torchvision's weights for its trunk "
                "under TORCH_HOME, or name a Hub backbone such as microsoft/resnet-50"
            ) from None
        self.name, self.network = name, metric.net

    def distance(self, made: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """(B,), with gradients to `made`."""
        return self.network(made, real).flatten().float()


class Backbone(nn.Module):
    """A vision model from the Hub, such as DINOv2 or a ResNet. `key` is the setting that named it."""

    statistics: torch.Tensor

    def __init__(self, name: str, key: str) -> None:
        from transformers import AutoImageProcessor, AutoModel

        super().__init__()
        self.network = from_pretrained(AutoModel, name, key, dtype=torch.float32)
        processor = from_pretrained(AutoImageProcessor, name, key)
        statistics = torch.tensor([processor.image_mean, processor.image_std]).view(2, 3, 1, 1)
        self.register_buffer("statistics", statistics, persistent=False)
        self.name = re.sub(r"\W+", "_", Path(name).name.lower())
        self.is_transformer = hasattr(self.network.config, "patch_size")

    def distance(self, made: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """(B,): between unit-length features at a few depths. Unlike LPIPS, nothing calibrates it to people."""
        ours, theirs = (self._run(images, output_hidden_states=True).hidden_states[1:] for images in (made, real))
        channels = 2 if self.is_transformer else 1
        distances = []
        for depth in range(len(ours) - 1, -1, -max(1, len(ours) // 4)):
            gap = F.normalize(ours[depth].float(), dim=channels) - F.normalize(theirs[depth].float(), dim=channels)
            distances.append(gap.square().sum(channels).flatten(1).mean(1))
        return torch.stack(distances).mean(0)

    def features(self, images: torch.Tensor, side: int = 224) -> torch.Tensor:
        """(B, D), for a Fréchet distance."""
        output = self._run(F.interpolate(images, (side, side), mode="bicubic", antialias=True))
        return output.last_hidden_state[:, 0] if self.is_transformer else output.pooler_output.flatten(1)

    def patch_tokens(self, images: torch.Tensor, side: int) -> torch.Tensor:
        """A transformer's last layer as (B, D, rows, columns), without its class and register tokens."""
        rows = max(1, round(side / self.network.config.patch_size))
        side = rows * self.network.config.patch_size
        output = self._run(F.interpolate(images, (side, side), mode="bicubic", antialias=True))
        return output.last_hidden_state[:, -rows * rows :].mT.unflatten(2, (rows, rows))

    def _run(self, images: torch.Tensor, **options: bool) -> Any:
        if self.is_transformer:
            patch = self.network.config.patch_size
            whole_patches = [max(1, round(side / patch)) * patch for side in images.shape[2:]]
            images = F.interpolate(images, whole_patches, mode="bilinear")
        if self.network.config.model_type == "vit":
            options["interpolate_pos_encoding"] = True
        mean, std = self.statistics
        return self.network(((images + 1) / 2 - mean) / std, **options)


class Inception(nn.Module):
    """The network of the standard FID, with its resize: TensorFlow 1's bilinear one, which does not antialias."""

    def __init__(self, weights: str) -> None:
        from torchmetrics.image.fid import NoTrainInceptionV3

        super().__init__()
        path = None if weights == "download" else str(Path(weights).expanduser())
        try:
            self.network = NoTrainInceptionV3("inception-v3-compat", ["2048"], path, antialias=False)
        except (OSError, RuntimeError) as error:
            raise ModelError(
                f"metrics.inception: cannot load {weights} ({error}); metrics.frechet_backbone needs only the Hub"
            ) from None

    def features(self, images: torch.Tensor) -> torch.Tensor:
        return self.network(((images + 1) * 127.5).round().to(torch.uint8))


def perceptual_network(name: str) -> Lpips | Backbone:
    return Lpips(name) if name.startswith("lpips") else Backbone(name, "loss.perceptual")
