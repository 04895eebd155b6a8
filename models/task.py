"""The Task contract: a model with its loss. `forward` returns named terms, and everything else is optional."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import torch
from torch import nn

from . import base, directions

Batch = dict[str, Any]  # data/recipes/batch.py lists the fields
Record = dict[str, Any]
Positive = Annotated[int, (1, None)]
Count = Annotated[int, (0, None)]
Weight = Annotated[float, (0, None)]
EDITABLE = {"editable": True}  # the metadata of a config field that may change when a run is resumed
Network = TypeVar("Network", bound=nn.Module)


class ModelError(ValueError):
    """A model name, file or setting that cannot be used."""

    user_facing = True


class Term(NamedTuple):
    """One part of a loss, or a metric. The loop divides `sum` by the global batch's count of `per`."""

    sum: torch.Tensor
    per: str = "samples"  # a key of batch["counts"]
    weight: float = 1.0
    per_sample: torch.Tensor | None = None  # (B,), for the loss of each source
    in_total: bool = True  # False for an adversary's terms: trained, but logged apart from `loss`
    is_metric: bool = False  # never trained, and logged as NAME and val/NAME instead of loss/NAME

    @classmethod
    def of_samples(cls, values: torch.Tensor, weight: float = 1.0, per: str = "samples") -> "Term":
        """A term from one value a sample, (B,)."""
        return cls(values.sum(), per, weight, values.detach())

    @classmethod
    def metric(cls, values: torch.Tensor, per: str = "samples") -> "Term":
        """A figure that is logged and not trained: the sum of `values`, of any shape, over the count of `per`."""
        return cls(values.detach().float().sum(), per, weight=0.0, in_total=False, is_metric=True)


def frozen(network: Network, blocks: Iterable[nn.Module] | None = None) -> Network:
    """Mark a teacher, reference or perceptual network, as in `self.teacher = frozen(teacher)` in a Task.

    It stays in eval mode, moves to the device with the task, and is never trained or saved. FSDP shards each of
    `blocks` by itself (by default those of a Task), and the rest with the task's root unit.
    """
    if blocks is None:
        blocks = network.blocks() if isinstance(network, Task) else []
    vars(network)["_frozen_blocks"] = list(blocks)
    return network.requires_grad_(False).eval()


class Task(nn.Module):
    """Every parameter in it is optimized, sharded and checkpointed, except those of `frozen` helpers."""

    adversaries: tuple[str, ...] = ()  # parts with an optimizer of their own, left out of the weight average
    training_only: tuple[str, ...] = ()  # attributes that only the loss uses, which a resume may add or drop
    half_weights = False  # whether frozen weights, and FSDP's gathered copies, may be 16-bit
    step = 0  # the loop sets this before each step

    def forward(self, batch: Batch) -> dict[str, Term]:
        raise NotImplementedError(f"{type(self).__name__} needs a forward method that returns named loss terms")

    # Training

    def part_of(self, parameter: str) -> str:
        """The part, and so the learning rate, of a parameter name."""
        return "model"

    def blocks(self) -> list[nn.Module]:
        """The units that FSDP shards. Every rank must call each of them equally often."""
        return []

    def before_step(self, batch: Batch) -> Batch:
        """Gets each micro-batch on the host, with no gradients, before the step's `counts` are added up.

        A task that makes its own targets, such as sampled answers, returns a batch with them and their counts.
        """
        return batch

    def after_step(self) -> dict[str, torch.Tensor]:
        """Runs after the optimizer. Returns a mask for each parameter whose rows it replaced."""
        return {}

    def flops(self, batch: Batch) -> float | None:
        """The floating-point operations that training on `batch` needs, for MFU. None if they are not known."""
        return None

    def base_model(self) -> str | None:
        """The Hub name or folder that supplied the pretrained weights. Checkpoints can then leave frozen ones out."""
        return None

    def base_weights(self) -> dict[str, str]:
        """The parameters that are still as `models.from_pretrained` loaded them, each with its model's name."""
        return base.untouched_weights(self) if self.base_model() else {}

    def base_revisions(self) -> dict[str, str]:
        """The commit of each Hub model that was loaded. A resume and the tools load the same ones."""
        return base.pinned_revisions()

    def fixed_facts(self) -> dict[str, str]:
        """What must stay as it is across a resume and is not saved, such as a digest of a helper's weights."""
        return {}

    def check_resume(self, facts: dict[str, str]) -> None:
        """Gets the `fixed_facts` that the checkpoint stored. Raise ModelError if the run cannot go on with them."""

    def helpers(self) -> dict[str, nn.Module]:
        """The `frozen` networks, by their names in this task."""
        return {name: module for name, module in self.named_modules() if name and "_frozen_blocks" in vars(module)}

    def helper_blocks(self) -> list[nn.Module]:
        return [block for helper in self.helpers().values() for block in vars(helper)["_frozen_blocks"]]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for helper in self.helpers().values():
            helper.eval()
        return self

    # Validation

    def evaluate(self, batch: Batch, generate: bool) -> tuple[dict[str, Term], Record]:
        """The loss terms of a validation batch, and host-side notes for `summarize` and `draw`.

        A note named `pictures` is only kept for the first batches.
        """
        return self.forward(batch), {}

    def summarize(self, records: list[Record]) -> dict[str, float]:
        """Figures for the whole validation set. `shown` picks the samples within `eval.generate_samples`."""
        return {}

    def higher_is_better(self, metric: str) -> bool | None:
        """For `checkpoint.best`. `metric` comes without `val/` and its source. None if the direction is not known."""
        return directions.higher_is_better(metric)

    def draw(self, records: list[Record], path: Path) -> None:
        """Write a picture for `samples/`, or nothing."""

    # The end of a run

    @property
    def exports(self) -> bool:
        """Whether the task has an `export`. Without one a run ends with its checkpoints, and says so at launch."""
        return type(self).export is not Task.export

    def check_export(self) -> None:
        """Runs at launch, once parts are frozen. Raise ModelError for whatever would make `export` fail."""

    def export(self, folder: Path) -> None:
        raise ModelError(f"{type(self).__name__} has no export method: use its checkpoints, or add one")

    def load_export(self, path: str) -> None:
        """Take the weights of an export, for `init_from`."""
        raise ModelError(f"{type(self).__name__} has no load_export method: name a run or checkpoint, not {path}")

    def usage(self) -> str:
        """Python lines for the model card."""
        return ""


def shown(records: list[Record], name: str) -> list[Any]:
    """The per-sample entries under `name`, for the samples within the display limit."""
    entries = []
    for record in records:
        listed = record.get(name, [])
        entries += [listed[index] for index in record.get("chosen", range(record["shown"])) if index < len(listed)]
    return entries
