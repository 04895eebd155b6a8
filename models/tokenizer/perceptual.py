"""Frozen, pretrained networks that compare pictures. They are no part of the model, so no checkpoint holds them."""

import re
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from ..loading import from_pretrained
from ..task import ModelError


class Judge:
    """Pictures are (B, 3, H, W) in [-1, 1]. `name` says in the logs what was measured."""

    name: str
    network: Any

    def on(self, device: torch.device) -> Any:
        if next(self.network.parameters()).device != device:
            self.network.to(device)
        return self.network

    def distance(self, made: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        """(B,), with gradients to `made`."""
        raise NotImplementedError

    def features(self, images: torch.Tensor) -> torch.Tensor:
        """(B, D), for a Fréchet distance."""
        raise NotImplementedError


class Lpips(Judge):
    def __init__(self, name: str) -> None:
        from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

        try:
            metric = LearnedPerceptualImagePatchSimilarity(name.removeprefix("lpips_"))  # type: ignore[arg-type]
        except (OSError, ValueError) as error:
            raise ModelError(
                f"loss.perceptual: cannot load {name} ({error}). Put torchvision's weights for its trunk "
                "under TORCH_HOME, or name a Hub backbone such as microsoft/resnet-50"
            ) from None
        self.name, self.network = name, metric.net.eval().requires_grad_(False)

    def distance(self, made: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        return self.on(made.device)(made, real).flatten().float()


class Backbone(Judge):
    """Unit-length features of a Hub model at a few depths. Unlike LPIPS, nothing calibrates them to people."""

    def __init__(self, name: str, key: str) -> None:
        from transformers import AutoImageProcessor, AutoModel

        self.network = from_pretrained(AutoModel, name, key, dtype=torch.float32).eval().requires_grad_(False)
        processor = from_pretrained(AutoImageProcessor, name, key)
        self.statistics = torch.tensor([processor.image_mean, processor.image_std]).view(2, 3, 1, 1)
        self.name = re.sub(r"\W+", "_", Path(name).name.lower())
        self.is_transformer = hasattr(self.network.config, "patch_size")

    def distance(self, made: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        ours, theirs = (self._run(images, output_hidden_states=True).hidden_states[1:] for images in (made, real))
        depths, channels = range(len(ours) - 1, -1, -max(1, len(ours) // 4)), 2 if self.is_transformer else 1
        gaps = [
            F.normalize(ours[i].float(), dim=channels) - F.normalize(theirs[i].float(), dim=channels) for i in depths
        ]
        return torch.stack([gap.square().sum(channels).flatten(1).mean(1) for gap in gaps]).mean(0)

    def features(self, images: torch.Tensor) -> torch.Tensor:
        output = self._run(F.interpolate(images, (224, 224), mode="bicubic", antialias=True))
        return output.last_hidden_state[:, 0] if self.is_transformer else output.pooler_output.flatten(1)

    def _run(self, images: torch.Tensor, **options: bool) -> Any:
        if self.is_transformer:
            patch = self.network.config.patch_size
            images = F.interpolate(
                images, [max(1, round(side / patch)) * patch for side in images.shape[2:]], mode="bilinear"
            )
        if self.network.config.model_type == "vit":
            options["interpolate_pos_encoding"] = True
        mean, std = self.statistics = self.statistics.to(images.device)
        return self.on(images.device)(((images + 1) / 2 - mean) / std, **options)


class Inception(Judge):
    """The network of the standard FID."""

    name = "rfid"

    def __init__(self, weights: str) -> None:
        from torchmetrics.image.fid import NoTrainInceptionV3

        path = None if weights == "download" else str(Path(weights).expanduser())
        try:
            self.network = NoTrainInceptionV3("inception-v3-compat", ["2048"], path)
        except (OSError, RuntimeError) as error:
            raise ModelError(
                f"metrics.inception: cannot load {weights} ({error}); metrics.frechet_backbone needs only the Hub"
            ) from None

    def features(self, images: torch.Tensor) -> torch.Tensor:
        return self.on(images.device)(((images + 1) * 127.5).round().to(torch.uint8))


def perceptual_judge(name: str) -> Judge:
    return Lpips(name) if name.startswith("lpips") else Backbone(name, "loss.perceptual")


def frechet_distance(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """Between Gaussians fitted to two sets of features, each (N, D)."""
    ours, theirs = ours.double(), theirs.double()
    first, second = ours.T.cov(), theirs.T.cov()
    values, vectors = torch.linalg.eigh(first)
    root = vectors * values.clamp(min=0).sqrt()
    overlap = torch.linalg.eigvalsh(root.T @ second @ root).clamp(min=0).sqrt().sum()
    return float((ours.mean(0) - theirs.mean(0)).square().sum() + first.trace() + second.trace() - 2 * overlap)
