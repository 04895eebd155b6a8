"""train_vlm.py with one more loss term: a new layer guesses each sample's length from its last hidden state.

python -m examples.add_a_loss configs/vlm/demo.yaml output_dir=runs/add_a_loss
"""

from typing import Any

import torch

import train_vlm
from models import Term, VLMTask
from training import command


class WithLengthLoss(VLMTask):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.guess = torch.nn.Linear(self.text_config.hidden_size, 1)  # optimized, sharded and saved like the rest

    def extra_terms(self, batch: dict[str, Any], hidden: torch.Tensor) -> dict[str, Term]:
        lengths = torch.tensor(batch["host"]["lengths"], device=hidden.device)  # batch["rows"] has the rows' own fields
        errors = self.guess(hidden[lengths.cumsum(0) - 1])[:, 0].float() - lengths.log()
        return {"length": Term.of_samples(errors.square(), weight=0.1)}


def main() -> None:
    train_vlm.main(WithLengthLoss)


if __name__ == "__main__":
    command(main)
