"""A recipe that decodes nothing, for testing the order of samples."""

import itertools
import json
import math
from contextlib import closing
from functools import partial

import pytest

from data import BadSample, Stream
from data.recipes.base import Recipe
from data.settings import DataConfig, SourceConfig
from tests.support.server import serve
from tests.support.shapes import texts as texts
from tests.support.shapes import write_shards


class Keys(Recipe):
    def __init__(self, token_budget=None, copies=1):
        self.token_budget, self.copies, self.one_example_a_sample = token_budget, copies, copies == 1

    def examples(self, sample, rng, train):
        text = sample.captions()[0]
        if text == "bad":
            raise BadSample("broken", "the test says so")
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
        place = {"rank": rank, "world_size": ranks, "state": state, "probe": rank == 0 and state is None}
        stream = Stream(config, recipe or Keys(), seed=seed, batch_size=batch_size, **place)
        with closing(stream.batches()) as source:
            batches += itertools.islice(source, count)
        states.append(stream.state())
    return sorted(batches, key=lambda batch: batch["index"]), json.loads(json.dumps(Stream.merge(states)))


def read_epochs(config, epochs, *, batch_size=3, step=1, state=None, recipe=None):
    """The micro-batches of a run of `epochs`, and the run's length in steps as it was judged before each step."""
    stream = Stream(config, recipe or Keys(), seed=0, batch_size=batch_size, state=state)
    batches, lengths = [], []
    with closing(stream.batches()) as source:
        while left := stream.batches_left(epochs):
            lengths.append(len(lengths) + math.ceil(left / step))
            batches += itertools.islice(source, step)
    return batches, lengths


def outline(batches):
    return [(batch["index"], batch["keys"], batch["draws"]) for batch in batches]


@pytest.fixture
def write_source(tmp_path):
    """Call it with one of `shapes.KINDS` and the size of each file."""
    with serve(tmp_path) as server:
        yield partial(write_shards, tmp_path, server.url)


def keys_of(batches):
    return [key for batch in batches for key in batch["keys"]]
