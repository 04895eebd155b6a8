"""A checkpoint folder, and how it is found, checked and read. saving.py writes it.

A folder holds the tensors and `state.json`: the format, step, config, cursors and metrics, a CRC for each file, and
since format 2 the `base`, which names the frozen weights that were left out.
"""

import json
import logging
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import RunError
from ..protocols import Model
from .base import Base, fingerprints
from .records import write_atomically
from .tensors import Tensors, load_tensors, stored_shapes

FORMAT = 2
log = logging.getLogger("triptych")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Any]

    @property
    def base(self) -> Base:
        return Base(**self.state.get("base", {}))

    def load_weights(self, model: Model, strict: bool = True) -> None:
        """Give a model that was just built the weights that would be exported: the average, where there is one."""
        tensors, base = model_tensors(model), self.base
        base.check(fingerprints({key: tensors[key] for key in base.left_out & tensors.keys()}), self.path)
        self.load_stored_weights(model, strict)

    def load_stored_weights(self, model: Model, strict: bool) -> None:
        """`load_weights` for a model whose base has been checked. It may be sharded."""
        tensors, stored, left_out = model_tensors(model), stored_shapes(self.path), self.base.left_out
        wanted = {}
        for key, tensor in tensors.items():
            average = "ema" + key.removeprefix("model")
            if average in stored or key in stored:
                wanted[average if average in stored else key] = tensor
        misfits = [key for key, tensor in wanted.items() if stored[key] != tensor.shape]
        optional = tuple(f"model.{name}." for name in (*model.training_only, *model.helpers()))
        known = {*stored, *left_out}
        missing = [key for key in tensors if key not in known and not key.startswith(optional)]
        if misfits or not wanted or (strict and missing):
            raise RunError(f"{self.path} does not fit this model: other shapes {misfits[:8]}, missing {missing[:8]}")
        unused = sorted(
            key for key in known - tensors.keys() if key.startswith("model.") and not key.startswith(optional)
        )
        if any(".lora_" in key for key in unused):
            raise RunError(f"{self.path} has adapters that this model lacks: start from its export, which merges them")
        if missing or unused:
            log.warning(
                "%s lacks %d of the model's tensors %s and has %d others %s",
                self.path, len(missing), missing[:3], len(unused), unused[:3],
            )  # fmt: skip
        load_tensors(wanted, self.path)


def checkpoint_key(name: str) -> str:
    """peft moves a weight under `base_layer`; without that, runs with and without adapters share their names."""
    return f"model.{name}".replace(".base_layer.", ".")


def model_tensors(model: Model) -> Tensors:
    """Weights and buffers under their checkpoint names. A tied weight appears once, and a frozen helper's never."""
    helpers = tuple(f"{name}." for name in model.helpers())
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    first_names = {tensor: name for name, tensor in reversed(tensors) if not name.startswith(helpers)}
    unique = set(first_names.values())
    return {checkpoint_key(name): tensor for name, tensor in model.state_dict().items() if name in unique}


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name[5:]))


def find_checkpoint(path: str | Path) -> Checkpoint | None:
    """A checkpoint folder, or the newest whole one of a run folder. None for any other path."""
    candidates = _candidates(path)
    for candidate in candidates:
        problem = damage(candidate)
        if not problem:
            return Checkpoint(candidate, read_state(candidate))
        log.warning("checkpoint %s is damaged (%s)", candidate, problem)
    if candidates:
        raise RunError(f"{path} has no whole checkpoint")
    return None


def stored_revisions(path: str | Path) -> dict[str, str]:
    """The Hub commits that a run or a checkpoint pinned, without a look at its tensors. Empty for any other path."""
    for candidate in _candidates(path):
        try:
            return Checkpoint(candidate, read_state(candidate)).base.revisions
        except (OSError, ValueError):
            continue  # find_checkpoint reports it
    return {}


def read_state(folder: Path) -> dict[str, Any]:
    state = json.loads((folder / "state.json").read_bytes())
    if isinstance(state, dict) and isinstance(state.get("format"), int) and state["format"] > FORMAT:
        raise RunError(
            f"{folder} has format {state['format']}, and this release reads up to {FORMAT}: upgrade Triptych"
        )
    if not isinstance(state, dict) or state.pop("crc", None) != _state_crc(state):
        raise ValueError("its checksum is wrong")
    return state


def write_state(folder: Path, state: dict[str, Any]) -> None:
    write_atomically(folder / "state.json", json.dumps({**state, "crc": _state_crc(state)}))


def damage(folder: Path, rank: int = 0, size: int = 1) -> str | None:
    """What is wrong with this rank's share of a checkpoint's files."""
    name = "state.json"
    try:
        for name, crc in list(read_state(folder)["files"].items())[rank::size]:
            if _crc(folder / name) != crc:
                return f"{name}: its checksum is wrong"
    except RunError:
        raise
    except (OSError, ValueError) as error:
        return f"{name}: {error}"
    return None


def _candidates(path: str | Path) -> list[Path]:
    """Newest first."""
    path = Path(path).expanduser()
    return [path] if (path / "state.json").is_file() else list_checkpoints(path / "checkpoints")[::-1]


def _state_crc(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())


def _crc(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            value = zlib.crc32(chunk, value)
    return value
