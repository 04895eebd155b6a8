"""Named tensors to and from `torch.distributed.checkpoint`, which reshards them for any number of ranks."""

import dataclasses
import enum
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from ..errors import RunError

_PLAIN = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}
_RECORD_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


class _RecordsOnly(pickle.Unpickler):
    """The checkpoint's index is a pickle, and the stock reader would run whatever it names."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _PLAIN or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        if module in _RECORD_MODULES and "." not in name:
            found = super().find_class(module, name)
            if isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, enum.Enum)):
                return found
        raise pickle.UnpicklingError(f"it names {module}.{name}, which a checkpoint never holds")


class _Reader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> Any:
        path = Path(self.path) / ".metadata"
        try:
            with path.open("rb") as file:
                metadata = _RecordsOnly(file).load()
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise RunError(f"cannot read {path}: {error}") from None
        if not all(isinstance(item, dcp.TensorStorageMetadata) for item in metadata.state_dict_metadata.values()):
            raise RunError(f"{path} lists pickled objects, which a checkpoint never holds")
        return metadata


def stored_shapes(folder: Path) -> dict[str, torch.Size]:
    return {name: item.size for name, item in _Reader(folder).read_metadata().state_dict_metadata.items()}


def save_tensors(tensors: dict[str, torch.Tensor], folder: Path, group: Any) -> None:
    """All ranks of `group` call this, and a failure on one is raised on all."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        try:
            dcp.save(tensors, checkpoint_id=folder, process_group=group, no_dist=group is None)
        except dcp.CheckpointException as error:
            raise OSError(_cause(error)) from None


def load_tensors(tensors: dict[str, torch.Tensor], folder: Path, group: Any = None) -> None:
    """Fill `tensors` in place. Each rank reads only what it holds."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        try:
            dcp.load(tensors, storage_reader=_Reader(folder), process_group=group, no_dist=group is None)
        except dcp.CheckpointException as error:
            raise RunError(f"cannot load {folder}: {_cause(error)}") from None


def _cause(error: Any) -> str:
    """The first failure's root: torch.save hides a full disk behind a message about file positions."""
    failure = next(iter(error.failures.values()))[0]
    while not isinstance(failure, OSError) and failure.__context__:
        failure = failure.__context__
    return str(failure)
