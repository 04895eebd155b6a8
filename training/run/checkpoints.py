"""Checkpoint folders: whole or absent, checked before use, pruned only after the next one is in place.

A folder holds the tensors and `state.json` (format, step, config, cursors, metrics and a CRC for each file).
"""

import json
import logging
import os
import re
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import RunError
from ..protocols import Model
from ..ranks import Ranks
from ..settings import CheckpointConfig
from .records import write_atomically
from .tensors import load_tensors, save_tensors, stored_shapes

FORMAT = 1
log = logging.getLogger("triptych")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]

    def load_weights(self, model: Model, strict: bool = True) -> None:
        """Give a model the weights that would be exported: the average, where there is one."""
        stored, wanted = stored_shapes(self.path), {}
        tensors = model_tensors(model)
        for key, tensor in tensors.items():
            source = "ema" + key.removeprefix("model")
            source = source if source in stored else key
            if source in stored:
                wanted[source] = tensor
        misfits = [key for key, tensor in wanted.items() if stored[key] != tensor.shape]
        missing = [key for key in tensors if key not in stored]
        if misfits or not wanted or (strict and missing):
            raise RunError(f"{self.path} does not fit this model: other shapes {misfits[:8]}, missing {missing[:8]}")
        unused = [key for key in stored if key.startswith("model.") and key not in tensors]
        if any(".lora_" in key for key in unused):
            raise RunError(f"{self.path} has adapters that this model lacks: start from its export, which merges them")
        if missing or unused:
            log.warning(
                "%s lacks %d of the model's tensors %s and has %d others %s",
                self.path,
                len(missing),
                missing[:3],
                len(unused),
                unused[:3],
            )
        load_tensors(wanted, self.path)


def model_tensors(model: Model) -> dict[str, torch.Tensor]:
    """Weights and buffers under their checkpoint names. A tied weight appears once, and a frozen helper's never."""
    helpers = tuple(f"{name}." for name in model.helpers())
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    first_names = {tensor: name for name, tensor in reversed(tensors) if not name.startswith(helpers)}
    unique = set(first_names.values())
    # peft moves a weight under `base_layer`; without that, runs with and without adapters share their names.
    return {
        f"model.{name}".replace(".base_layer.", "."): tensor
        for name, tensor in model.state_dict().items()
        if name in unique
    }


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name[5:]))


def find_checkpoint(path: str | Path) -> Checkpoint | None:
    """A checkpoint folder, or the newest whole one of a run folder. None for any other path."""
    path = Path(path).expanduser()
    candidates = [path] if (path / "state.json").is_file() else list_checkpoints(path / "checkpoints")
    for candidate in reversed(candidates):
        damage = _damage(candidate)
        if not damage:
            return Checkpoint(candidate, _read_state(candidate))
        log.warning("checkpoint %s is damaged (%s)", candidate, damage)
    if candidates:
        raise RunError(f"{path} has no whole checkpoint")
    return None


class Checkpoints:
    """The `checkpoints/` folder of a run. Every method is called by all ranks."""

    def __init__(self, folder: Path, config: CheckpointConfig, ranks: Ranks) -> None:
        self.folder, self.config, self.ranks = folder, config, ranks

    def newest(self) -> Checkpoint | None:
        paths = self.ranks.on_main(lambda: list_checkpoints(self.folder))
        damaged: list[Path] = []
        for path in reversed(paths):
            damage = next(filter(None, self.ranks.gather(_damage(path, self.ranks.rank, self.ranks.size))), None)
            if not damage:
                self.ranks.on_main(lambda: _set_aside(damaged))
                return Checkpoint(path, _read_state(path))
            damaged.append(path)
            if self.ranks.is_main:
                log.warning("checkpoint %s is damaged (%s); trying the one before", path, damage)
        if paths:
            raise RunError(
                f"every checkpoint in {self.folder} is damaged; resume=false moves the run aside and starts anew"
            )
        return None

    def save(self, tensors: dict[str, torch.Tensor], state: dict[str, Any]) -> None:
        final = self.folder / f"step_{state['step']:08d}"
        partial = self.folder / "saving"
        try:
            self.ranks.on_main(lambda: shutil.rmtree(partial, ignore_errors=True))
            save_tensors(tensors, partial, self.ranks.host)
            names = self.ranks.on_main(lambda: sorted(path.name for path in partial.iterdir()))
            mine = {name: _crc(partial / name) for name in names[self.ranks.rank :: self.ranks.size]}
            files = {name: crc for share in self.ranks.gather(mine) for name, crc in share.items()}
            self.ranks.on_main(lambda: _commit(partial, final, {"format": FORMAT, **state, "files": files}))
        except (OSError, RunError) as error:
            self.ranks.on_main(lambda: shutil.rmtree(partial, ignore_errors=True))
            raise RunError(f"could not save {final}: {error}. Earlier checkpoints are untouched") from None
        self.ranks.on_main(self._prune)

    def add_metrics(self, checkpoint: Checkpoint, metrics: dict[str, Any]) -> None:
        """For a checkpoint that was saved before its step was validated."""
        self.ranks.on_main(lambda: _write_state(checkpoint.path, checkpoint.state | {"metrics": metrics}))

    def improves(self, metrics: dict[str, Any]) -> bool:
        """Whether these validation figures beat those of every checkpoint on disk."""
        name = self.config.best
        if name is None:
            return False
        if name not in metrics:
            raise RunError(f"checkpoint.best is {name}, but validation gives {', '.join(metrics) or 'nothing'}")
        return self.ranks.on_main(lambda: self._score(metrics) < min(self._scores().values(), default=float("inf")))

    def _score(self, metrics: dict[str, Any]) -> float:
        value = metrics.get(self.config.best or "")
        if value is None or value != value:
            return float("inf")
        return value if self.config.best_mode != "max" else -value

    def _scores(self) -> dict[Path, float]:
        scores = {}
        for path in list_checkpoints(self.folder):
            try:
                scores[path] = self._score(_read_state(path)["metrics"])
            except (OSError, ValueError):
                continue  # a damaged checkpoint cannot be the best
        return {path: score for path, score in scores.items() if score < float("inf")}

    def _prune(self) -> None:
        scores, trash = self._scores(), self.folder / "deleting"
        best = min(scores, key=scores.__getitem__, default=None)
        for path in list_checkpoints(self.folder)[: -self.config.keep]:
            if path != best:
                shutil.rmtree(trash, ignore_errors=True)
                shutil.rmtree(path.rename(trash))  # renamed first, so a kill leaves no half under a real name


def _write_state(folder: Path, state: dict[str, Any]) -> None:
    write_atomically(folder / "state.json", json.dumps({**state, "crc": _state_crc(state)}))


def _commit(partial: Path, final: Path, state: dict[str, Any]) -> None:
    _write_state(partial, state)
    partial.rename(final)
    descriptor = os.open(final.parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _set_aside(damaged: list[Path]) -> None:
    for path in damaged:
        aside = path.with_name(f"damaged_{path.name}")
        shutil.rmtree(aside, ignore_errors=True)
        path.rename(aside)


def _state_crc(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())


def _read_state(path: Path) -> dict[str, Any]:
    state = json.loads((path / "state.json").read_bytes())
    if isinstance(state, dict) and isinstance(state.get("format"), int) and state["format"] > FORMAT:
        raise RunError(f"{path} has format {state['format']}, and this release reads up to {FORMAT}: upgrade Triptych")
    if not isinstance(state, dict) or state.pop("crc", None) != _state_crc(state):
        raise ValueError("its checksum is wrong")
    return state


def _crc(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            value = zlib.crc32(chunk, value)
    return value


def _damage(path: Path, rank: int = 0, size: int = 1) -> str | None:
    """What is wrong with this rank's share of a checkpoint's files."""
    name = "state.json"
    try:
        for name, crc in list(_read_state(path)["files"].items())[rank::size]:
            if _crc(path / name) != crc:
                return f"{name}: its checksum is wrong"
    except RunError:
        raise
    except (OSError, ValueError) as error:
        return f"{name}: {error}"
    return None
