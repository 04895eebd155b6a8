"""Simple Preference Optimization (Meng et al., 2024).

An answer's reward is beta times its mean log-probability, so there is no reference model.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from ...task import Batch, Term
from .base import Objective
from .pairs import by_pair, preference_terms

if TYPE_CHECKING:
    from ..task import VLMTask


class SimPO(Objective):
    reads = "pairs"
    settings = ("beta", "margin", "sft_weight")

    def terms(self, task: "VLMTask", batch: Batch, hidden: torch.Tensor) -> dict[str, Term]:
        beta = 2.0 if self.loss.beta is None else self.loss.beta
        log_probs = task.target_log_probs(batch, hidden)  # (N,)
        rewards = beta * by_pair(task, batch, log_probs, mean=True)  # (2, B)
        chosen, rejected = rewards
        losses = -F.logsigmoid(chosen - rejected - self.loss.margin)
        return {"preference": Term.of_samples(losses)} | preference_terms(task, batch, log_probs, rewards)
