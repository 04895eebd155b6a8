"""What a model family needs from the data side: its pixel inputs, its budgets and its way of writing boxes.

A processor that no family claims is called as it is, by `StockFamily`. To add a family, subclass that and list it here.
"""

from typing import Any

from ..settings import VLMData
from .llava import LlavaTiles
from .qwen import Qwen2VL, Qwen3VL, Qwen25VL
from .smolvlm import SmolVLM
from .stock import StockFamily

FAMILIES: list[type[StockFamily]] = [Qwen2VL, Qwen25VL, Qwen3VL, SmolVLM, LlavaTiles]


def family_for(processor: Any, config: VLMData) -> StockFamily:
    family = next((family for family in FAMILIES if family.claims(processor)), StockFamily)
    return family(processor, config)
