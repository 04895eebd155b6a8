"""What the preference objectives share. Each example has two answers: the chosen one, then the rejected one."""

from typing import TYPE_CHECKING

import torch

from ...task import Batch, ModelError, Term
from ..inputs import send
from ..trees import branches_of

if TYPE_CHECKING:
    from ..task import VLMTask


def by_pair(task: "VLMTask", batch: Batch, values: torch.Tensor, mean: bool = False) -> torch.Tensor:
    """One value a target, (N,), to their sum or mean in the chosen and in the rejected answers, (2, B)."""
    if any(len(branches) != 2 for branches in branches_of(batch["host"])):
        raise ModelError(f'loss.objective={task.loss.objective} needs a recipe that was built with reads="pairs"')
    answers, count = task.targets(batch).answers, 2 * len(batch["host"]["lengths"])
    sums = values.new_zeros(count).index_add(0, send(answers, values.device), values)
    if mean:
        sums = sums / send(answers.bincount(minlength=count).clamp(min=1), values.device)
    return sums.view(-1, 2).T


def preference_terms(task: "VLMTask", batch: Batch, log_probs: torch.Tensor, rewards: torch.Tensor) -> dict[str, Term]:
    """The metrics of the implicit `rewards`, (2, B), and the optional supervised term on the chosen answers."""
    chosen, rejected = rewards
    terms = {
        "preference_accuracy": Term.metric(chosen > rejected),
        "reward_margin": Term.metric(chosen - rejected),
        "reward_chosen": Term.metric(chosen),
        "reward_rejected": Term.metric(rejected),
    }
    if task.loss.sft_weight:
        terms["text"] = Term.of_samples(-by_pair(task, batch, log_probs, mean=True)[0], task.loss.sft_weight)
    return terms
