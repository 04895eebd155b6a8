"""How validation generates and scores answers."""

from dataclasses import dataclass

from ...task import Positive


@dataclass
class VLMMetrics:
    max_new_tokens: Positive = 64  # The longest generated answer in validation.
