"""Aligns a decoder's features with the patch tokens of a frozen vision transformer, as REPA, GigaTok and D-AR do."""

import torch
import torch.nn.functional as F
from torch import nn

from ..task import ModelError
from .network import VisualTokenizer
from .perceptual import Backbone
from .settings import AlignmentLoss


def load_teacher(config: AlignmentLoss) -> Backbone:
    teacher = Backbone(config.teacher, "loss.alignment.teacher")
    if not teacher.is_transformer:
        raise ModelError(f"loss.alignment.teacher: {config.teacher} has no patch tokens; name a model such as DINOv2")
    return teacher


class AlignmentHead(nn.Module):
    """Projects the input of one decoder stage to the teacher's width. It is trained, but not exported."""

    def __init__(self, config: AlignmentLoss, tokenizer: VisualTokenizer, teacher: Backbone) -> None:
        super().__init__()
        widths = tokenizer.stage_widths()
        self.stage = tokenizer.default_stage() if config.layer is None else config.layer
        if self.stage >= len(widths):
            raise ModelError(f"loss.alignment.layer is {self.stage}, and this decoder has {len(widths)} stages, from 0")
        self.layers = nn.Sequential(
            nn.Linear(widths[self.stage], config.width),
            nn.SiLU(),
            nn.Linear(config.width, config.width),
            nn.SiLU(),
            nn.Linear(config.width, teacher.network.config.hidden_size),
        )

    def forward(self, features: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The mean of 1 - cosine for each picture, (B,). Both are (B, C, h, w); the finer grid is pooled."""
        grid = (min(features.shape[2], targets.shape[2]), min(features.shape[3], targets.shape[3]))
        features, targets = (F.adaptive_avg_pool2d(side, grid).flatten(2).mT for side in (features, targets))
        return 1 - F.cosine_similarity(self.layers(features).float(), targets.float(), dim=2).mean(1)
