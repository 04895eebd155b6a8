"""What must not grow with the data: the time to resume, a worker's memory, and the time to open an Arrow file."""

import itertools
import json
import multiprocessing
import os
import random
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from data import Stream
from data.recipes.base import Batch, Example, Recipe
from data.sample import Sample
from data.settings import DataConfig, SourceConfig
from data.sources.writers import ArrowWriter, ShardWriter

from .inputs import Inputs
from .timing import interleave, require

_KINDS, _BATCH, _LANES = ("shards", "arrow", "annotations"), 10, 32


class _Raw(Recipe):
    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        return [{"text": sample.captions()}]

    def collate(self, examples: list[Example]) -> Batch:
        return {}


def resume(inputs: Inputs) -> None:
    """from opening the stream to a batch from every lane, after 10,000 samples and after 1,000,000"""
    early, late = (320, 640) if inputs.options.small else (10_240, 1_000_000)
    for kind in _KINDS:
        path = _source(inputs, kind, 11)
        stream = _open(path)
        batches = stream.batches()
        for _ in range(early // _BATCH):
            next(batches)
        # Reading a million samples only to get their cursors would take minutes, so they are written down.
        states = {count: _after(stream.state(), count) for count in (early, late)}
        require(
            _first_keys(path, states[early]) == [next(batches)["keys"] for _ in range(_LANES)],
            "written cursors and real ones",
        )
        seconds = interleave(
            {str(count): partial(_first_keys, path, state) for count, state in states.items()}, inputs.rounds
        )
        first, second = seconds.values()
        print(f"  {kind:<14}{first * 1e3:6.0f} ms, then {second * 1e3:.0f} ms: {second / first:.2f} times the cost")


def memory(inputs: Inputs) -> None:
    """a fresh worker's growth in private memory over opening a source and reading 20,000 samples"""
    for kind in _KINDS:
        paths = [_source(inputs, kind, copies) for copies in (1, 10)]
        for path in paths:
            _open(path)  # builds the index, which one process does for all
        small, large = (_in_fresh_process(path, 100 if inputs.options.small else 20_000)[1] for path in paths)
        print(f"  {kind:<14}{small / 1e6:6.1f} MB at 100,000 rows, {large / 1e6:.1f} MB at 1,000,000")


def large_arrow(inputs: Inputs) -> None:
    """opening one Arrow file of images, and reading a first batch"""
    path, (picture, text) = inputs.folder / "large.arrow", inputs.photos[0]
    with ArrowWriter(path, "train") as writer:
        for index in range(int(1e6 if inputs.options.small else 2.3e9) // len(picture)):
            writer.write(str(index), picture, [text])
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # out of the page cache
    seconds, grown = _in_fresh_process(path, _BATCH)
    print(f"  {path.stat().st_size / 1e9:.1f} GB in {seconds:.2f} s, with {grown / 1e6:.0f} MB more private memory")
    path.unlink()


def _source(inputs: Inputs, kind: str, copies: int) -> Path:
    """`copies` times 100,000 small rows: as that many shards, or as one Arrow or JSON Lines file."""
    rows = 100 if inputs.options.small else 100_000
    path = (
        inputs.folder
        / {"shards": f"shards{copies}", "arrow": f"rows{copies}.arrow", "annotations": f"rows{copies}.jsonl"}[kind]
    )
    if kind == "annotations":
        with path.open("w") as file:
            file.writelines(
                json.dumps({"id": row, "image": f"{row}.jpg", "caption": "a few words"}) + "\n"
                for row in range(rows * copies)
            )
    elif kind == "arrow":
        with ArrowWriter(path, "train") as table:
            for row in range(rows * copies):
                table.write(str(row), b"x" * 64, ["a few words"])
    else:
        if not (one := inputs.folder / "one_shard").exists():
            with ShardWriter(one, rows) as shards:
                for row in range(rows):
                    shards.write(str(row), {"txt": b"a few words"})
        path.mkdir(exist_ok=True)
        for copy in range(copies):
            os.link(one / "00000.tar", path / f"{copy}.tar")
    return path


def _open(path: Path, state: dict[str, Any] | None = None) -> Stream:
    return Stream(
        DataConfig(train=[SourceConfig(str(path))], num_workers=0), _Raw(), seed=0, batch_size=_BATCH, state=state
    )


def _after(state: dict[str, Any], samples: int) -> dict[str, Any]:
    cursor = {"readers": [(0, 0, samples // _LANES, None)], "tallies": {}}
    return state | {"next": samples // _BATCH, "cursors": dict.fromkeys(map(str, range(_LANES)), cursor)}


def _first_keys(path: Path, state: dict[str, Any]) -> list[list[str]]:
    return [batch["keys"] for batch in itertools.islice(_open(path, state).batches(), _LANES)]


def _in_fresh_process(path: Path, samples: int) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_read, path, samples).result()


def _read(path: Path, samples: int) -> tuple[float, int]:
    """Seconds, and the growth of memory that is not mapped from files."""
    before, started = psutil.Process().memory_info(), time.perf_counter()
    batches = _open(path).batches()
    for _ in range(samples // _BATCH):
        next(batches)
    after = psutil.Process().memory_info()
    return time.perf_counter() - started, (after.rss - after.shared) - (before.rss - before.shared)
