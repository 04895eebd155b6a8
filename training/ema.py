"""An exponential moving average (EMA) of the weights, which is validated and exported in their place."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .parallel import local
from .protocols import Model


class EMA:
    """An exponential moving average of the trained weights, adversaries left out."""

    def __init__(self, model: Model, decay: float) -> None:
        self.decay = decay
        self.live = {
            name: parameter
            for name, parameter in model.named_parameters()
            if decay and parameter.requires_grad and model.part_of(name) not in model.adversaries
        }
        self.shadow = {name: parameter.detach().clone() for name, parameter in self.live.items()}

    @torch.no_grad()
    def restart(self) -> None:
        """Forget the history, after other weights were loaded."""
        for name, parameter in self.live.items():
            self.shadow[name].copy_(parameter)

    @torch.no_grad()
    def update(self, step: int, replaced: dict[str, torch.Tensor]) -> None:
        """`replaced` marks rows that were set, not trained: their history no longer applies."""
        if not self.live:
            return
        decay = min(self.decay, (1 + step) / (10 + step))  # early on, so that the first weights do not linger
        shadows = [local(shadow) for shadow in self.shadow.values()]
        weights = [local(parameter) for parameter in self.live.values()]
        torch._foreach_lerp_(shadows, weights, 1 - decay)
        for name in replaced.keys() & self.live.keys():
            self.shadow[name].copy_(torch.where(replaced[name], self.live[name], self.shadow[name]))

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for name, parameter in self.live.items():
            held = parameter.detach().clone()
            parameter.copy_(self.shadow[name])
            self.shadow[name].copy_(held)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {f"ema.{name}": value for name, value in self.shadow.items()}
