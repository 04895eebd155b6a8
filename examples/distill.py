"""train_vlm.py with a teacher: the model also learns a frozen model's distribution over each target.

python -m examples.distill configs/vlm/demo.yaml output_dir=runs/distill distill.teacher=runs/vlm_demo/export
python -m tools.evaluate runs/distill --job examples/distill.py
"""

from dataclasses import dataclass, field
from typing import Any

import torch

import train_vlm
from data import VLMRecipe
from models import EDITABLE, ModelError, Term, VLMConfig, VLMLoss, VLMTask, frozen, load_processor
from training import command


@dataclass
class Distillation:
    teacher: str  # A Hub name or an export, with the model's own tokenizer and preprocessing.
    temperature: float = 1.0  # Softens both distributions.
    weight: float = field(default=1.0, metadata=EDITABLE)  # Of the KL term. Only this may change on a resume.


@dataclass
class Config(train_vlm.Config):
    distill: Distillation = field(kw_only=True)


class DistillTask(VLMTask):
    def __init__(self, config: Config, recipe: VLMRecipe) -> None:
        shared = config.metrics, recipe.processor, recipe.chat.stop_id
        super().__init__(config.model, config.loss, *shared)
        self.distill, teacher = config.distill, VLMConfig(config.distill.teacher)
        if load_processor(teacher).tokenizer.get_vocab() != recipe.processor.tokenizer.get_vocab():
            raise ModelError(f"distill.teacher: {teacher.name} has another vocabulary than the model")
        self.teacher = frozen(VLMTask(teacher, VLMLoss(), *shared))  # in eval mode, sharded, and never saved

    def extra_terms(self, batch: dict[str, Any], hidden: torch.Tensor) -> dict[str, Term]:
        temperature = self.distill.temperature
        ours = (self.target_logits(batch, hidden) / temperature).log_softmax(-1)  # (targets, vocabulary)
        with torch.no_grad():
            theirs = (self.teacher.target_logits(batch) / temperature).log_softmax(-1)
        kl = (theirs.exp() * (theirs - ours)).sum(-1) * temperature**2
        return {
            "kl": Term.of_samples(self.sum_by_example(batch, kl), self.distill.weight, per="targets"),
            "teacher_agreement": Term.metric(ours.argmax(-1) == theirs.argmax(-1), per="targets"),
        }


JOB = train_vlm.JOB.fork("distill", config_class=Config, build_model=DistillTask)


def main() -> None:
    JOB.train()


if __name__ == "__main__":
    command(main)
