"""Writes shards and Arrow files. A file gets its final name only when it is whole."""

import contextlib
import json
import os
from pathlib import Path
from typing import IO, Any, Self

import pyarrow as pa

from .folder import MEDIA_SUFFIXES
from .paths import has_suffix
from .shard_index import record_shard


def shard_key(name: str) -> str:
    """A file name or identifier as a WebDataset key, which ends at its first dot."""
    stem = name.rpartition(".")[0] if has_suffix(name, MEDIA_SUFFIXES) else name
    return stem.replace(".", "_").lstrip("/") or "_"


class Writer:
    """A context manager. Leaving it by an exception drops the unfinished file."""

    count = 0
    _file: Any = None  # the format's own writer, while a file is open
    _bytes_out: IO[bytes]
    _final: Path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None:
                self._finish()
        finally:
            if self._file is not None:
                self._partial().unlink(missing_ok=True)
                with contextlib.suppress(OSError, ValueError), self._bytes_out:  # the first error is the one to report
                    self._file.close()

    def _partial(self) -> Path:
        return self._final.with_name(f".{self._final.name}.partial")

    def _open(self, final: Path) -> IO[bytes]:
        final.parent.mkdir(parents=True, exist_ok=True)
        self._final = final
        self._bytes_out = self._partial().open("wb")
        return self._bytes_out

    def _before_rename(self) -> None:
        """The file is whole, and does not have its name yet."""

    def _finish(self) -> None:
        if self._file is None:
            return
        with self._bytes_out:
            self._file.close()
            self._bytes_out.flush()
            os.fsync(self._bytes_out.fileno())
        self._before_rename()
        self._partial().rename(self._final)
        self._file = None


class ShardWriter(Writer):
    """`folder/00000.tar` and so on, with their index. The same samples always give the same bytes.

    Several processes can write to one folder if each has its own `prefix`, or its own numbers from `first` on.
    `about` is JSON that the index keeps. A folder whose index says otherwise is refused.
    """

    def __init__(
        self, folder: Path, shard_size: int, *, prefix: str = "", first: int = 0, about: dict[str, Any] | None = None
    ) -> None:
        self.folder, self.shard_size, self.prefix, self.first = folder, shard_size, prefix, first
        self.about = json.loads(json.dumps(about or {}))  # as it will be read back
        self.counts: dict[str, int] = {}
        self._offsets = [0]

    def write(self, key: str, members: dict[str, bytes]) -> None:
        """The members are stored in the order of their names."""
        if self._file is None:
            self._start()
        self._file.write({"__key__": key, **members})
        self._offsets.append(self._file.tarstream.offset)
        self.count += 1
        if len(self._offsets) > self.shard_size:
            self._finish()

    def _start(self) -> None:
        from webdataset import TarWriter

        name = f"{self.prefix}{self.first + len(self.counts):05d}.tar"
        self._file = TarWriter(self._open(self.folder / name), encoder=False, mtime=0)
        self._offsets = [0]

    def _before_rename(self) -> None:
        # An index entry without its shard is harmless. A shard that nothing describes would not be.
        record_shard(self._final, self._partial().stat().st_size, self._offsets, self.about)
        self.counts[self._final.name] = len(self._offsets) - 1


class ArrowWriter(Writer):
    """One IPC file with the columns that ViLT and SynthText loaders expect, and `label`.

    With `rows` it also has `json`, for samples that are more than captions. That is format 2.
    """

    def __init__(self, path: Path, split: str, media: str = "image", rows: bool = False) -> None:
        self._final, self.split, self.media = path, split, media
        columns = {media: pa.large_binary(), "caption": pa.list_(pa.string())}
        columns |= dict.fromkeys(("image_id", "split", "label"), pa.string())
        if rows:
            columns["json"] = pa.large_string()
        self.schema = pa.schema(columns, metadata={"triptych_format": "2" if rows else "1"})
        self._rows: list[dict[str, Any]] = []
        self._bytes = 0

    def write(
        self, key: str | None, data: bytes | None, captions: list[str], label: object = None, row: str | None = None
    ) -> None:
        values = {self.media: data, "caption": captions, "image_id": key, "split": self.split, "json": row}
        self._rows.append(values | {"label": None if label is None else str(label)})
        self.count, self._bytes = self.count + 1, self._bytes + len(data or b"") + len(row or "")
        if len(self._rows) >= 4096 or self._bytes >= 64 << 20:
            self._flush()

    def _flush(self) -> None:
        if self._file is None:
            self._file = pa.ipc.new_file(self._open(self._final), self.schema)
        self._file.write_batch(pa.RecordBatch.from_pylist(self._rows, self.schema))
        self._rows, self._bytes = [], 0

    def _finish(self) -> None:
        if self._rows:
            self._flush()
        super()._finish()
