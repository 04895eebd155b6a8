"""SmolVLM and Idefics 3. They enlarge every picture to a grid of tiles, so their budget is a number of tiles."""

import math
from typing import Any

import torch

from ...batch import Shown
from ..settings import VLMData
from .stock import StockFamily


class SmolVLM(StockFamily):
    @classmethod
    def claims(cls, processor: Any) -> bool:
        return bool(getattr(processor.image_processor, "max_image_size", None))

    def set_budgets(self, config: VLMData) -> None:
        image = self.processor.image_processor
        if options := self.image_options(config):
            image.size = type(image.size)(**options["size"])
            image.do_image_splitting = options["do_image_splitting"]
        super().set_budgets(config)

    def image_options(self, config: VLMData) -> dict[str, Any]:
        if not config.max_pixels:
            return {}
        tile = self.processor.image_processor.max_image_size["longest_edge"]
        across = max(1, math.isqrt(config.max_pixels) // tile)
        return {"size": {"longest_edge": across * tile}, "do_image_splitting": across > 1}

    def fit_image(self, pixels: torch.Tensor, config: VLMData) -> torch.Tensor:
        return pixels  # the processor resizes it

    def least_tokens(self, shown: Shown) -> int:
        return len(shown["frames"]) * self.processor.image_seq_len
