"""Optional augmentation. One draw serves all frames of a clip, and boxes move with the pixels."""

import math
import random
from collections.abc import Sequence
from typing import Any

import torch

Boxes = list[list[float]]  # each is x1, y1, x2, y2 or x, y, as fractions of the picture


def augment(pixels: torch.Tensor, steps: Sequence[str], rng: random.Random, boxes: Boxes) -> tuple[torch.Tensor, Boxes]:
    """(..., 3, H, W) uint8, to the same shape."""
    from torchvision.transforms import v2

    with torch.random.fork_rng(devices=[]):  # torchvision draws from the global generator
        torch.default_generator.manual_seed(rng.getrandbits(63))
        for step in steps:
            if step == "crop":
                pixels, boxes = _crop(pixels, boxes)
            elif step == "flip" and torch.rand(1) < 0.5:
                pixels, boxes = pixels.flip(-1), [_mirrored(box) for box in boxes]
            elif step == "randaugment":
                pixels = (_colour_changes() if boxes else v2.RandAugment())(pixels)
    return pixels, boxes


def _crop(pixels: torch.Tensor, boxes: Boxes) -> tuple[torch.Tensor, Boxes]:
    """A random window of at least half the area. It grows to hold every box, so that the answer stays true."""
    from torchvision.transforms import v2

    height, width = pixels.shape[-2:]
    ratios = width / height * 3 / 4, width / height * 4 / 3
    top, left, rows, columns = v2.RandomResizedCrop.get_params(pixels, (0.5, 1), ratios)
    xs = [left, left + columns, *(x * width for box in boxes for x in box[::2])]
    ys = [top, top + rows, *(y * height for box in boxes for y in box[1::2])]
    left, top = math.floor(min(xs)), math.floor(min(ys))
    columns, rows = math.ceil(max(xs)) - left, math.ceil(max(ys)) - top
    cropped = v2.functional.resized_crop(
        pixels, top, left, rows, columns, [height, width], v2.InterpolationMode.BICUBIC
    )

    def moved(box: list[float]) -> list[float]:
        return [(v * height - top) / rows if i % 2 else (v * width - left) / columns for i, v in enumerate(box)]

    return cropped, [moved(box) for box in boxes]


def _mirrored(box: list[float]) -> list[float]:
    if len(box) == 2:
        return [1 - box[0], box[1]]
    return [1 - box[2], box[1], 1 - box[0], box[3]]


def _colour_changes() -> Any:
    """RandAugment without its shifts, shears and turns, which no upright box could follow."""
    from torchvision.transforms import v2

    one = v2.RandomChoice(
        [
            v2.Identity(),
            v2.ColorJitter(brightness=0.27),
            v2.ColorJitter(saturation=0.27),
            v2.ColorJitter(contrast=0.27),
            v2.RandomAdjustSharpness(1.27, p=1),
            v2.RandomPosterize(7, p=1),
            v2.RandomSolarize(178, p=1),
            v2.RandomAutocontrast(p=1),
            v2.RandomEqualize(p=1),
        ]
    )
    return v2.Compose([one, one])
