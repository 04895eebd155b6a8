"""What every trainable model here shares: named loss terms, and the hooks that the loop calls."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from torch import nn

Batch = dict[str, Any]
Record = dict[str, Any]
Positive = Annotated[int, (1, None)]
Count = Annotated[int, (0, None)]
Weight = Annotated[float, (0, None)]


class ModelError(ValueError):
    """A model name, file or setting that cannot be used."""

    user_facing = True


class Term(NamedTuple):
    """One part of a loss. The loop divides `sum` by the global batch's count of `per`."""

    sum: torch.Tensor
    per: str = "samples"  # a key of batch["counts"]
    weight: float = 1.0
    per_sample: torch.Tensor | None = None  # (B,), for the loss of each source
    in_total: bool = True  # False for an adversary's terms: trained, but logged apart from `loss`

    @classmethod
    def of_samples(cls, values: torch.Tensor, weight: float = 1.0, per: str = "samples") -> "Term":
        """A term from one value a sample, (B,)."""
        return cls(values.sum(), per, weight, values.detach())


class Task(nn.Module):
    """A model with its loss. Every parameter in it is optimized, sharded and checkpointed."""

    adversaries: tuple[str, ...] = ()  # parts with an optimizer of their own, left out of the weight average
    half_weights = False  # whether frozen weights, and FSDP's gathered copies, may be 16-bit
    step = 0  # the loop sets this before each step

    def forward(self, batch: Batch) -> dict[str, Term]:
        raise NotImplementedError

    def part_of(self, parameter: str) -> str:
        """The part, and so the learning rate, of a parameter name."""
        raise NotImplementedError

    def blocks(self) -> list[nn.Module]:
        """The units that FSDP shards. Every rank must call each of them equally often."""
        return []

    def after_step(self) -> dict[str, torch.Tensor]:
        """Runs after the optimizer. Returns a mask for each parameter whose rows it replaced."""
        return {}

    def evaluate(self, batch: Batch, generate: bool) -> tuple[dict[str, Term], Record]:
        """The loss terms of a validation batch, and host-side notes for `summarize` and `draw`.

        A note named `pictures` is only kept for the first batches.
        """
        raise NotImplementedError

    def summarize(self, records: list[Record]) -> dict[str, float]:
        """Figures for the whole validation set. `record["shown"]` of a batch's samples are within the display limit."""
        raise NotImplementedError

    def draw(self, records: list[Record], path: Path) -> None:
        raise NotImplementedError

    def export(self, folder: Path) -> None:
        raise NotImplementedError

    def load_export(self, path: str) -> None:
        """Take the weights of an export, for `init_from`."""
        raise NotImplementedError

    def usage(self) -> str:
        """Python lines for the model card."""
        raise NotImplementedError


def shown(records: list[Record], name: str) -> list[Any]:
    """The per-sample entries under `name`, for the samples within the display limit."""
    return [entry for record in records for entry in record.get(name, [])[: record["shown"]]]
