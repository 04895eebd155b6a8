"""How validation generates and scores answers."""

from dataclasses import dataclass, field

from ...task import Positive
from . import check_score_names


@dataclass
class VLMMetrics:
    max_new_tokens: Positive = 64  # The longest generated answer. Those that reach it are counted in `val/cut_off`.
    # The scores of generated answers, each logged as `val/NAME`. A source's own `scores` replace them.
    scores: list[str] = field(default_factory=lambda: ["exact_match", "bleu4", "rouge_l", "cider"])

    def __post_init__(self) -> None:
        check_score_names(self.scores, "metrics.scores")
