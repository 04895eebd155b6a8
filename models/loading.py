"""Opens stored models, with errors that name the file and the cause."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from .base import mark_as_loaded, note_revision, revision_of
from .task import ModelError


def read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """An export's own JSON file, refused if a later release wrote it."""
    try:
        values = json.loads(path.read_bytes())
        version = int(values.pop("format"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is not the config of an export: {error!r}") from None
    if version > newest:
        raise ModelError(f"{path} has format {version}, and this release reads up to {newest}: upgrade Triptych")
    return values


def load_exactly(module: nn.Module, weights: dict[str, torch.Tensor], origin: object) -> None:
    """`load_state_dict`, with an error that lists what does not fit. A tied weight is needed once."""
    own = module.state_dict(keep_vars=True)
    covered = {id(own[name]) for name in weights if name in own}
    problems = {
        "missing keys": [name for name, tensor in own.items() if id(tensor) not in covered],
        "unexpected keys": [name for name in weights if name not in own],
        "other shapes": [name for name in own if name in weights and own[name].shape != weights[name].shape],
    }
    if any(problems.values()):
        listed = "; ".join(f"{kind}: {', '.join(names)}" for kind, names in problems.items() if names)
        raise ModelError(f"{origin} does not fit the model. {listed}")
    for name, tensor in weights.items():
        own[name].data = tensor  # shared, not copied, so that memory-mapped weights stay so until they are sharded


def from_pretrained(kind: Any, name: str, key: str, **options: Any) -> Any:
    """`kind.from_pretrained`, with one clear error that names the config key. It never runs the model's own code.

    A Hub name is loaded at its pinned commit, and a model's weights are marked as pretrained: see base.py.
    """
    path = Path(name).expanduser()
    if not path.exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise ModelError(f"{key}: the folder {name} does not exist")
    is_model = hasattr(kind, "from_config") or issubclass(kind, nn.Module)  # the Auto classes are no modules
    if is_model:
        options["output_loading_info"] = True
    if revision := options.pop("revision", None) or revision_of(name):
        options["revision"] = revision
    try:
        loaded = kind.from_pretrained(str(path) if path.exists() else name, trust_remote_code=False, **options)
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().splitlines()[0]
        where = f"from the Hub at its pinned revision {revision}" if revision else "as a folder or from the Hub"
        raise ModelError(f"{key}: cannot load {name!r} {where}. {reason}") from None
    if not path.exists():
        note_revision(name)
    if is_model:
        loaded, report = loaded
        mark_as_loaded(
            loaded, name, drawn={*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
        )
    return loaded


def enable_recomputation(model: Any) -> None:
    """Activation checkpointing on a transformers model, whose method for it was renamed."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    # The hook that this adds is for the reentrant kind, and would send gradients through frozen towers.
    model.disable_input_require_grads()


@contextmanager
def quiet_loading() -> Iterator[None]:
    """Hide transformers' table of unused weights, where leaving them out is the point."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
