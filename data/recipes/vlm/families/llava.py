"""LLaVA-NeXT, LLaVA-OneVision and assembled models: a thumbnail, and tiles in the best of a list of grids."""

import math
from typing import Any

import torch

from ..settings import VLMData
from .stock import StockFamily


class LlavaTiles(StockFamily):
    @classmethod
    def claims(cls, processor: Any) -> bool:
        return hasattr(processor.image_processor, "image_grid_pinpoints")

    def set_budgets(self, config: VLMData) -> None:
        """Only the grids within the budget are left, or else the smallest."""
        image = self.processor.image_processor
        if config.max_pixels:
            fitting = [grid for grid in image.image_grid_pinpoints if math.prod(grid) <= config.max_pixels]
            image.image_grid_pinpoints = fitting or [min(image.image_grid_pinpoints, key=math.prod)]
        super().set_budgets(config)

    def fit_image(self, pixels: torch.Tensor, config: VLMData) -> torch.Tensor:
        if config.max_pixels == self.config.max_pixels:  # the grids keep the run's budget, but not a source's own
            return pixels
        return super().fit_image(pixels, config)
