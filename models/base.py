"""Remembers which pretrained models this process loaded: the commit of each Hub name, and the weights that they gave.

With that, a checkpoint can leave out frozen weights, and a later process can load the very same ones.
"""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

_revisions: dict[str, str] = {}


class _AsLoaded(NamedTuple):
    """Enough of a weight to see that building the model has since replaced, resized or edited it."""

    origin: str
    shape: torch.Size
    writes: int
    first_values: list[float]


def pin_revisions(revisions: Mapping[str, str]) -> None:
    """From now on, load these Hub names at these commits. Any other name is pinned when it is first loaded."""
    _revisions.clear()
    _revisions.update(revisions)


def pinned_revisions() -> dict[str, str]:
    return dict(_revisions)


def revision_of(name: str) -> str | None:
    """The commit at which this process loads a Hub name. None for a folder, and before the first load."""
    return None if Path(name).expanduser().exists() else _revisions.get(name)


def note_revision(name: str) -> None:
    """After a load from the Hub, whose cache then says which commit the default branch stood for."""
    from huggingface_hub import constants

    reference = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]), "refs", "main")
    if name not in _revisions and reference.is_file():
        _revisions[name] = reference.read_text().strip()


def mark_as_loaded(model: nn.Module, origin: str, drawn: Collection[str]) -> None:
    """`drawn` names the weights that the files lacked, and that were drawn at random."""
    for name, parameter in model.named_parameters():
        if name not in drawn:
            vars(parameter)["_as_loaded"] = _describe(parameter, origin)


def untouched_weights(model: nn.Module) -> dict[str, str]:
    """The parameters that are still as a pretrained model gave them, each with that model's name."""
    origins = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        loaded = vars(parameter).get("_as_loaded")
        if loaded and loaded == _describe(parameter, loaded.origin):
            origins[name] = loaded.origin
    return origins


def _describe(parameter: nn.Parameter, origin: str) -> _AsLoaded:
    # A write through `.data` is not counted, so the values are looked at too: only a few, since the file is mapped.
    row = torch.atleast_1d(parameter.detach())
    while row.ndim > 1 and row.numel():
        row = row[0]
    return _AsLoaded(origin, parameter.shape, parameter._version, row[:64].tolist())
