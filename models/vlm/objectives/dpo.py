"""Direct Preference Optimization (Rafailov et al., 2023).

An answer's reward is beta times its log-probability ratio to the reference model.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from ...task import Batch, Term
from .base import Objective
from .pairs import by_pair, preference_terms

if TYPE_CHECKING:
    from ..task import VLMTask


class DPO(Objective):
    reads = "pairs"
    settings = ("beta", "sft_weight", "reference")
    needs_reference = True

    def terms(self, task: "VLMTask", batch: Batch, hidden: torch.Tensor) -> dict[str, Term]:
        beta = 0.1 if self.loss.beta is None else self.loss.beta
        log_probs = task.target_log_probs(batch, hidden)  # (N,)
        rewards = beta * by_pair(task, batch, log_probs - task.reference_log_probs(batch))  # (2, B)
        chosen, rejected = rewards
        losses = -F.logsigmoid(chosen - rejected)
        return {"preference": Term.of_samples(losses)} | preference_terms(task, batch, log_probs, rewards)
