"""A local or remote file of samples, and what is known about it."""

import gzip
import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import IO, Any, TypeVar

from ..errors import DataError, redact
from .paths import is_url
from .remote import Known, RemoteFile, is_pinned
from .sharing import shared

T = TypeVar("T")
_HEAD = 32 << 10
_LOCAL_BUFFER = 1 << 16
_GZIP = b"\x1f\x8b"
SPOT_CHECKS = 4  # remote files of a source that are looked at in every launch
LARGEST_COPY = 4 << 30  # bytes


class DataFile:
    def __init__(self, path: str, tries: int, size: int | None = None) -> None:
        self.path, self.tries, self.known = path, tries, Known(size)
        self.is_remote = is_url(path)
        self.copy: str | None = None  # a download, which is read in its place
        self._size_on_disk: int | None = None
        self._head: str | None = None
        self._gzipped: bool | None = None

    @contextmanager
    def open(self, start: int = 0, stop: int | None = None, gunzip: bool = False) -> Iterator[IO[bytes]]:
        """The file at byte `start`, for a caller that expects to end at `stop`. Its absence ends the run.

        With `gunzip`, a gzipped file is unpacked, and `start` counts unpacked bytes.
        """
        packed = gunzip and (start or stop) and self.is_gzipped()
        try:
            with self._raw(0, None) if packed else self._raw(start, stop) as file:
                if gunzip and file.tell() == 0:
                    self._gzipped = file.peek(2)[:2] == _GZIP
                unpacked: Any = gzip.GzipFile(fileobj=file) if gunzip and self._gzipped else file
                if packed:
                    unpacked.seek(start)
                yield unpacked
        except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
            raise DataError(f"cannot read {self.path} ({error.strerror or error})") from None

    def is_gzipped(self) -> bool:
        if self._gzipped is None:
            with self.open(0, len(_GZIP)) as file:
                self._gzipped = file.read(len(_GZIP)) == _GZIP
        return self._gzipped

    def size(self) -> int:
        if self.known.size is None or not self.is_remote:
            with self.open(0, len(_GZIP)) as file:
                return file.seek(0, io.SEEK_END)
        return self.known.size

    def head(self) -> str:
        """A remote file's size and a digest of its first bytes. One process fetches them for all."""
        if self._head is None:
            found = shared(("head", self.path), self._fetch_head, is_pinned(self.path))
            self._head, self._gzipped = f"{found['size']} {found['digest']}", found["gzipped"]
            self.known = Known(self.known.size or found["size"], found["etag"])
        return self._head

    def version(self) -> object:
        """Changes when the file does, so it names what is cached about the file."""
        if not self.is_remote:
            with self.open():  # which names a file that is not there
                return stamp(self.path)
        return self.path if is_pinned(self.path) else (redact(self.path), self.head(), self.known.etag)

    def _fetch_head(self) -> dict[str, Any]:
        with self.open(0, _HEAD) as file:
            head = file.read(_HEAD)
        digest = hashlib.sha256(head).hexdigest()[:16]
        return {"size": self.known.size, "etag": self.known.etag, "digest": digest, "gzipped": head[:2] == _GZIP}

    def _raw(self, start: int, stop: int | None) -> io.BufferedReader:
        if self.is_remote and not self.copy:
            return io.BufferedReader(RemoteFile(self.path, self.tries, start, stop, self.known), 1 << 16)
        buffer = min(max((stop or 0) - start, io.DEFAULT_BUFFER_SIZE), _LOCAL_BUFFER)  # a small sample takes one read
        file: Any = open(self.copy or self.path, "rb", buffer)  # noqa: SIM115
        size = os.fstat(file.fileno()).st_size
        if self._size_on_disk not in (None, size):
            file.close()
            raise DataError(
                f"{self.path} was changed while the run was reading it. "
                "Restore it, or launch again to see how to go on with the new file"
            )
        self._size_on_disk = size
        file.seek(start)
        return file


def look_at(files: Sequence[DataFile], all_up_to: int = SPOT_CHECKS) -> list[str]:
    """The heads of a few remote files, or of all if there are not many. Later replies are held to their sizes."""
    changeable = [file for file in files if file.is_remote and not is_pinned(file.path)]
    with ThreadPoolExecutor(8) as pool:
        chosen = changeable if len(changeable) <= all_up_to else spread(changeable, SPOT_CHECKS)
        return list(pool.map(DataFile.head, chosen))


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` items at even distances, the first and the last among them."""
    if len(items) <= count:
        return list(items)
    return [items[index * (len(items) - 1) // (count - 1)] for index in range(count)]


def stamp(path: str) -> tuple[str, int, int]:
    status = os.stat(path)
    return os.path.realpath(path), status.st_size, status.st_mtime_ns
