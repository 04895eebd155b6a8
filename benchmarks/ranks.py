"""How the stream shares its work among 8 and 64 ranks: cores, the rows of an epoch, and tokens."""

import itertools
import json
import math
import os
import random
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from data import DataConfig, Sample, SourceConfig
from data.recipes.base import Batch, Example

from .inputs import Inputs
from .playing import Undecoded, play

_DECODE_SECONDS, _PACK = 0.1, 8192
_MIXTURE = {"captions": (5, 80, 300), "answers": (3, 400, 2000), "videos": (2, 1000, 6200)}  # weight, range of tokens


class _Slow(Undecoded):
    """It sleeps in place of decoding, so that a small machine can stand for a large one."""

    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        time.sleep(_DECODE_SECONDS * train)
        return [{"process": os.getpid()}]

    def collate(self, examples: list[Example]) -> Batch:
        return {"processes": [example["process"] for example in examples]}


def workers(inputs: Inputs) -> None:
    """decoders at work for the last rank, with num_workers=8, micro-batches of one slow sample and default lanes"""
    config = DataConfig(train=[_rows(inputs.folder / "slow.jsonl", [1] * 10_000)], num_workers=8)
    count = 8 if inputs.options.small else 240
    for ranks in (8, 16, 32, 64):
        with closing(play(config, ranks - 1, ranks, recipe=_Slow()).batches()) as batches:
            list(itertools.islice(batches, 32))
            started = time.perf_counter()
            processes = {batch["processes"][0] for batch in itertools.islice(batches, count)}
            busy = count * _DECODE_SECONDS / (time.perf_counter() - started)
        print(f"  {ranks:>2} ranks: {len(processes)} processes decode, and {busy:.1f} are busy on average")


def epochs(inputs: Inputs) -> None:
    """rows that train.epochs=1 never shows, and rows that it repeats"""
    cases = [(200, 4, None, None), (1000, 64, None, None), (10_000, 4, 1024, None), (20_000, 1, None, _PACK)]
    for rows, batch_size, lanes, budget in cases[:2] if inputs.options.small else cases:
        source = _rows(inputs.folder / f"epoch{rows}.jsonl", _mixed_lengths(rows))
        for ranks in (8, 64):
            # The order does not depend on the ranks, so one process plays all of them, a micro-batch each a step.
            config = DataConfig(train=[source], num_workers=0, lanes=lanes or math.lcm(32, ranks))
            stream, shown = play(config, 0, 1, batch_size, Undecoded(budget)), Counter[str]()
            batches, first_guess = stream.batches(), math.ceil(stream.batches_left(1) / ranks)
            while stream.batches_left(1):
                shown.update(key for batch in itertools.islice(batches, ranks) for key in batch["keys"])
            steps = stream.next_index // ranks
            print(
                f"  {rows:>7,} rows, micro-batch {batch_size}{', packed' if budget else ''}, {stream.lanes} lanes, "
                f"{ranks} ranks: {rows - len(shown)} never shown, {shown.total() - len(shown):,} repeated, in {steps} "
                f"steps of {shown.total() / steps:,.0f} rows ({first_guess} steps were expected at launch)"
            )


def balance(inputs: Inputs) -> None:
    """the slowest rank's tokens over the mean, on 50% captions, 30% long answers and 20% video"""
    rng, steps = random.Random(0), 2 if inputs.options.small else 50
    sources = [
        _rows(inputs.folder / f"{name}.jsonl", [rng.randint(fewest, most) for _ in range(5000)], weight=weight)
        for name, (weight, fewest, most) in _MIXTURE.items()
    ]
    config = DataConfig(train=sources, num_workers=0)
    for ranks, budget in itertools.product((8, 64), (None, _PACK)):
        streams = [play(config, rank, ranks, recipe=Undecoded(budget), probe=False).batches() for rank in range(ranks)]
        tokens = [[sum(next(stream)["counts"]["tokens"]) for stream in streams] for _ in range(steps)]
        mean = sum(map(sum, tokens)) / ranks
        line = f"  {ranks:>2} ranks, {'packed' if budget else 'not packed'}: {sum(map(max, tokens)) / mean:.3f}"
        print(line + (f", with rows {mean / steps / budget:.1%} full" if budget else ""))


def _mixed_lengths(count: int) -> list[int]:
    rng = random.Random(0)
    kinds = rng.choices(list(_MIXTURE.values()), [weight for weight, *_ in _MIXTURE.values()], k=count)
    return [rng.randint(fewest, most) for _, fewest, most in kinds]


def _rows(path: Path, lengths: Iterable[int], **settings: Any) -> SourceConfig:
    path.write_text("".join(json.dumps({"id": row, "tokens": tokens}) + "\n" for row, tokens in enumerate(lengths)))
    return SourceConfig(str(path), **settings)
