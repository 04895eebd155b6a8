"""Group Relative Policy Optimization (Shao et al., 2024), with one on-policy step for each batch of samples.

An answer's advantage is its reward, standardised within the group of answers to its prompt. Every token of the global
batch weighs the same.
"""

import logging
from typing import TYPE_CHECKING, NamedTuple

import torch

from ...task import Batch, ModelError, Term
from ..generation import decode_answer
from ..inputs import send
from ..sampling import sample_answers
from ..trees import with_answers
from .base import Objective
from .rewards import check_reward_names, reward
from .sft import SFT
from .warm_start import with_reference_answers

if TYPE_CHECKING:
    from ..settings import VLMLoss
    from ..task import VLMTask

log = logging.getLogger("triptych")


class Rollouts(NamedTuple):
    """`host["rollouts"]`: what is known of the G sampled answers to each of B prompts."""

    advantages: torch.Tensor  # (B, G)
    answer_metrics: dict[str, torch.Tensor]  # (B, G) each
    group_metrics: dict[str, torch.Tensor]  # (B,) each


class GRPO(Objective):
    reads = "prompts"
    settings = (
        "rewards", "group_size", "max_new_tokens", "temperature", "kl_weight", "reference", "cut_off",
        "entropy_weight", "supervised_steps", "show_every",
    )  # fmt: skip

    def __init__(self, loss: "VLMLoss") -> None:
        super().__init__(loss)
        check_reward_names(loss.rewards)
        if not any(loss.rewards.values()):
            raise ModelError("loss.objective=grpo needs loss.rewards, such as {exact_match: 1}")
        if loss.kl_weight and loss.supervised_steps and not loss.reference:
            raise ModelError(
                "the KL term would pull back to the model before loss.supervised_steps: set loss.reference"
            )
        self.needs_reference = loss.kl_weight > 0
        self.shown_step = -1

    def before_step(self, task: "VLMTask", batch: Batch) -> Batch:
        loss = self.loss
        if task.training and 0 < task.step <= loss.supervised_steps:
            return with_reference_answers(task, batch)
        groups = sample_answers(task, batch, loss.group_size, loss.max_new_tokens, loss.temperature)
        return self.with_rollouts(task, batch, groups)

    def with_rollouts(self, task: "VLMTask", batch: Batch, groups: list[list[list[int]]]) -> Batch:
        """The batch of prompts with these answers, scored."""
        host = batch["host"]
        texts = [
            [decode_answer(task, prompt, ids, host["control_ids"]) for ids in group]
            for prompt, group in zip(host["prompt_ids"], groups, strict=True)
        ]
        parts = {
            name: torch.tensor([[reward(name, text, batch, index) for text in own] for index, own in enumerate(texts)])
            for name in self.loss.rewards
        }
        rewards = torch.stack([weight * parts[name] for name, weight in self.loss.rewards.items()]).sum(0)
        cut_off = torch.tensor([[ids[-1] != task.stop_id for ids in group] for group in groups])
        counted = ~cut_off if self.loss.cut_off == "ignore" else torch.ones_like(cut_off)
        advantages, spread = standardised(rewards, counted)

        lengths = torch.tensor([[len(ids) for ids in group] for group in groups])
        answer_metrics = {"reward": rewards, "answer_length": lengths, "cut_off_rollouts": cut_off}
        answer_metrics |= {f"reward/{name}": values for name, values in parts.items() if len(parts) > 1}
        group_metrics = {"reward_spread": spread, "equal_groups": spread == 0}
        self._show(task, batch, texts[0], rewards[0])
        batch = with_answers(batch, groups, counted.tolist())
        batch["host"]["rollouts"] = Rollouts(advantages, answer_metrics, group_metrics)
        return batch

    def terms(self, task: "VLMTask", batch: Batch, hidden: torch.Tensor) -> dict[str, Term]:
        if "rollouts" not in batch["host"]:  # one of the supervised steps
            return SFT(self.loss).terms(task, batch, hidden)
        rollouts: Rollouts = batch["host"]["rollouts"]
        log_probs = task.target_log_probs(batch, hidden, self.loss.temperature)  # (N,)
        advantages = send(rollouts.advantages.flatten()[task.targets(batch).answers], hidden.device)
        # The answers come from this very policy, so the ratio to the old one is 1 and clipping it would do nothing.
        ratio = (log_probs - log_probs.detach()).exp()
        terms = {"policy": Term.of_samples(task.sum_by_example(batch, -advantages * ratio), per="targets")}
        if self.loss.kl_weight:
            gap = task.reference_log_probs(batch, self.loss.temperature) - log_probs
            terms["kl"] = Term.of_samples(
                task.sum_by_example(batch, gap.exp() - gap - 1), self.loss.kl_weight, "targets"
            )
        if self.loss.entropy_weight:  # the sampled tokens estimate both the entropy and its gradient
            negative_entropy = task.sum_by_example(batch, ratio * log_probs.detach())
            terms["negative_entropy"] = Term.of_samples(negative_entropy, self.loss.entropy_weight, "targets")
        for per, metrics in (("answers", rollouts.answer_metrics), ("samples", rollouts.group_metrics)):
            terms |= {name: Term.metric(send(values, hidden.device), per) for name, values in metrics.items()}
        return terms

    def _show(self, task: "VLMTask", batch: Batch, texts: list[str], rewards: torch.Tensor) -> None:
        every = self.loss.show_every
        if task.training and every and task.step % every == 0 and task.step != self.shown_step:
            self.shown_step = task.step
            lines = [f"\n  {value:6.2f}  {text!r:.300}" for value, text in zip(rewards.tolist(), texts, strict=True)]
            log.info("step %d: rewards and answers for sample %r%s", task.step, batch["keys"][0], "".join(lines))


def standardised(rewards: torch.Tensor, counted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The advantages, (B, G), and each group's standard deviation, over its `counted` answers.

    A group with equal rewards teaches nothing: its advantages are exactly zero.
    """
    advantages, spreads = torch.zeros_like(rewards), rewards.new_zeros(len(rewards))
    for group, (values, kept) in enumerate(zip(rewards, counted, strict=True)):
        if len(values[kept].unique()) > 1:
            spreads[group] = values[kept].std()
            advantages[group, kept] = (values[kept] - values[kept].mean()) / (spreads[group] + 1e-4)
    return advantages, spreads
