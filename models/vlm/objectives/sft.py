"""Supervised fine-tuning: the cross-entropy of the answers' tokens."""

from typing import TYPE_CHECKING

import torch

from ...task import Batch, Term
from .base import Objective

if TYPE_CHECKING:
    from ..task import VLMTask


class SFT(Objective):
    def terms(self, task: "VLMTask", batch: Batch, hidden: torch.Tensor) -> dict[str, Term]:
        total, each = task.cross_entropy(batch, hidden)
        return {"text": Term(total, "targets", per_sample=task.sum_by_example(batch, each))}
