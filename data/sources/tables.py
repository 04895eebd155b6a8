"""Arrow files, memory-mapped and read by position, and parquet files, read in order by row group."""

import bisect
import itertools
import logging
import posixpath
import re
from typing import Any

import pyarrow as pa

from ..errors import BadSample, DataError, redact
from ..sample import Sample, row_key
from .base import Opening, Rows, Shard
from .paths import expand, file_name, open_shard

log = logging.getLogger("triptych")
_SPLITS = {"train": ("train", "training"), "val": ("val", "validation", "valid", "dev"), "test": ("test", "testing")}


class ArrowShard(Shard):
    """An IPC file or stream. Only the drawn row is ever copied out of the mapping."""

    def __init__(self, path: str, local: str) -> None:
        self.path, self.local = path, local
        self._reader: Any = None
        self._held: tuple[int, Any] = (-1, None)
        try:
            before = pa.total_allocated_bytes()
            sizes = [self._batch(index).num_rows for index in range(self._open())]
            # A compressed batch is unpacked whole, which only pays when its rows are read in order.
            self.seekable = pa.total_allocated_bytes() - before < 1 << 20
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{path} is not a whole Arrow IPC file or stream ({error})") from None
        self.starts = [0, *itertools.accumulate(sizes)]
        self.count = self.starts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None, "_held": (-1, None)}

    def get(self, row: int) -> Sample:
        index = bisect.bisect_right(self.starts, row) - 1
        return _sample(self._batch(index).slice(row - self.starts[index], 1), self.path, row)

    def _open(self) -> int:
        mapped = pa.memory_map(self.local)
        is_file = mapped.read(6) == b"ARROW1"
        mapped.seek(0)
        self._reader = pa.ipc.open_file(mapped) if is_file else list(pa.ipc.open_stream(mapped))
        return self._reader.num_record_batches if is_file else len(self._reader)

    def _batch(self, index: int) -> Any:
        if self._reader is None:
            self._open()
        if self._held[0] != index:
            self._held = index, self._reader[index] if isinstance(self._reader, list) else self._reader.get_batch(index)
        return self._held[1]


class ParquetShard(Shard):
    def __init__(self, path: str, tries: int) -> None:
        self.path, self.tries = path, tries
        with open_shard(path, tries) as file:
            footer = self._open(file).metadata
        self.starts = [0, *itertools.accumulate(footer.row_group(i).num_rows for i in range(footer.num_row_groups))]
        self.count = self.starts[-1]

    def read(self, row: int = 0, offset: int | None = None) -> Rows:
        if row >= self.starts[-1]:
            return
        first = bisect.bisect_right(self.starts, row) - 1
        position = self.starts[first]
        with open_shard(self.path, self.tries) as file:
            try:
                # Arrow's threads would call back into Python, and can block a process that is exiting.
                for batch in self._open(file).iter_batches(32, range(first, len(self.starts) - 1), use_threads=False):
                    for index in range(max(0, row - position), batch.num_rows):
                        yield _sample(batch.slice(index, 1), self.path, position + index), None
                    position += batch.num_rows
            except (pa.ArrowException, OSError) as error:
                raise DataError(f"{self.path} is damaged near row {position} ({error})") from None

    def _open(self, file: Any) -> Any:
        import pyarrow.parquet as pq

        try:
            return pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{self.path} is not a whole parquet file ({error})") from None


def open_arrow(opening: Opening) -> list[Shard]:
    tries = opening.limits.network_tries
    paths = []
    for pattern in opening.paths:
        found = expand([pattern], (".arrow",), tries)
        paths += found if pattern.endswith(".arrow") and not opening.config.split else of_split(found, pattern, opening)
    return [ArrowShard(path, opening.cache.local_copy(path, tries)) for path in paths]


def of_split(paths: list[str], folder: str, opening: Opening) -> list[str]:
    """The files whose names or subfolders carry the wanted split. Where none names any split, all of them."""
    inside = [path[len(folder) :] if path.startswith(folder) else file_name(path) for path in paths]

    asked = (opening.config.split or opening.role).lower()
    meaning = {word: split for split, words in _SPLITS.items() for word in words}
    wanted = meaning.setdefault(asked, asked)
    word = re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, sorted(meaning, key=len, reverse=True)))})(?![a-z])")
    # The last such word counts: `pre_train_val.arrow` is for validation.
    splits = [meaning[found[-1]] if (found := word.findall(name.lower())) else None for name in inside]
    present = sorted(set(filter(None, splits)))
    if wanted in present:
        if unnamed := [name for name, split in zip(inside, splits, strict=True) if split is None]:
            log.warning(
                "%s: %d files name no split and are left out, such as %s", redact(folder), len(unnamed), unnamed[0]
            )
        return [path for path, split in zip(paths, splits, strict=True) if split == wanted]
    if not present and opening.config.split in (None, "train"):
        return paths
    raise DataError(
        f"{folder} has no {wanted} files; its splits are {', '.join(present) or 'not named'}. Set the source's split"
    )


def _sample(one_row: Any, path: str, row: int) -> Sample:
    sample = Sample(f"{file_name(path)}:{row}", {}, f"{path} row {row}", posixpath.dirname(path))
    try:
        sample.fields = one_row.to_pylist()[0]
    except (UnicodeError, OverflowError) as error:
        sample.error = BadSample("bad_row", f"a value cannot be read ({error})")
    sample.key = row_key(sample.fields, sample.key)
    return sample
