"""RobustTok's code perturbation: the decoder sometimes gets near misses, as it later will from a generator."""

import math

import torch

from .network import Latents
from .quantizers import Quantizer


def perturb(latents: Latents, quantizer: Quantizer, rate: float, neighbours: int) -> torch.Tensor:
    """`latents.quantized`, in which a share `rate` of the pictures has a random near code at every position."""
    count, device = len(latents.codes), latents.codes.device
    # A fixed number of candidates keeps the shapes known on the host, and spares the search for all other pictures.
    candidates = torch.randperm(count, device=device)[: math.ceil(rate * count)]
    chosen = torch.rand(len(candidates), 1, 1, 1, device=device) < rate * count / len(candidates)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        nearest = quantizer.nearest(latents.continuous[candidates].movedim(1, -1), neighbours)
        drawn = torch.randint(nearest.shape[-1], (*nearest.shape[:-1], 1), device=device)
        replaced = quantizer.lookup(nearest.gather(-1, drawn)[..., 0]).movedim(-1, 1)
        shift = (replaced - latents.quantized[candidates]) * chosen
    return latents.quantized.index_add(0, candidates, shift)
