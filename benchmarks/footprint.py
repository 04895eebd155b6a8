"""What one rank holds while it reads: memory and open files."""

import itertools
import os
import random
import resource
import threading
from contextlib import closing, suppress

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from data import DataConfig, SourceConfig
from data.sources.writers import ShardWriter
from data.stream.summary import memory_and_disk

from .inputs import Inputs
from .playing import play

_USUAL_FILE_LIMIT = 1024


def parquet_memory(inputs: Inputs) -> None:
    """the peak private memory of one rank's 4 workers, on 32 parquet files of 4 row groups of 100 MB"""
    folder, rng = inputs.folder / "wide", random.Random(0)
    folder.mkdir()
    rows = 10 if inputs.options.small else 1000
    group = pa.table({"image": [rng.randbytes(100_000) for _ in range(rows)], "caption": ["a few words"] * rows})
    with pq.ParquetWriter(folder / "0.parquet", group.schema) as writer:
        for _ in range(4):
            writer.write_table(group)
    for number in range(1, 32):
        os.link(folder / "0.parquet", folder / f"{number}.parquet")
    del group
    for ranks in (1, 8, 64):
        stream = play(DataConfig(train=[SourceConfig(str(folder))]), ranks - 1, ranks, batch_size=8)
        pa.default_memory_pool().release_unused()
        with closing(_Watch()) as watch, closing(stream.batches()) as batches:
            list(itertools.islice(batches, 2 * stream.lanes // ranks))
        memory, disk = memory_and_disk(stream)
        print(
            f"  {ranks:>2} ranks: {watch.peak / 1e6:,.0f} MB. Start-up prints {memory / 1e6:,.0f} MB, "
            f"and {disk / 1e6:,.0f} MB in temporary files"
        )


def open_files(inputs: Inputs) -> None:
    """the most files that one process has open, with no workers and under the usual limit of 1,024"""
    folder, scale = inputs.folder / "narrow", 8 if inputs.options.small else 1
    folder.mkdir()
    # Long row groups, in which a reader waits with its file open.
    pq.write_table(pa.table({"caption": ["a few words"] * 10_000}), folder / "rows.parquet")
    with ShardWriter(folder / "shards", 5000) as shards:
        for row in range(20_000 // scale):
            shards.write(str(row), {"txt": b"a few words"})
    cases = {
        "parquet sources": ([SourceConfig(str(folder / "rows.parquet"), weight=1)] * (40 // scale), 32),
        "source of tars that are read in order": (
            [SourceConfig(str(folder / "shards"), sequential=True)],
            1024 // scale,
        ),
    }
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_USUAL_FILE_LIMIT, limits[1]), limits[1]))
    try:
        for name, (sources, lanes) in cases.items():
            config = DataConfig(train=sources, lanes=lanes, num_workers=0, shuffle_block=8)
            with closing(play(config, 0, 1, batch_size=2 * len(sources), probe=False).batches()) as batches:
                most = max(psutil.Process().num_fds() for _ in itertools.islice(batches, lanes))
            print(f"  {len(sources)} {name}, {lanes:,} lanes: {most}")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


class _Watch:
    """Samples what this process's children hold beyond what they were forked with."""

    def __init__(self) -> None:
        self.peak, self._inherited, self._done = 0, _private(psutil.Process()), threading.Event()
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()

    def close(self) -> None:
        self._done.set()
        self._thread.join()

    def _sample(self) -> None:
        children: list[psutil.Process] = []
        for turn in itertools.count():
            if self._done.wait(0.02):
                return
            with suppress(psutil.NoSuchProcess):
                children = children if turn % 10 else psutil.Process().children(recursive=True)
                self.peak = max(self.peak, sum(max(0, _private(child) - self._inherited) for child in children))


def _private(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared
