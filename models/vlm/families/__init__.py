"""Model families, by the `model_type` of their config. A new one is a file in this folder and a line below."""

from collections.abc import Callable
from typing import Any

from ..inputs import Inputs
from .base import Family, FromFunction, Unlisted
from .llava import Llava, LlavaOneVision
from .qwen3_5 import Qwen35
from .qwen4 import Qwen4
from .qwen_vl import QwenVL
from .smolvlm import SmolVLM

FAMILIES: dict[str, Family | Callable[..., Inputs]] = {
    "idefics3": SmolVLM(),
    "smolvlm": SmolVLM(),
    "llava": Llava(),
    "llava_onevision": LlavaOneVision(),
    "qwen2_vl": QwenVL(),
    "qwen2_5_vl": QwenVL(),
    "qwen3_vl": QwenVL(),
    "qwen3_vl_moe": QwenVL(),
    "qwen3_5": Qwen35(),
    "qwen3_5_moe": Qwen35(),
    "qwen4": Qwen4(),
    "qwen4_exp": Qwen4(),
    "qwen4_moe": Qwen4(),
}


def family_of(config: Any) -> Family:
    family = FAMILIES.get(config.model_type, Unlisted())
    return family if isinstance(family, Family) else FromFunction(family)


__all__ = ["FAMILIES", "Family", "family_of"]
