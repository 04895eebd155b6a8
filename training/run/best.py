"""`checkpoint.best`: which checkpoints stay for their validation figure.

A figure is compared only with those that were measured in the same way. After an edit of the validation settings the
contest starts anew, and the winner of the earlier one stays too.
"""

import json
import logging
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..config import build_config, config_values
from ..errors import RunError
from ..protocols import Model
from ..ranks import Ranks
from ..settings import RunConfig
from .checkpoints import list_checkpoints, read_state

log = logging.getLogger("triptych")
# The settings that can be edited on a resume, and that change a validation figure of the same weights.
_VALIDATION_SETTINGS = (
    *("eval.max_samples", "eval.batch_size", "eval.generate_samples", "metrics", "loss"),
    *("data.val", "data.limits", "data.accept_changed", "train.ema", "train.precision"),
)


class _Entry(NamedTuple):
    badness: float
    path: Path


class Best:
    def __init__(self, folder: Path, config: RunConfig, model: Model, ranks: Ranks) -> None:
        self.folder, self.config, self.ranks, self.metric = folder, config, ranks, config.checkpoint.best
        self.settings = self._settings_in(config_values(config))
        self.higher_is_better = bool(self.metric) and self._direction(model)
        earlier = [entry.path.name for settings, entry in self._winners().items() if settings != self.settings]
        if earlier and ranks.is_main:
            log.info(
                "the validation settings were edited, so new values of %s are not compared with earlier ones. "
                "The best under earlier settings stays: %s", self.metric, ", ".join(earlier),
            )  # fmt: skip

    def is_beaten_by(self, figures: dict[str, float]) -> bool:
        """Whether these beat every comparable checkpoint on the disk. All ranks call this."""
        if not self.metric or not figures:
            return False
        if self.metric not in figures:
            raise RunError(f"checkpoint.best is {self.metric}, but validation gives {', '.join(figures)}")
        best = self.ranks.on_main(lambda: self._winners().get(self.settings))
        return self._badness(figures) < (best.badness if best else math.inf)

    def paths(self) -> set[Path]:
        return {entry.path for entry in self._winners().values()}

    def _direction(self, model: Model) -> bool:
        known = model.higher_is_better(re.sub(r"^val/(source/.*/)?", "", self.metric or ""))
        mode = self.config.checkpoint.best_mode
        if self.ranks.is_main and mode is None and known is None:
            log.warning("the lowest %s counts as the best: say so, or not, with checkpoint.best_mode", self.metric)
        if self.ranks.is_main and mode and known is not None and known != (mode == "max"):
            log.warning("checkpoint.best_mode=%s keeps the worst %s: set it to null", mode, self.metric)
        return mode == "max" if mode else bool(known)

    def _winners(self) -> dict[str, _Entry]:
        """The best checkpoint under each of the validation settings that the run has had."""
        winners: dict[str, _Entry] = {}
        for path in list_checkpoints(self.folder) if self.metric else []:
            try:
                state = read_state(path)
                settings = self._settings_in(state.get("config_of_metrics", state["config"]))
            except (OSError, ValueError):
                continue  # a damaged checkpoint cannot be the best
            entry = _Entry(self._badness(state["metrics"]), path)
            if entry.badness < (winners[settings].badness if settings in winners else math.inf):
                winners[settings] = entry
        return winners

    def _badness(self, figures: dict[str, Any]) -> float:
        value = figures.get(self.metric or "")
        if value is None or math.isnan(value):
            return math.inf
        return -value if self.higher_is_better else value

    def _settings_in(self, stored: dict[str, Any]) -> str:
        values = config_values(build_config(type(self.config), stored))  # a key that is newer gets its default
        chosen = []
        for key in _VALIDATION_SETTINGS:
            section, _, name = key.partition(".")
            chosen.append(values.get(section, {}).get(name) if name else values.get(section))
        return json.dumps(chosen, sort_keys=True)
