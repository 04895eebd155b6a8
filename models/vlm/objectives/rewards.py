"""The rewards of sampled answers: task scores, and functions of your own.

To add one, put a function of `(answer, references, row)` in `REWARDS` and name it in `loss.rewards`. It gets the whole
answer, reasoning included, and the row's own fields.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from ...task import Batch, ModelError
from ..scores import SCORES, score, split_reasoning

REWARDS: dict[str, Callable[[str, list[str], dict[str, Any]], float]] = {}
_NEED_NO_REFERENCE = ("json_valid",)


def check_reward_names(names: Iterable[str]) -> None:
    known = [*REWARDS, *SCORES]
    for name in names:
        if name not in known:
            raise ModelError(f"loss.rewards: there is no reward {name!r}; the rewards are {', '.join(known)}")


def reward(name: str, answer: str, batch: Batch, example: int) -> float:
    """One reward of an answer to the batch's example with that number."""
    host, where = batch["host"], f"sample {batch['keys'][example]!r} of {batch['sources'][example]}"
    references = host["references"][example]
    if name in REWARDS:
        value = float(REWARDS[name](answer, references, batch["rows"][example]))
    elif references or name in _NEED_NO_REFERENCE:
        value = score(name, split_reasoning(answer)[1], references, host["choices"][example])
    else:
        raise ModelError(f"loss.rewards: {name} compares with a reference answer, and {where} has none")
    if not math.isfinite(value):
        raise ModelError(f"loss.rewards: {name} gave {value} for the answer {answer!r:.80} to {where}")
    return value
