"""Writes shards and Arrow files. A file gets its final name only when it is whole."""

import io
import json
import os
import tarfile
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from .folder import MEDIA_SUFFIXES
from .paths import has_suffix
from .tar import COUNTS_FILE, COUNTS_FORMAT

ARROW_FORMAT = 1


def shard_key(name: str) -> str:
    """A file name or identifier as a WebDataset key, which ends at its first dot."""
    stem = name.rpartition(".")[0] if has_suffix(name, MEDIA_SUFFIXES) else name
    return stem.replace(".", "_").lstrip("/") or "_"


class Writer:
    """A context manager. Leaving it by an exception drops the unfinished file."""

    count = 0
    _file: Any = None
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

    def _partial(self) -> Path:
        return self._final.with_name(f".{self._final.name}.partial")

    def _finish(self) -> None:
        if self._file is not None:
            self._file.close()
            with self._partial().open("rb") as file:
                os.fsync(file.fileno())
            self._partial().rename(self._final)
            self._file = None


class ShardWriter(Writer):
    """`folder/00000.tar` and so on, with their sample counts in `shards.json`."""

    def __init__(self, folder: Path, shard_size: int) -> None:
        self.folder, self.shard_size = folder, shard_size
        self.counts: dict[str, int] = {}

    def write(self, key: str, members: dict[str, bytes]) -> None:
        if self._file is None:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._final = self.folder / f"{len(self.counts):05d}.tar"
            self._file = tarfile.open(self._partial(), "w")  # noqa: SIM115
        for suffix, data in members.items():
            header = tarfile.TarInfo(f"{key}.{suffix}")
            header.size = len(data)
            self._file.addfile(header, io.BytesIO(data))
        self.count += 1
        if self.count % self.shard_size == 0:
            self._finish()

    def _finish(self) -> None:
        if self._file is not None:
            super()._finish()
            self.counts[self._final.name] = self.count - sum(self.counts.values())
            scratch = self.folder / f".{COUNTS_FILE}.partial"
            scratch.write_text(json.dumps({"format": COUNTS_FORMAT, "counts": self.counts}, indent=1))
            scratch.rename(self.folder / COUNTS_FILE)


class ArrowWriter(Writer):
    """One IPC file with the columns that ViLT and SynthText loaders expect, and `label`."""

    def __init__(self, path: Path, split: str, media: str = "image") -> None:
        self._final, self.split, self.media = path, split, media
        columns = {media: pa.large_binary(), "caption": pa.list_(pa.string())}
        columns |= dict.fromkeys(("image_id", "split", "label"), pa.string())
        self.schema = pa.schema(columns, metadata={"triptych_format": str(ARROW_FORMAT)})
        self._rows: list[dict[str, Any]] = []
        self._bytes = 0

    def write(self, key: str, data: bytes, captions: list[str], label: object = None) -> None:
        row = {self.media: data, "caption": captions, "image_id": key, "split": self.split}
        self._rows.append(row | {"label": None if label is None else str(label)})
        self.count, self._bytes = self.count + 1, self._bytes + len(data)
        if len(self._rows) >= 4096 or self._bytes >= 64 << 20:
            self._flush()

    def _flush(self) -> None:
        if self._file is None:
            self._final.parent.mkdir(parents=True, exist_ok=True)
            self._file = pa.ipc.new_file(str(self._partial()), self.schema)
        self._file.write_batch(pa.RecordBatch.from_pylist(self._rows, self.schema))
        self._rows, self._bytes = [], 0

    def _finish(self) -> None:
        if self._rows:
            self._flush()
        super()._finish()
