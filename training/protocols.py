"""What the loop asks of a model and of a stream. `models/` and `data/` fit these without importing them."""

from collections import UserDict
from collections.abc import Generator
from typing import Any, Protocol

import torch

# Tensors, plus `keys`, `sources` and `counts` ({unit: one number a sample}). What is under `host` stays on the CPU.
Batch = dict[str, Any]
# A `models.Task`. Its base class documents the methods that the loop calls.
Model = Any


class Term(Protocol):
    sum: torch.Tensor
    per: str
    weight: float
    per_sample: torch.Tensor | None
    in_total: bool


class Stream(Protocol):
    validates: bool

    def batches(self, pin_memory: bool = False) -> Generator[Batch, None, None]: ...

    def validation(self, batch_size: int, max_samples: int | None = None) -> Generator[Batch, None, None]: ...

    def state(self) -> dict[str, Any]: ...

    def tallies(self) -> dict[str, int]: ...

    def epoch_size(self) -> float: ...

    def describe(self, samples: int) -> str: ...


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, dict):
        # On a GPU, FSDP2 moves every tensor that it finds in dicts and lists. It does not look into a UserDict.
        return {key: UserDict(item) if key == "host" else to_device(item, device) for key, item in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], torch.Tensor | dict):
        return [to_device(item, device) for item in value]
    return value
