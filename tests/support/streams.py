"""A recipe that decodes nothing, for testing the order of samples."""

import itertools
import json
from contextlib import closing

from data import BadSample, Stream
from data.recipes.base import Recipe
from data.settings import DataConfig, SourceConfig


class Keys(Recipe):
    def __init__(self, token_budget=None, copies=1):
        self.token_budget, self.copies = token_budget, copies

    def examples(self, sample, rng, train):
        text = sample.captions()[0]
        if text == "bad":
            raise BadSample("marked_bad", "the test says so")
        return [
            {"draw": rng.random(), "label": sample.label(), "counts": {"tokens": len(text)}} for _ in range(self.copies)
        ]

    def collate(self, examples):
        return {
            "draws": [example["draw"] for example in examples],
            "labels": [example["label"] for example in examples],
        }


def config_of(*sources, **settings):
    train = [source if isinstance(source, SourceConfig) else SourceConfig(str(source)) for source in sources]
    return DataConfig(train=train, **{"num_workers": 0, **settings})


def read(config, count, *, ranks=1, batch_size=3, state=None, recipe=None, seed=0):
    """`count` micro-batches from each rank, in stream order, and the state that a checkpoint would hold."""
    batches, states = [], []
    for rank in range(ranks):
        stream = Stream(
            config, recipe or Keys(), seed=seed, batch_size=batch_size, rank=rank, world_size=ranks, state=state
        )
        with closing(stream.batches()) as source:
            batches += itertools.islice(source, count)
        states.append(stream.state())
    return sorted(batches, key=lambda batch: batch["index"]), json.loads(json.dumps(Stream.merge(states)))


def texts(count, prefix="k"):
    return [(f"{prefix}{index:04d}", {"txt": b"x" * (1 + index * 7 % 11)}) for index in range(count)]


def keys_of(batches):
    return [key for batch in batches for key in batch["keys"]]
