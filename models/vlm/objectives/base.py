"""An objective turns a batch and its hidden states into loss terms."""

from typing import TYPE_CHECKING, Literal

import torch

from ...task import Batch, Term

if TYPE_CHECKING:
    from ..settings import VLMLoss
    from ..task import VLMTask

Reads = Literal["answers", "pairs", "prompts"]


class Objective:
    reads: Reads = "answers"  # what the recipe takes from a row: its answers, [chosen, rejected], or only the prompt
    settings: tuple[str, ...] = ()  # the keys of `loss` that it uses, so that setting another gets a warning
    needs_reference = False  # whether it calls `task.reference_log_probs`

    def __init__(self, loss: "VLMLoss") -> None:
        self.loss = loss

    def before_step(self, task: "VLMTask", batch: Batch) -> Batch:
        """The place to sample answers. See `Task.before_step`."""
        return batch

    def terms(self, task: "VLMTask", batch: Batch, hidden: torch.Tensor) -> dict[str, Term]:
        """`hidden` is (T, width). Nothing in here may read a value back from the device."""
        raise NotImplementedError
