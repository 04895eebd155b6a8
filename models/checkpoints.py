"""Reads the weights in a run's checkpoint, so that a library user can load a run that has not finished.

`training` writes this format, and a test holds the two sides together.
"""

import io
import json
import logging
import pickle
import re
import zlib
from pathlib import Path
from typing import Any

import torch

from .pickles import InertUnpickler
from .task import ModelError

NEWEST_FORMAT = 1
log = logging.getLogger("triptych")


def read_checkpoint(folder: Path, prefix: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]] | None:
    """The weights below `prefix` (their average, where there is one) and the config. None if there is no checkpoint."""
    steps = [path for path in folder.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", path.name)]
    candidates = [folder] if (folder / "state.json").exists() else sorted(steps, key=lambda path: -int(path.name[5:]))
    for candidate in candidates:
        try:
            state = json.loads((candidate / "state.json").read_bytes())
            if state["format"] > NEWEST_FORMAT:
                raise ModelError(f"{candidate} was written by a later release: upgrade Triptych")
            weights = _read_weights(candidate, state["files"], prefix)
        except ModelError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, pickle.UnpicklingError) as error:
            log.warning("checkpoint %s is damaged (%s)", candidate, error)
            continue
        if not weights:
            raise ModelError(f"{candidate} is a checkpoint of train_{state['config']['task']}.py")
        return weights, state["config"]
    return None


def _read_weights(folder: Path, checksums: dict[str, int], prefix: str) -> dict[str, torch.Tensor]:
    files = {name: (folder / name).read_bytes() for name in checksums}
    for name, data in files.items():
        if zlib.crc32(data) != checksums[name]:
            raise ValueError(f"{name}: its checksum is wrong")
    index = InertUnpickler(io.BytesIO(files[".metadata"])).load().state
    sides: dict[str, dict[str, torch.Tensor]] = {"model": {}, "ema": {}}
    for piece, place in index["storage_data"].items():
        name, where = piece.state["fqn"], place.state
        side, _, rest = name.partition(".")
        if side in sides and rest.startswith(prefix):
            data = files[where["relative_path"]][where["offset"] : where["offset"] + where["length"]]
            values = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            shape = index["state_dict_metadata"][name].state["size"].arguments[0]
            whole = sides[side].setdefault(rest.removeprefix(prefix), values.new_empty(shape))
            corner = piece.state["offset"].arguments[0]
            whole[tuple(slice(start, start + size) for start, size in zip(corner, values.shape, strict=True))] = values
    return sides["model"] | sides["ema"]
