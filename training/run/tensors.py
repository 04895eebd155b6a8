"""Named tensors to and from `torch.distributed.checkpoint`, which reshards them for any number of ranks."""

import dataclasses
import enum
import io
import os
import pickle
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.tensor import DTensor

from ..errors import RunError
from ..parallel import local

Tensors = dict[str, torch.Tensor]
_SYNC_BYTES = 1 << 28  # between flushes to the disk, so that the last one is never a long silence
_SINGLE_PROCESS_WARNING = "torch.distributed is"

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


class _ChecksummedFile(io.FileIO):
    """Unbuffered, so that a process that is forked during a save has nothing to flush."""

    def __init__(self, path: Path, on_write: Callable[[], None]) -> None:
        super().__init__(path, "w")
        self.crc, self._unsynced, self._on_write = 0, 0, on_write

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        self.crc = zlib.crc32(whole, self.crc)
        while rest:
            count = super().write(rest[:_SYNC_BYTES])
            rest, self._unsynced = rest[count:], self._unsynced + count
            if self._unsynced >= _SYNC_BYTES:
                os.fsync(self.fileno())
                self._unsynced = 0
            self._on_write()
        return len(whole)


class _ChecksummingFileSystem(FileSystem):
    def __init__(self, on_write: Callable[[], None]) -> None:
        self.checksums: dict[str, int] = {}
        self._on_write = on_write

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[io.IOBase]:  # type: ignore[override]
        with _ChecksummedFile(path, self._on_write) as file:
            try:
                yield file
            except RuntimeError as error:
                raise _root(error) from None  # an error loses its context on the way to the other ranks
        self.checksums[Path(path).name] = file.crc

    def rename(self, path: Any, new_path: Any) -> None:
        super().rename(path, new_path)
        self.checksums[Path(new_path).name] = self.checksums.pop(Path(path).name)


def share_of(tensors: Tensors, rank: int, size: int) -> Tensors:
    """What this rank writes: its shards, and its part of the tensors that several ranks hold."""

    def is_mine(name: str, tensor: Any) -> bool:
        number = zlib.crc32(name.encode())
        if not isinstance(tensor, DTensor):
            return number % size == rank
        mesh: Any = tensor.device_mesh
        replicated = [axis for axis, placement in enumerate(tensor.placements) if placement.is_replicate()]
        return all(number % mesh.size(axis) == mesh.get_coordinate()[axis] for axis in replicated)

    return {name: tensor.detach() for name, tensor in tensors.items() if is_mine(name, tensor)}


@torch.no_grad()
def copy_to_host(tensors: Tensors, earlier_copy: Tensors) -> Tensors:
    """The memory of `earlier_copy` is used again, since fresh pages cost more than the copying does."""
    copies = {}
    for name, tensor in tensors.items():
        earlier = earlier_copy.get(name)
        if earlier is not None and (earlier.shape, earlier.dtype) == (tensor.shape, tensor.dtype):
            local(earlier).copy_(local(tensor))
            copies[name] = earlier
        else:
            copies[name] = tensor.to("cpu", copy=True)
    return copies


def save_tensors(
    tensors: Tensors, folder: Path, group: Any, on_write: Callable[[], None] = lambda: None
) -> dict[str, int]:
    """Returns the CRC-32 of each file of this rank. All of `group` call this, and a failure on one is raised on all."""
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # copying ahead would use a CUDA stream
    writer.fs = files = _ChecksummingFileSystem(on_write)
    warnings.filterwarnings("ignore", _SINGLE_PROCESS_WARNING)  # for good: catch_warnings is not safe on a thread
    try:
        dcp.save(tensors, storage_writer=writer, process_group=group, no_dist=group is None)
    except dcp.CheckpointException as error:
        raise OSError(_cause(error)) from None
    return files.checksums


def load_tensors(tensors: Tensors, folder: Path, group: Any = None) -> None:
    """Fill `tensors` in place. Each rank reads only what it holds."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _SINGLE_PROCESS_WARNING)
        try:
            dcp.load(tensors, storage_reader=_Reader(folder), process_group=group, no_dist=group is None)
        except dcp.CheckpointException as error:
            raise RunError(f"cannot load {folder}: {_cause(error)}") from None


def _cause(error: Any) -> str:
    return str(_root(next(iter(error.failures.values()))[0]))


def _root(failure: BaseException) -> BaseException:
    """torch.save hides a full disk behind a message about file positions."""
    while not isinstance(failure, OSError) and failure.__context__:
        failure = failure.__context__
    return failure
