"""The parameter-free paths of `model.dar.shortcuts`. The published network has to learn all of this from data.

None of them changes the objective, the schedule or the sampler. `time` is (B, 1, 1, 1) throughout.
"""

import math

import torch
import torch.nn.functional as F

_DOUBT = 0.25  # how far a picture is taken to lie from the denoiser's drawing of it, in pixels of [-1, 1]


def position_sinusoids(rows: int, columns: int, width: int, device: torch.device) -> torch.Tensor:
    """Absolute positions, (rows * columns, width), with wavelengths from twice the picture down to two patches."""
    place = torch.arange(rows * columns, device=device)[:, None]
    frequencies = math.pi * torch.linspace(1, max(rows, columns), width // 4, device=device)
    angles = torch.cat([place // columns / rows * frequencies, place % columns / columns * frequencies], dim=1)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def low_frequencies(patches: torch.Tensor, rows: int, columns: int, count: int) -> torch.Tensor:
    """The first `count` terms of the cosine transform over the grid of patches, (B, count, width), for the queries."""
    place = torch.arange(rows * columns, device=patches.device)
    row, column = place // columns, place % columns
    lowest_first = (row.maximum(column) * (rows + columns) + row + column).argsort(stable=True)
    chosen = lowest_first[torch.arange(count, device=patches.device) % len(place), None]
    down = (math.pi * (row + 0.5) / rows * row[chosen]).cos()
    across = (math.pi * (column + 0.5) / columns * column[chosen]).cos()
    return 2 * F.normalize(down * across, dim=1).to(patches.dtype) @ patches


def visible_signal(noisy: torch.Tensor, time: torch.Tensor, data_std: float) -> torch.Tensor:
    """The best linear guess of the picture. As the denoiser's input, it hides the noise while that says nothing."""
    signal = time * data_std
    return noisy * signal / (signal**2 + (1 - time) ** 2)


def velocity_towards(drawing: torch.Tensor, noisy: torch.Tensor, time: torch.Tensor, data_std: float) -> torch.Tensor:
    """The exact velocity if pictures are Gaussian around `drawing`. So the noise need not pass through the network."""
    variance, rest = (_DOUBT * data_std) ** 2, 1 - time
    return (rest * data_std * drawing + (time * variance - rest) * noisy) / (time**2 * variance + rest**2)
