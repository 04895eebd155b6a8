"""Reads the weights in a run's checkpoint, so that a library user can load a run that has not finished.

`training` writes this format, and tests hold the two sides together.
"""

import io
import json
import logging
import pickle
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .pickles import InertUnpickler
from .task import ModelError

NEWEST_FORMAT = 2
log = logging.getLogger("triptych")
Weights = dict[str, torch.Tensor]


class StoredWeights(NamedTuple):
    """The weights below a prefix, without that prefix. Where there is an average, it takes a weight's place."""

    weights: Weights
    state: dict[str, Any]
    path: Path
    prefix: str

    def check_base(self, supplied: Weights) -> None:
        """Refuse a model that does not have the frozen weights which the checkpoint leaves out."""
        by_key = {f"model.{self.prefix}{name}".replace(".base_layer.", "."): value for name, value in supplied.items()}
        for origin, fingerprints in self.state.get("base", {}).get("fingerprints", {}).items():
            for key, expected in fingerprints.items():
                is_wanted = key.startswith(f"model.{self.prefix}")
                if is_wanted and (key not in by_key or _fingerprint(by_key[key]) != expected):
                    raise ModelError(
                        f"{self.path} leaves out the frozen weights of its base model, {origin}, and this model has "
                        f"another {key}: name that run's export instead"
                    )


def find_weights(folder: Path, prefix: str) -> StoredWeights | None:
    """Those of a checkpoint, or of a run's newest whole one. None if there is no checkpoint."""
    steps = [path for path in folder.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)]
    candidates = [folder] if (folder / "state.json").exists() else sorted(steps, key=lambda path: -int(path.name[5:]))
    for candidate in candidates:
        try:
            state = json.loads((candidate / "state.json").read_bytes())
            if state["format"] > NEWEST_FORMAT:
                raise ModelError(f"{candidate} was written by a later release: upgrade Triptych")
            if state.pop("crc") != zlib.crc32(json.dumps(state).encode()):
                raise ValueError("state.json: its checksum is wrong")
            _check_files(candidate, state["files"])
            weights = _read_weights(candidate, prefix)
        except ModelError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, pickle.UnpicklingError) as error:
            log.warning("checkpoint %s is damaged (%s)", candidate, error)
            continue
        if not weights:
            raise ModelError(f"{candidate} is a checkpoint of train_{state['config']['task']}.py")
        return StoredWeights(weights, state, candidate, prefix)
    return None


def read_checkpoint(folder: Path, prefix: str) -> tuple[Weights, dict[str, Any]] | None:
    """The weights and the config, for a network that has no base model."""
    found = find_weights(folder, prefix)
    if found is None:
        return None
    found.check_base({})
    return found.weights, found.state["config"]


def _check_files(folder: Path, checksums: dict[str, int]) -> None:
    for name, expected in checksums.items():
        value = 0
        with (folder / name).open("rb") as file:
            while chunk := file.read(1 << 22):
                value = zlib.crc32(chunk, value)
        if value != expected:
            raise ValueError(f"{name}: its checksum is wrong")


def _read_weights(folder: Path, prefix: str) -> Weights:
    index = InertUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load().state
    sides: dict[str, Weights] = {"model": {}, "ema": {}}
    for piece, place in index["storage_data"].items():
        name, where = piece.state["fqn"], place.state
        side, _, rest = name.partition(".")
        if side in sides and rest.startswith(prefix):
            with (folder / Path(where["relative_path"]).name).open("rb") as file:
                file.seek(where["offset"])
                values = torch.load(io.BytesIO(file.read(where["length"])), map_location="cpu", weights_only=True)
            shape = index["state_dict_metadata"][name].state["size"].arguments[0]
            whole = sides[side].setdefault(rest.removeprefix(prefix), values.new_empty(shape))
            corner = piece.state["offset"].arguments[0]
            whole[tuple(slice(start, start + size) for start, size in zip(corner, values.shape, strict=True))] = values
    return sides["model"] | sides["ema"]


def _fingerprint(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().float().cpu().flatten().contiguous().numpy().data)
