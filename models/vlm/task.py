"""The VLM as the loop sees it: a network, an objective from objectives/, and the reference that some of them need."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from ..task import Batch, ModelError, Record, Term, frozen
from . import internals
from .build import TINY
from .export import check_export, read_export, write_export
from .flops import training_flops
from .generation import generate
from .network import VLMNetwork
from .objectives import OBJECTIVES
from .predictions import draw_predictions, record_predictions, score_predictions
from .reference import adapters_off_is_exact, fingerprint, load_reference
from .scores import CORPUS_SCORES, SCORES
from .scores.settings import VLMMetrics
from .settings import VLMConfig, VLMLoss

log = logging.getLogger("triptych")


class VLMTask(VLMNetwork):
    """network.py has the methods that a loss is made of, such as `target_log_probs` and `answer_log_probs`."""

    def __init__(self, config: VLMConfig, loss: VLMLoss, metrics: VLMMetrics, processor: Any, stop_id: int) -> None:
        """`stop_id` is the token with which the chat template ends an answer."""
        objective = OBJECTIVES[loss.objective](loss)  # it checks its settings before any weights load
        super().__init__(config, processor, stop_id, loss.chunk_tokens)
        self.loss, self.metrics, self.objective = loss, metrics, objective
        for key, reason in loss.idle_settings().items():
            log.warning("%s has no effect: %s", key, reason)
        if loss.router_weight is not None and not self._balance:
            raise ModelError(f"loss.router_weight is set, but {self.model.config.model_type} has no router")
        self.reference: VLMNetwork | None = None  # see add_reference
        self.reference_is_self = False

    # The loss

    def before_step(self, batch: Batch) -> Batch:
        return self.objective.before_step(self, batch)

    def forward(self, batch: Batch) -> dict[str, Term]:
        encoded = self.with_features(batch)
        hidden, router_logits = self.hidden_states(encoded)
        terms = self.objective.terms(self, encoded, hidden)
        if self._balance and router_logits:
            balance = self._balance(router_logits, router_logits[0].shape[-1], self.text_config.num_experts_per_tok)
            weight = self.loss.router_weight
            weight = self.text_config.router_aux_loss_coef if weight is None else weight
            terms["router"] = Term(balance * len(hidden), "tokens", weight)
        return terms | self.extra_terms(batch, hidden)

    def extra_terms(self, batch: Batch, hidden: torch.Tensor) -> dict[str, Term]:
        """For subclasses: more loss terms from the last hidden states, (T, width), and `batch["rows"]`."""
        return {}

    # The reference model of DPO and of GRPO's KL term

    def add_reference(self, trained_parts: Collection[str], init_from: str | None = None) -> None:
        """If the objective needs a reference, set it up: by default the model as it is at the start of the run."""
        if not self.objective.needs_reference:
            return
        origin = self.loss.reference or init_from
        self.reference_is_self = not origin and adapters_off_is_exact(self.config, trained_parts)
        self.reference = None if self.reference_is_self else frozen(load_reference(self, origin))

    def reference_log_probs(self, batch: Batch, temperature: float = 1.0) -> torch.Tensor:
        """Each target's log-probability under the reference, (N,), with no gradient."""
        if self.reference is None and not self.reference_is_self:
            raise ModelError(f"loss.objective={self.loss.objective} needs a reference: call the task's add_reference")
        with torch.no_grad():
            if self.reference is not None:
                return self.reference.target_log_probs(batch, temperature=temperature)
            if self.config.lora and self.config.lora.parts != ["language"]:  # the features depend on adapters
                batch = {name: value for name, value in batch.items() if name != "features"}
            with internals.adapters_off(self.model):
                return self.target_log_probs(batch, temperature=temperature)

    def fixed_facts(self) -> dict[str, str]:
        if self.reference is not None:
            return {"reference": fingerprint(self.reference), "reference_kind": "copy"}
        return {"reference": fingerprint(self), "reference_kind": "adapters off"} if self.reference_is_self else {}

    def check_resume(self, facts: dict[str, str]) -> None:
        """The reference is never saved, so a resume must arrive at the same one."""
        now = self.fixed_facts()
        if not now or "reference" not in facts:
            return
        if now["reference"] != facts["reference"]:
            raise ModelError(
                "cannot resume, because the reference model has other weights than at the checkpoint: the run or "
                "folder that init_from, loss.reference or model.name names has changed. Put the earlier weights back, "
                "or start from this run with init_from and another output_dir, and name them in loss.reference"
            )
        if self.reference_is_self and facts["reference_kind"] == "copy":
            raise ModelError(
                "cannot resume with only the adapters training: the reference would be the model with its adapters "
                "off, and its other parts have trained. Undo the edit of optimizer.part_lr, or start from these "
                "weights with init_from and another output_dir"
            )

    # What the loop asks

    def flops(self, batch: Batch) -> float | None:
        return training_flops(self, batch)

    def base_model(self) -> str | None:
        name = self.config.name or self.config.language_model or ""
        return None if name.startswith(TINY) else name

    def generate(self, batch: Batch) -> list[str]:
        """Greedy answers to each sample's last question."""
        return generate(self, batch)

    def evaluate(self, batch: Batch, generate: bool) -> tuple[dict[str, Term], Record]:
        batch = self.with_features(batch)
        return self.forward(batch), record_predictions(self, batch) if generate else {}

    def summarize(self, records: list[Record]) -> dict[str, float]:
        return score_predictions(self, records)

    def higher_is_better(self, metric: str) -> bool | None:
        return True if metric in SCORES | CORPUS_SCORES else super().higher_is_better(metric)

    def draw(self, records: list[Record], path: Path) -> None:
        draw_predictions(self, records, path)

    def check_export(self) -> None:
        check_export(self)

    def export(self, folder: Path) -> None:
        write_export(self, folder)

    def load_export(self, path: str) -> None:
        if self.reference_is_self:  # an export may replace the weights under the adapters
            self.reference_is_self, self.reference = False, frozen(load_reference(self, None))
        read_export(self, path)

    def usage(self) -> str:
        return (
            "from transformers import AutoModelForImageTextToText, AutoProcessor\n\n"
            "model = AutoModelForImageTextToText.from_pretrained(FOLDER)\n"
            "processor = AutoProcessor.from_pretrained(FOLDER)\n"
            "# Give it the system message of `data.system` below, as training did."
        )
