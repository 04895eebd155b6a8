"""LLaVA, and LLaVA-OneVision, which assembled models are too."""

import math
from typing import Any

import torch

from .base import Family


class Llava(Family):
    decoders = ("llama", "mistral", "qwen2", "qwen3")


class LlavaOneVision(Llava):
    def clip_features(self, model: Any, clip: torch.Tensor) -> list[torch.Tensor]:
        """A clip ends with a newline, which transformers 5.17 leaves to the caller."""
        parts = super().clip_features(model, clip)
        vision = model.config.vision_config
        tokens_a_frame = math.ceil(vision.image_size // vision.patch_size / 2) ** 2
        if len(parts[0]) == clip.shape[1] * tokens_a_frame:
            parts.append(model.base_model.image_newline[None].to(parts[0].dtype))
        return parts
