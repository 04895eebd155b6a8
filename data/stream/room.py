"""What the lanes of one process share: memory for samples that wait in shuffle blocks, and open files.

Neither changes the order of samples. Past the memory a sample waits on disk, and past the files a reader reconnects.
"""

import os
import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from ..errors import DataError
from ..sample import Sample

OVERHEAD = 1000  # bytes of Python objects around a sample's content
_OPEN_FILES = 256
_SPILL_FILE = 64 << 20  # bytes


class _InMemory(NamedTuple):
    sample: Sample
    size: int


class _OnDisk(NamedTuple):
    file: IO[bytes]  # it has no name, and is gone when its last sample is taken or the process dies
    start: int
    length: int


Held = _InMemory | _OnDisk


class Room:
    def __init__(self, memory: float = float("inf")) -> None:
        self.free_memory, self.free_files = memory, _OPEN_FILES
        self._spill: IO[bytes] | None = None

    def hold(self, sample: Sample, size: int) -> Held:
        if size + OVERHEAD <= self.free_memory:
            self.free_memory -= size + OVERHEAD
            return _InMemory(sample, size + OVERHEAD)
        try:
            if self._spill is None or self._spill.tell() >= _SPILL_FILE:
                self._spill = tempfile.TemporaryFile()  # noqa: SIM115
            start = self._spill.tell()
            pickle.dump(sample, self._spill, pickle.HIGHEST_PROTOCOL)
            self._spill.flush()
        except OSError as error:
            raise DataError(
                f"cannot keep a shuffle block in {tempfile.gettempdir()} ({error.strerror}): point TMPDIR to a larger "
                "disk, or raise data.shuffle_memory_mb"
            ) from None
        return _OnDisk(self._spill, start, self._spill.tell() - start)

    def take(self, held: Held) -> Sample:
        if isinstance(held, _OnDisk):
            return pickle.loads(os.pread(held.file.fileno(), held.length, held.start))
        self.drop(held)
        return held.sample

    def drop(self, held: Held) -> None:
        if isinstance(held, _InMemory):
            self.free_memory += held.size


def content_bytes(sample: Sample) -> int:
    return sum(len(value) if isinstance(value, bytes | str) else 8 for value in leaves(sample.fields))


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value
