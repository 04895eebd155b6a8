"""Small steps on a model's inputs that all families share."""

from typing import Any

import torch
import torch.nn.functional as F

Inputs = dict[str, Any]
TEXT, IMAGE, VIDEO = 0, 1, 2  # the kinds of token, numbered as in transformers' `mm_token_type_ids`


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to the device with no host-device synchronisation."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def device_of(model: Any) -> torch.device:
    return model.get_input_embeddings().weight.device


def token_kinds(config: Any, ids: torch.Tensor) -> torch.Tensor:
    return IMAGE * (ids == config.image_token_id) + VIDEO * (ids == getattr(config, "video_token_id", -1))


def places_of(config: Any, ids: torch.Tensor, kind: int) -> torch.Tensor:
    return (token_kinds(config, ids) == kind).nonzero()[:, 0]


def normalised(pixels: torch.Tensor, statistics: torch.Tensor, depth: int | None) -> torch.Tensor:
    """uint8 with colours third from last, to floats. With Qwen-VL's temporal `depth`, to its flat patches."""
    mean, deviation = statistics
    floats = pixels.to(torch.float32, memory_format=torch.contiguous_format)
    if depth:  # an image fills the depth by repeating
        floats = floats.expand(-1, -1, depth, -1)
    out = floats if floats.is_contiguous() else floats.new_empty(floats.shape)
    torch.addcmul(-mean / deviation, floats, 1 / deviation, out=out)
    return out.flatten(1) if depth else out


def merged(media: list[Inputs]) -> Inputs:
    """Join the samples' inputs. Processors pad tiles and images with zeros, after normalising."""
    joined = {}
    for name in dict.fromkeys(name for each in media for name in each):
        tensors = [each[name] for each in media if name in each]
        largest = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
        joined[name] = torch.cat([_padded_to(tensor, largest) for tensor in tensors])
    return joined


def _padded_to(tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
    gaps = []
    for size, full in zip(reversed(tensor.shape[1:]), reversed(shape), strict=True):
        gaps += [0, full - size]
    return F.pad(tensor, gaps) if any(gaps) else tensor
