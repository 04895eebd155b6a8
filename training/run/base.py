"""The frozen weights that a checkpoint leaves out, because the pretrained base model supplies them.

The checkpoint keeps a fingerprint of each, and the commit of each Hub model, so that another base is refused.
"""

import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..errors import RunError
from ..parallel import local
from ..ranks import Ranks

Tensors = dict[str, torch.Tensor]
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Base:
    """The `base` entry of `state.json`. Format 1 has none."""

    revisions: dict[str, str] = field(default_factory=dict)  # Hub name -> commit
    fingerprints: dict[str, dict[str, int]] = field(default_factory=dict)  # Hub name or folder -> tensor -> CRC

    @property
    def left_out(self) -> set[str]:
        return {key for weights in self.fingerprints.values() for key in weights}

    def without(self, keys: Collection[str]) -> "Base":
        kept = {
            origin: {key: value for key, value in weights.items() if key not in keys}
            for origin, weights in self.fingerprints.items()
        }
        return Base(self.revisions, {origin: weights for origin, weights in kept.items() if weights})

    def check(self, found: dict[str, int], checkpoint: Path) -> None:
        """`found` has the fingerprints of a model that was just built."""
        for origin, weights in self.fingerprints.items():
            if others := [key for key, value in weights.items() if found.get(key, value) != value]:
                revision = f" at revision {self.revisions[origin]}" if origin in self.revisions else ""
                raise RunError(
                    f"{checkpoint} leaves out the frozen weights of its base model, {origin}{revision}, and the model "
                    f"that was loaded is another: {len(others)} of {len(weights)} weights differ, such as "
                    f"{others[0]}. Put that base model back, or use the run's export"
                )


class LeftOut:
    """What a launch's checkpoints leave out. A task may write to a frozen weight, which is stored from then on."""

    def __init__(self, base: Base, tensors: Tensors, ranks: Ranks) -> None:
        self.base, self.ranks = base, ranks
        self._at_launch = {key: (tensors[key]._version, _sample(tensors[key]).clone()) for key in base.left_out}

    def remove_from(self, tensors: Tensors) -> tuple[Tensors, dict[str, Any]]:
        """The tensors to store, and the `base` entry for the others. All ranks call this."""
        written = {key for key in self.base.left_out if self._was_written(key, tensors[key])}
        self.base = self.base.without(set().union(*self.ranks.gather(written)))
        left_out = self.base.left_out
        return {key: tensor for key, tensor in tensors.items() if key not in left_out}, asdict(self.base)

    def _was_written(self, key: str, tensor: torch.Tensor) -> bool:
        writes, sample = self._at_launch[key]
        return tensor._version != writes or not torch.equal(sample, _sample(tensor))


def fingerprints(tensors: Tensors, ranks: Ranks | None = None) -> dict[str, int]:
    """Of whole tensors. The ranks share the reading."""
    keys = sorted(tensors)[ranks.rank :: ranks.size] if ranks else sorted(tensors)
    with ThreadPoolExecutor(4) as pool:
        mine = dict(zip(keys, pool.map(fingerprint, [tensors[key] for key in keys]), strict=True))
    return {key: value for share in (ranks.gather(mine) if ranks else [mine]) for key, value in share.items()}


def fingerprint(tensor: torch.Tensor) -> int:
    """The CRC-32 of the values in fp32, so that it does not depend on the type in which they were loaded."""
    value = 0
    for piece in tensor.detach().flatten().split(_VALUES_AT_ONCE):
        value = zlib.crc32(piece.float().cpu().contiguous().numpy().data, value)
    return value


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    values = local(tensor.detach()).flatten()
    return values[:: max(1, len(values) // 256)]
