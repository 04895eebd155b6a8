"""What the loop asks of a model and of a stream. `models/` and `data/` fit these without importing them."""

import hashlib
from collections.abc import Callable, Generator
from typing import Any, Protocol

import torch

# The loop reads `index`, `keys`, `sources` and `counts`. data/recipes/batch.py lists all the fields.
Batch = dict[str, Any]
# A `models.Task`. Its base class documents the methods that the loop calls.
Model = Any


class Term(Protocol):
    sum: torch.Tensor
    per: str
    weight: float
    per_sample: torch.Tensor | None
    in_total: bool
    is_metric: bool


class Stream(Protocol):
    validates: bool
    validation_sources: list[Any]  # each has a `name`

    def batches(self, pin_memory: bool = False) -> Generator[Batch, None, None]: ...

    def validation(self, batch_size: int, max_samples: int | None = None) -> Generator[Batch, None, None]: ...

    def state(self) -> dict[str, Any]: ...

    def merge(self, states: list[dict[str, Any]]) -> dict[str, Any]: ...

    def tallies(self) -> dict[str, int]: ...

    def batches_left(self, count: float, gather: Callable[[Any], list[Any]]) -> int: ...

    def activity(self) -> int: ...

    def waiting_for(self) -> str: ...

    def describe(self, samples: int) -> str: ...


def to_device(value: Any, device: torch.device) -> Any:
    """Moves the tensors in dicts, lists and tuples, as FSDP2 does. Other containers, such as a UserDict, stay put."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, dict):
        return {key: to_device(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(to_device(item, device) for item in value)
    return value


def seed_torch(*identity: object) -> None:
    """Seed from the run's seed and what identifies a batch, so that no random state needs saving."""
    digest = hashlib.blake2b("/".join(map(str, identity)).encode(errors="backslashreplace"), digest_size=7).digest()
    torch.manual_seed(int.from_bytes(digest, "big"))
