"""Square crops for the image tokenizer."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import BadSample
from ..media.images import decode_pixels, image_of, resize, stack
from ..sample import Sample
from ..settings import DataConfig, Fraction, Positive, SourceConfig
from .base import Batch, Example, Recipe


@dataclass
class TokenizerSource(SourceConfig):
    flip: bool | None = None  # Overrides `data.flip`.
    min_crop: Fraction | None = None  # Overrides `data.min_crop`.


@dataclass
class TokenizerData(DataConfig):
    train: Sequence[TokenizerSource] = field(default_factory=list)
    val: Sequence[TokenizerSource] = field(default_factory=list)
    image_size: Positive = 256  # The side of the crop.
    flip: bool = True  # Mirror half of the training pictures.
    min_crop: Fraction = 1.0  # The smallest training crop, as a share of the short side.


class TokenizerRecipe(Recipe):
    """A batch has `images`, (B, 3, S, S) uint8."""

    def __init__(self, config: TokenizerData, downsampling: int, tokens: int | None = None) -> None:
        """`tokens` is the number of codes a picture, where they do not form a grid."""
        self.config, self.tokens = config, tokens or (config.image_size // downsampling) ** 2

    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        config, side = self.config.for_source(sample.config), self.config.image_size
        short = round(side / max(0.05, rng.uniform(config.min_crop, 1))) if train else side
        pixels, size = decode_pixels(image_of(sample), config.limits, short)
        if max(size) > 100 * min(size):
            raise BadSample("bad_aspect_ratio", f"the picture is {size[0]} x {size[1]}")
        width, height = (round(length * short / min(size)) for length in size)
        top, left = (rng.randint(0, spare) if train else spare // 2 for spare in (height - side, width - side))
        pixels = resize(pixels, height, width)[:, top : top + side, left : left + side]
        if train and config.flip and rng.random() < 0.5:
            pixels = pixels.flip(2)
        return [{"image": pixels, "size": size, "counts": {"tokens": self.tokens}}]

    def collate(self, examples: list[Example]) -> Batch:
        return {"images": stack([example["image"] for example in examples])}

    def preview(self, example: Example) -> dict[str, Any]:
        return {"pieces": [], "media": [{"kind": "image", "size": example["size"], "frames": example["image"][None]}]}
