"""An epoch shows every row, and packing gives every rank the same work."""

import itertools
import math
import random
from collections import Counter

import pytest

from data import Stream
from data.settings import SourceConfig
from data.stream.packing import fullest_row
from tests.support import files, jobs
from tests.support.streams import Keys, config_of, keys_of, read, read_epochs, texts
from tests.support.streams import write_source as write_source


@pytest.mark.parametrize(
    ("sources", "lanes", "batch_size", "step"),
    [
        ({"jsonl": [200]}, None, 4, 8),
        ({"arrow": [1000]}, None, 64, 1),
        ({"arrow": [1500]}, 1024, 2, 256),
        ({"tgz": [5]}, None, 2, 1),
        ({"tgz": [31, 7], "listed": [40], "parquet": [3, 50]}, 8, 3, 2),
    ],
)
@pytest.mark.parametrize("epochs", [1, 2])
def test_an_epoch_shows_every_row_and_repeats_only_what_fills_its_last_step(
    write_source, sources, lanes, batch_size, step, epochs
):
    config = config_of(*(SourceConfig(write_source(kind, sizes, kind)) for kind, sizes in sources.items()), lanes=lanes)
    rows = [key for kind, sizes in sources.items() for key, _ in texts(sum(sizes), kind)]
    batches, lengths = read_epochs(config, epochs, batch_size=batch_size, step=step)
    assert not Counter(rows * epochs) - Counter(keys_of(batches))
    steps = math.ceil(epochs * len(rows) / (batch_size * step))
    assert lengths == [steps] * steps


@pytest.mark.parametrize("recipe", [Keys(40), Keys(40, copies=3), Keys(copies=3)])
@pytest.mark.parametrize("size", [30, 2000])
def test_an_epoch_of_packed_rows_or_many_examples_shows_every_example(write_source, recipe, size):
    config = config_of(SourceConfig(write_source("arrow", [size])), lanes=8)
    batches, lengths = read_epochs(config, 1, batch_size=1, step=2, recipe=recipe)
    shown = Counter(keys_of(batches))
    assert len(shown) == size and min(shown.values()) >= recipe.copies
    if size > 30:
        assert shown.total() < 1.1 * size * recipe.copies
        assert lengths[len(lengths) // 4] == pytest.approx(len(lengths), rel=0.1)


def test_a_packed_epoch_of_few_rows_does_not_wait_for_every_lane(write_source):
    batches = read_epochs(config_of(SourceConfig(write_source("arrow", [200]))), 1, batch_size=1, recipe=Keys(200))[0]
    assert len(set(keys_of(batches))) == 200 and len(keys_of(batches)) < 350


def test_an_epoch_with_bad_and_held_out_rows_shows_all_the_others(tmp_path):
    rows = [{"id": str(n), "image": f"{n}.jpg", "caption": "ok" if n % 10 else "bad"} for n in range(400)]
    config = config_of(SourceConfig(str(files.write_jsonl(tmp_path / "rows.jsonl", rows)), holdout=0.2), lanes=4)
    held_out = keys_of(Stream(config, Keys(), seed=0, batch_size=3).validation(8))
    assert sorted(map(int, {*keys_of(read_epochs(config, 1)[0])} ^ {*held_out})) == [n for n in range(400) if n % 10]


def test_an_epoch_stays_whole_when_a_resume_changes_the_micro_batch(write_source):
    config = config_of(SourceConfig(write_source("tgz", [100, 103])), lanes=4)
    first, state = read(config, 7, batch_size=8)
    assert len(set(keys_of(first + read_epochs(config, 1, batch_size=3, state=state)[0]))) == 203


def test_a_packed_epoch_with_weights_ends_when_the_slowest_source_was_read_once(write_source):
    sources = [SourceConfig(write_source("arrow", [size], name), name, 1) for name, size in (("a", 20), ("b", 300))]
    shown = Counter(key[0] for key in keys_of(read_epochs(config_of(*sources, lanes=2), 1, recipe=Keys(20))[0]))
    assert 300 <= shown["b"] < 315


@pytest.mark.parametrize("weight", [None, 1])
def test_the_length_of_a_packed_run_is_judged_alike_after_a_resume_on_other_ranks(write_source, weight):
    config, recipe = config_of(SourceConfig(write_source("tgz", [300]), weight=weight), lanes=4), Keys(20)
    expected = read_epochs(config, 1.5, recipe=recipe)[1][6] - 6
    options = {"seed": 0, "batch_size": 3, "world_size": 2, "state": read(config, 6, recipe=recipe)[1]}
    first, second = (Stream(config, recipe, rank=rank, **options) for rank in range(2))
    shares = []
    first.batches_left(1.5, lambda share: shares.append(share) or shares)
    assert second.batches_left(1.5, lambda share: [*shares, share]) == expected


def test_a_packed_run_of_one_epoch_trains_on_every_row(corpus, tmp_path, monkeypatch):
    seen, batches = [], Stream.batches

    def recorded(stream, pin_memory=False):
        for batch in batches(stream, pin_memory):
            seen.extend(batch["keys"])
            yield batch

    monkeypatch.setattr(Stream, "batches", recorded)
    length = ["train.steps=null", "train.epochs=1", "train.global_batch_size=2", "train.micro_batch_size=1"]
    jobs.train("vlm", tmp_path, corpus / "table.arrow", *length, "data.pack_tokens=512", "data.max_length=512")
    assert set(seen) == {key for key, _ in files.captioned(75)} and len(seen) < 150


def test_packing_gives_every_rank_nearly_the_same_tokens(tmp_path):
    rng, sources = random.Random(0), []
    for name, weight, fewest, most in (("captions", 5, 8, 30), ("answers", 3, 50, 200), ("videos", 2, 100, 620)):
        rows = [{"caption": "x" * rng.randint(fewest, most)} for _ in range(200)]
        sources.append(SourceConfig(str(files.write_jsonl(tmp_path / f"{name}.jsonl", rows)), name, weight))
    batches = read(config_of(*sources), 20, ranks=8, batch_size=1, recipe=Keys(820))[0]
    tokens = [sum(batch["counts"]["tokens"]) for batch in batches]
    assert max(tokens) <= 820 and sum(tokens) / len(tokens) > 820 / 1.05


def test_a_packed_row_is_the_fullest_that_has_the_oldest_example():
    rng = random.Random(0)
    for _ in range(200):
        sizes = [rng.randint(1, 30) for _ in range(rng.randint(1, 8))]
        subsets = (subset for count in range(8) for subset in itertools.combinations(sizes[1:], count))
        best = max(total for subset in subsets if (total := sizes[0] + sum(subset)) <= 40)
        chosen = fullest_row(sizes, 40)
        assert chosen[0] == 0 and len(set(chosen)) == len(chosen) and sum(sizes[index] for index in chosen) == best
