"""Parquet files, read in order by row group."""

import bisect
import itertools
from typing import Any

import pyarrow as pa

from ..errors import DataError
from .arrow import table_sample
from .base import Rows, Shard
from .paths import open_shard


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
                        yield table_sample(batch.slice(index, 1), self.path, position + index), None
                    position += batch.num_rows
            except (pa.ArrowException, OSError) as error:
                raise DataError(f"{self.path} is damaged near row {position} ({error})") from None

    def _open(self, file: Any) -> Any:
        import pyarrow.parquet as pq

        try:
            return pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{self.path} is not a whole parquet file ({error})") from None
