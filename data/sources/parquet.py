"""Parquet files, read in order by row group. A remote file's footer is fetched once and kept in the cache."""

import bisect
import itertools
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from ..errors import DataError
from ..sample import Sample
from .arrow import class_names_of, table_sample
from .base import Opening, Rows, Shard
from .cache import Cache
from .data_file import LARGEST_COPY, DataFile, look_at
from .remote import is_pinned

MOST_COUNTED = 1000  # remote files. Each footer takes two requests, and the Hub allows 5,000 in five minutes
_TAIL, _CHUNK, _BATCH_ROWS = 1 << 16, 1 << 20, 32
_PAGE_ROWS = 1024  # writers look at a page's size only once in so many rows, so pictures make very large pages
_PAGE_COPIES = 3  # as stored, unpacked, and as a dictionary
_LONG_GROUP, _NARROW_ROW = 8192, 2048  # rows, bytes


class ParquetShard(Shard):
    file: DataFile

    def __init__(self, file: DataFile, cache: Cache, edition: object = None) -> None:
        """`edition` changes when the set of files is replaced. It spares a request for each file at each launch."""
        self.path, self.file, self.cache = file.path, file, cache
        self._footer_name = (file.path.partition("?")[0], None if is_pinned(file.path) else edition)
        self._starts: list[int] = []  # of each row group, and then the end
        self._light: list[bool] = []  # can a reader wait inside this row group?

    def count_rows(self) -> None:
        self._footer()
        self.count = self._starts[-1]

    def read(self, row: int = 0, offset: int | None = None) -> Rows:
        return self.read_until(row, None)

    def read_until(self, row: int, stop: int | None, offset: int | None = None) -> Rows:
        footer, starts = self._footer(), self._starts
        stop = starts[-1] if stop is None else min(stop, starts[-1])
        if row >= stop:
            return
        touched = range(bisect.bisect_right(starts, row) - 1, bisect.bisect_left(starts, stop))
        groups = {group: _bytes_of(footer.row_group(group)) for group in touched if starts[group] < starts[group + 1]}
        try:
            with self.file.open(groups[min(groups)].start, groups[max(groups)].stop) as file:
                for group, place in groups.items():
                    wanted = range(max(row, starts[group]), min(stop, starts[group + 1]))
                    for sample in self._read_group(file, footer, group, place, wanted):
                        yield sample, None
        except DataError:
            self.cache.place("footer", self._footer_name).unlink(missing_ok=True)  # the file may have been replaced
            raise

    def next_pause(self, row: int) -> int:
        if not self._starts:
            self._footer()
        group = bisect.bisect_left(self._starts, row) - 1  # the one that holds the row before
        return row if group >= len(self._light) or group < 0 or self._light[group] else self._starts[group + 1]

    def prepare_for_sharing(self) -> int:
        self._footer()
        if self.file.is_remote and not self.file.copy and self.file.size() <= LARGEST_COPY:
            self.file.copy = self.cache.download(self.file)
        return self._starts[-1]

    def _read_group(self, file: IO[bytes], footer: Any, group: int, place: range, wanted: range) -> Iterator[Sample]:
        """All that reading holds is let go before the last rows are given, since the caller may wait there for long."""
        import pyarrow.parquet as pq

        position, samples = self._starts[group], deque[Sample]()
        with ExitStack() as stack:
            stack.callback(pa.default_memory_pool().release_unused)
            if self.file.is_remote and not self.file.copy:
                file = stack.enter_context(self._fetched(file, place))
            try:
                table = pq.ParquetFile(file, metadata=footer, buffer_size=_TAIL, pre_buffer=False)
                names = class_names_of(table.schema_arrow)
                # Arrow's threads would call back into Python, and can block a process that is exiting.
                for batch in table.iter_batches(_BATCH_ROWS, [group], use_threads=False):
                    for row in range(max(position, wanted.start), min(position + batch.num_rows, wanted.stop)):
                        samples.append(table_sample(batch.slice(row - position, 1), self.path, row, names))
                    position += batch.num_rows
                    del batch
                    if position >= wanted.stop:
                        break
                    while samples:
                        yield samples.popleft()
                del table
            except (pa.ArrowException, OSError) as error:
                raise DataError(f"{self.path} is damaged near row {position} ({error})") from None
        while samples:
            yield samples.popleft()

    def _fetched(self, file: IO[bytes], place: range) -> IO[bytes]:
        """A sparse local file with only these bytes. Arrow jumps between columns, and each jump would be a request."""
        local = tempfile.TemporaryFile()  # noqa: SIM115
        local.truncate(self.file.size())
        file.seek(place.start)
        local.seek(place.start)
        for start in range(place.start, place.stop, _CHUNK):
            local.write(file.read(min(_CHUNK, place.stop - start)))
        return local

    def _footer(self) -> Any:
        import pyarrow.parquet as pq

        def store(target: Path) -> None:
            tail = self._read_tail()
            target.write_bytes(self.file.size().to_bytes(8, "little") + tail)

        if self.file.is_remote:
            stored = self.cache.entry("footer", self._footer_name, store).read_bytes()
            self.file.known.size, tail = int.from_bytes(stored[:8], "little"), stored[8:]
        else:
            tail = self._read_tail()
        try:
            footer = pq.read_metadata(pa.BufferReader(b"PAR1" + tail))
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{self.path} is not a whole parquet file ({error})") from None
        self._note_groups([footer.row_group(index) for index in range(footer.num_row_groups)])
        return footer

    def _read_tail(self) -> bytes:
        size = self.file.size()
        tail = self._read_last(min(size, _TAIL), size)
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if not tail.endswith(b"PAR1") or length > size:
            raise DataError(f"{self.path} is not a whole parquet file (it does not end with a footer)")
        return tail[-length:] if length <= len(tail) else self._read_last(length, size)

    def _read_last(self, length: int, size: int) -> bytes:
        with self.file.open(size - length, size) as file:
            return file.read(length)

    def _note_groups(self, groups: list[Any]) -> None:
        starts = [0, *itertools.accumulate(group.num_rows for group in groups)]
        if self._starts and starts != self._starts:
            raise DataError(f"{self.path} changed while it was being read")
        self._starts, self.entrances = starts, len(groups)
        row_bytes = [group.total_byte_size / max(1, group.num_rows) for group in groups]
        sizes = list(zip((group.num_rows for group in groups), row_bytes, strict=True))
        self._light = [rows > _LONG_GROUP and width < _NARROW_ROW for rows, width in sizes]
        largest_page = max((min(rows, _PAGE_ROWS) * width for rows, width in sizes), default=0)
        self.reading_bytes = round(_PAGE_COPIES * largest_page)


def open_parquet(paths: list[str], opening: Opening) -> list[ParquetShard]:
    files = [DataFile(path, opening.limits.network_tries) for path in paths]
    edition = (look_at(files), [file.known.etag for file in files if file.known.etag])
    shards = [ParquetShard(file, opening.cache, edition) for file in files]
    remote = sum(file.is_remote for file in files)
    if remote <= MOST_COUNTED:
        with ThreadPoolExecutor(8 if remote else 1) as pool:
            list(pool.map(ParquetShard.count_rows, shards))
    return shards


def _bytes_of(group: Any) -> range:
    columns = [group.column(index) for index in range(group.num_columns)]
    starts = [min(filter(None, (column.dictionary_page_offset, column.data_page_offset))) for column in columns]
    ends = [start + column.total_compressed_size for start, column in zip(starts, columns, strict=True)]
    return range(min(starts), max(ends))
