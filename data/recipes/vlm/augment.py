"""Optional augmentation. One draw serves all frames of a clip."""

import random
from collections.abc import Sequence

import torch


def augment(pixels: torch.Tensor, steps: Sequence[str], rng: random.Random) -> torch.Tensor:
    """(..., 3, H, W) uint8, to the same shape."""
    from torchvision.transforms import v2

    transforms = {
        "crop": v2.RandomResizedCrop(pixels.shape[-2:], (0.5, 1), _ratios(pixels), v2.InterpolationMode.BICUBIC),
        "flip": v2.RandomHorizontalFlip(),
        "randaugment": v2.RandAugment(),
    }
    with torch.random.fork_rng(devices=[]):  # torchvision draws from the global generator
        torch.default_generator.manual_seed(rng.getrandbits(63))
        return v2.Compose([transforms[step] for step in steps])(pixels)


def _ratios(pixels: torch.Tensor) -> tuple[float, float]:
    own = pixels.shape[-1] / pixels.shape[-2]
    return own * 3 / 4, own * 4 / 3
