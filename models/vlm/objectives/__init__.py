"""The choices of `loss.objective`. To add one, copy the nearest file and put its class in `OBJECTIVES`."""

from .base import Objective
from .dpo import DPO
from .grpo import GRPO
from .rewards import REWARDS
from .sft import SFT
from .simpo import SimPO

OBJECTIVES: dict[str, type[Objective]] = {"sft": SFT, "dpo": DPO, "simpo": SimPO, "grpo": GRPO}

__all__ = ["OBJECTIVES", "REWARDS", "Objective"]
