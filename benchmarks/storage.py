"""What 8 and 64 ranks ask of a server: bytes and requests for a pass, a launch and a validation."""

import dataclasses
import gzip
import itertools
import json
import math
import os
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from data import DataConfig, SourceConfig
from data.sources.writers import ShardWriter

from .inputs import Inputs
from .playing import RANKS_A_MACHINE, Server, empty_cache, play, serving
from .timing import require

_SHARDS, _SAMPLE_BYTES, _BATCH = 4, 10_000, 8


def remote_shards(inputs: Inputs) -> None:
    """one pass over 4 remote shards of 5,000 samples by all ranks, which share a cache; bytes are times the shards'"""
    folder, rows = _write_shards(inputs)
    with serving(folder) as server:
        for kind, ranks in itertools.product(("prepared", "counted", "uncounted", "gzipped"), (8, 64)):
            suffix = "tar.gz" if kind == "gzipped" else "tar"
            stored = sum(path.stat().st_size for path in (folder / kind).glob(f"*.{suffix}"))
            source = SourceConfig(f"{server.url}/{kind}/{{00000..{_SHARDS - 1:05d}}}.{suffix}")
            config = DataConfig(train=[source], num_workers=0, cache_dir=empty_cache(inputs.folder))
            costs = []
            for _ in range(2):
                streams = [play(config, rank, ranks, _BATCH) for rank in range(ranks)]
                # Without counts, lanes get equal shares that need not be whole micro-batches.
                turns = [len(range(rank, math.ceil(rows / _BATCH), ranks)) for rank in range(ranks)]
                shown = {
                    key
                    for stream, count in zip(streams, turns, strict=True)
                    for batch in itertools.islice(stream.batches(), count)
                    for key in batch["keys"]
                }
                require(len(shown) == rows or kind == "uncounted", "the rows of a pass")
                requests, sent = server.take_counts()
                costs.append(f"{sent / stored:.2f}x in {requests} requests")
            stretches = streams[0].lanes * streams[0].readings[0].bands
            print(f"  {kind:<10}{ranks:>2} ranks, {stretches} stretches: first {costs[0]}; relaunched {costs[1]}")


def many_files(inputs: Inputs) -> None:
    """requests until each of 64 ranks has a micro-batch, from remote parquet files"""
    folder = inputs.folder / "many"
    folder.mkdir()
    pq.write_table(pa.table({"caption": ["a few words"] * 1000}), folder / "0.parquet")
    most = 20 if inputs.options.small else 10_000
    for number in range(1, most):
        os.link(folder / "0.parquet", folder / f"{number}.parquet")
    with serving(folder) as server:
        for files in (most // 10, most):
            source = SourceConfig(f"datasets://{server.url}/{{0..{files - 1}}}.parquet")
            config = DataConfig(train=[source], num_workers=0, lanes=64, cache_dir=empty_cache(inputs.folder))
            first, again = (_launch(config, server, range(RANKS_A_MACHINE)) for _ in range(2))
            others = _launch(config, server, range(RANKS_A_MACHINE, 64))
            print(
                f"  {files:>6,} files: {first:,} for the first machine's 8 ranks, {others:,} for the other 56 with the "
                f"same cache, and {again:,} for a relaunch of the first machine"
            )


def validation(inputs: Inputs) -> None:
    """bytes that all ranks read for a validation of 512 streamed samples, as times the bytes of those samples"""
    folder, rows = _write_shards(inputs)
    used = min(512, rows // 20)
    used_bytes = used / rows * sum(path.stat().st_size for path in (folder / "uncounted").glob("*.tar"))
    with serving(folder) as server:
        source = SourceConfig(f"{server.url}/uncounted/{{00000..{_SHARDS - 1:05d}}}.tar")
        configs = {
            "data.val": DataConfig(val=[source]),
            "holdout=0.1": DataConfig(train=[dataclasses.replace(source, holdout=0.1)]),
        }
        for (name, config), ranks in itertools.product(configs.items(), (8, 64)):
            config = dataclasses.replace(config, num_workers=0, cache_dir=empty_cache(inputs.folder))
            streams, costs = [play(config, rank, ranks) for rank in range(ranks)], []
            server.take_counts()
            for _ in range(2):
                keys = {key for stream in streams for batch in stream.validation(4, used) for key in batch["keys"]}
                require(len(keys) == used, "the rows of a validation")
                costs.append(server.take_counts()[1] / used_bytes)
            print(f"  {name:<12}{ranks:>2} ranks: {costs[0]:.2f}x the first time, then {costs[1]:.2f}x")


def _launch(config: DataConfig, server: Server, ranks: range) -> int:
    for rank in ranks:
        next(play(config, rank, 64).batches())
    return server.take_counts()[0]


def _write_shards(inputs: Inputs) -> tuple[Path, int]:
    """The same tars as `prepare` writes them, with only counts, with nothing, and gzipped with counts."""
    folder, size, rng = inputs.folder / "remote", 128 if inputs.options.small else 5000, random.Random(0)
    if folder.exists():
        return folder, _SHARDS * size
    with ShardWriter(folder / "prepared", size) as shards:
        for row in range(_SHARDS * size):
            shards.write(f"{row:06d}", {"jpg": rng.randbytes(_SAMPLE_BYTES), "txt": b"a few words"})
    for kind in ("counted", "uncounted", "gzipped"):
        (folder / kind).mkdir()
    for name in shards.counts:
        os.link(folder / "prepared" / name, folder / "counted" / name)
        os.link(folder / "prepared" / name, folder / "uncounted" / name)
        (folder / "gzipped" / f"{name}.gz").write_bytes(gzip.compress((folder / "prepared" / name).read_bytes(), 0))
    (folder / "counted/sizes.json").write_text(json.dumps(shards.counts))
    (folder / "gzipped/sizes.json").write_text(json.dumps({f"{name}.gz": size for name in shards.counts}))
    return folder, _SHARDS * size
