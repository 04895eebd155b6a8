import itertools
import json
import random
from collections import Counter
from pathlib import Path

import pytest

from data import DataError, Stream
from data.settings import DataConfig, SourceConfig
from data.stream.reader import Reader
from data.stream.shuffle import permute
from tests.support import files
from tests.support.shapes import KINDS
from tests.support.streams import Keys, config_of, keys_of, outline, read, texts
from tests.support.streams import write_source as write_source

SHAPES = {
    "one shard": [40],
    "very uneven": [1, 60, 2, 3],
    "fewer samples than lanes": [2, 1],
    "an empty shard": [9, 0, 14],
    "many": [3] * 19,
}
STORED = [json.loads(line) for line in (Path(__file__).parent / "released/bc7350e.cursors.jsonl").open()]


@pytest.mark.parametrize("shape", [*SHAPES, *range(2)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_once_a_pass_and_none_lost_or_repeated_at_a_resume(write_source, kind, shape):
    rng = random.Random(f"{kind}{shape}")
    sizes = SHAPES.get(shape) or [rng.randint(1, 25) for _ in range(rng.randint(1, 7))]
    lanes = rng.choice([4, 8, 12])
    settings = {
        "lanes": lanes,
        "shuffle_block": rng.randint(1, 9),
        "interleave": rng.randint(1, 3),
        "group_by_length": rng.choice([0, 0, 2]),
    }
    recipe, workers = Keys(rng.choice([None, None, 14]), rng.choice([1, 1, 2])), rng.choice([0, 0, 0, 0, 2, 3])
    config = config_of(SourceConfig(write_source(kind, sizes)), **settings)

    (reading,) = Stream(config, Keys(), seed=0, batch_size=1).readings
    readers = [Reader(reading, lane, 5, config, Keys().length) for lane in range(lanes)]
    for _ in range(3):
        shares = [[sample.key for sample in iter(reader.next, None)] for reader in readers]
        assert sorted(itertools.chain(*shares)) == [key for key, _ in texts(sum(sizes))]
        assert kind == "uncounted" or max(map(len, shares)) - min(map(len, shares)) <= 1

    expected, got, state = read(config, 48, recipe=recipe)[0], [], None
    while len(got) < 32:
        config.shuffle_memory_mb, ranks = rng.choice([0, 512]), rng.choice([1, 2, 4])
        if got and workers:  # once, since starting processes takes most of this test's time
            config.num_workers, ranks, workers = workers, min(ranks, 2), 0
        batches, state = read(config, rng.randint(1, 16 // ranks), ranks=ranks, state=state, recipe=recipe)
        got, config.num_workers = got + batches, 0
    assert outline(got) == outline(expected[: len(got)])


@pytest.mark.parametrize("case", STORED, ids=lambda case: "+".join(source["kind"] for source in case["sources"]))
def test_a_format_1_cursor_goes_on_as_its_release_did_and_keeps_its_holdout(write_source, case):
    sources = [
        SourceConfig(write_source(each["kind"], each["sizes"], name), name, each["weight"], holdout=each["holdout"])
        for name, each in zip("ab", case["sources"], strict=False)
    ]
    config, recipe = config_of(*sources, **case["settings"]), Keys(**case["recipe"])
    got, state = [], case["state"]
    for ranks, count in ((1, 5), (2, 4), (1, 11)):
        batches, state = read(config, count, ranks=ranks, state=state, recipe=recipe)
        got += batches
    assert [[" ".join(batch["keys"]), round(sum(batch["draws"]), 4)] for batch in got] == case["following"]
    for stored in ({"state": state}, {"holdout_version": 1}):
        held_out = keys_of(Stream(config, recipe, seed=0, batch_size=3, **stored).validation(8))
        assert held_out == case["held_out"].split()


def test_a_state_of_a_later_format_is_refused(write_source):
    config = config_of(SourceConfig(write_source("tar", [9])))
    with pytest.raises(DataError, match="format 3, of a later release"):
        read(config, 1, state=read(config, 1)[1] | {"format": 3})


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_bijection(size):
    order = [permute(position, size, 99) for position in range(size)]
    assert sorted(order) == list(range(size))
    assert size < 16 or order != [permute(position, size, 100) for position in range(size)]


@pytest.mark.parametrize("settings", [{}, {"one_source_batches": True}])
@pytest.mark.parametrize("weights", [(None, None), (1, 3)])
def test_a_packed_mixture_resumes_at_every_point(write_source, weights, settings):
    paths = write_source("tgz", [11, 6], "a"), write_source("arrow", [30], "b")
    config = config_of(
        *(SourceConfig(path, weight=weight) for path, weight in zip(paths, weights, strict=True)),
        lanes=2,
        shuffle_block=4,
        **settings,
    )
    recipe = Keys(token_budget=20, copies=2)
    expected, got, state = read(config, 30, recipe=recipe)[0], [], None
    for _ in range(30):
        batches, state = read(config, 1, recipe=recipe, state=state)
        got += batches
    assert outline(got) == outline(expected)
    assert all(2 * (20 - 11) < sum(batch["counts"]["tokens"]) <= 3 * 20 for batch in got)
    assert sum(sum(cursor["tallies"].values()) for cursor in state["cursors"].values()) == len(keys_of(got))


def test_another_micro_batch_size_loses_and_repeats_nothing(write_source):
    config = config_of(SourceConfig(write_source("tgz", [50, 46])), lanes=4, shuffle_block=5)
    first, state = read(config, 8, batch_size=3)
    second, _ = read(config, 4, batch_size=9, ranks=2, state=state)
    assert sorted(keys_of(first + second)) == [key for key, _ in texts(96)]


def test_concatenated_sources_give_each_sample_once_and_mix(write_source):
    config = config_of(
        SourceConfig(write_source("tar", [24], "a")), SourceConfig(write_source("parquet", [72], "b")), lanes=4
    )
    batches = read(config, 32)[0]
    assert sorted(keys_of(batches)) == [key for key, _ in texts(24, "a") + texts(72, "b")]
    assert {key[0] for key in keys_of(batches[:8])} == {"a", "b"}


def test_a_weight_is_the_chance_of_a_draw_and_sets_the_epoch(write_source):
    config = config_of(
        SourceConfig(write_source("tar", [10], "a"), "a", 3), SourceConfig(write_source("arrow", [200], "b"), "b", 1)
    )
    assert Counter(key[0] for key in keys_of(read(config, 1000)[0]))["a"] / 3000 == pytest.approx(0.75, abs=0.03)
    stream = Stream(config, Keys(), seed=0, batch_size=3)
    assert stream.epoch_size() == 800
    assert "60.00 passes" in stream.describe(800) and "1.00 passes" in stream.describe(800)
    with pytest.raises(DataError, match=r"data\.train\.1 has no weight"):
        config_of(SourceConfig("a", weight=1), SourceConfig("b"))


def test_epochs_are_refused_where_they_cannot_be_counted(write_source, caplog):
    stream = Stream(config_of(SourceConfig(write_source("uncounted", [5], "u"))), Keys(), seed=0, batch_size=1)
    with pytest.raises(DataError, match="unknown"):
        stream.epoch_size()
    assert "shuffle blocks of about" in stream.describe(10) and "no sample counts" in caplog.text


def test_one_source_batches_use_the_source_s_own_size(write_source):
    sources = (
        SourceConfig(write_source("tar", [30], "a"), "a", batch_size=5),
        SourceConfig(write_source("tar", [30], "b"), "b"),
    )
    batches = read(config_of(*sources, one_source_batches=True, lanes=2), 40)[0]
    assert {tuple(batch["sources"]) for batch in batches} == {("a",) * 5, ("b",) * 3}


def test_length_grouping_narrows_the_lengths_of_a_batch(write_source):
    def spread(group):
        batches = read(config_of(SourceConfig(path), lanes=2, shuffle_block=60, group_by_length=group), 40)[0]
        return sum(max(batch["counts"]["tokens"]) - min(batch["counts"]["tokens"]) for batch in batches)

    path = write_source("jsonl", [120])
    assert spread(3) < spread(0) / 5


@pytest.mark.parametrize("name", ["sorted.tar", "sorted.tgz"])
def test_class_sorted_input_gives_mixed_batches(tmp_path, name):
    files.write_tar(
        tmp_path / name,
        [(key, members | {"cls": b"%d" % (index // 128)}) for index, (key, members) in enumerate(texts(1280))],
    )
    batches = read(config_of(tmp_path / name), 20, batch_size=16)[0]
    assert min(len(set(batch["labels"])) for batch in batches) >= 3


def test_a_sample_s_randomness_is_fresh_each_pass_and_follows_the_seed(write_source):
    config = config_of(SourceConfig(write_source("tar", [3])), lanes=1)
    first, second = read(config, 2)[0]
    assert sorted(first["keys"]) == sorted(second["keys"]) and not set(first["draws"]) & set(second["draws"])
    assert not set(first["draws"]) & set(read(config, 1, seed=1)[0][0]["draws"])


@pytest.mark.parametrize("kind", ["tar", "tgz", "uncounted"])
@pytest.mark.parametrize(("ranks", "workers", "cap"), [(1, 0, None), (2, 2, None), (4, 0, 10)])
def test_validation_gives_each_sample_once_in_the_same_batches(write_source, kind, ranks, workers, cap):
    config = DataConfig(val=[SourceConfig(write_source(kind, [9, 0, 14]))], num_workers=workers)
    streams = [Stream(config, Keys(), seed=rank, batch_size=1, rank=rank, world_size=ranks) for rank in range(ranks)]
    keys = [key for key, _ in texts(23)][:cap]
    assert sorted(batch["keys"] for stream in streams for batch in stream.validation(4, cap)) == [
        keys[i : i + 4] for i in range(0, len(keys), 4)
    ]


def test_holdout_keeps_the_rows_of_one_picture_on_one_side(tmp_path):
    rows = [
        {"id": f"{picture}-{n}", "image": f"{picture}.jpg", "caption": "x"} for picture in range(100) for n in range(3)
    ]
    config = config_of(SourceConfig(str(files.write_jsonl(tmp_path / "rows.jsonl", rows)), holdout=0.2))
    held = keys_of(Stream(config, Keys(), seed=0, batch_size=3).validation(5))
    trained = set(keys_of(read(config, 400)[0]))
    assert 30 <= len(held) <= 90 and len(held) + len(trained) == 300
    assert not {key.split("-")[0] for key in held} & {key.split("-")[0] for key in trained}


def test_a_process_count_that_does_not_fit_the_lanes_says_what_would(write_source):
    config = config_of(SourceConfig(write_source("tar", [9])))
    assert read(config, 1, ranks=3)[1]["lanes"] == 96
    with pytest.raises(DataError, match="use 1, 2, 4, 8, 16, 32 processes"):
        read(config, 1, ranks=3, state=read(config, 1)[1])


@pytest.mark.parametrize("workers", [0, 2])
def test_bad_samples_are_counted_logged_and_limited(tmp_path, caplog, workers):
    def source(name, is_bad):
        return files.write_jsonl(
            tmp_path / name, [{"id": f"row{i}", "caption": "bad" if is_bad(i) else "ok"} for i in range(300)]
        )

    batches, state = read(config_of(source("few.jsonl", lambda i: i == 7), lanes=2, num_workers=workers), 100)
    assert (
        "row7" not in keys_of(batches)
        and "source few, sample 'row7'" in caplog.text
        and "few.jsonl line 8" in caplog.text
    )
    assert sum(cursor["tallies"].get("skipped/broken", 0) for cursor in state["cursors"].values()) == 1
    with pytest.raises(DataError, match=r"(?s)max_skipped\.rate.*broken"):
        read(config_of(source("half.jsonl", lambda i: i % 2), num_workers=workers), 100)
    with pytest.raises(DataError, match=r"(?s)no usable sample.*100 x broken"):
        read(config_of(source("all.jsonl", lambda i: True), num_workers=workers), 1)
    config = config_of(source("late.jsonl", lambda i: i > 3), num_workers=workers, lanes=2)
    config.max_skipped.run, config.max_skipped.rate = 5, 1.0
    stream = Stream(config, Keys(), seed=0, batch_size=3, probe=False)
    with pytest.raises(DataError, match="5 samples in a row"):
        list(itertools.islice(stream.batches(), 10))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_programming_error_is_never_skipped(write_source, workers):
    class Buggy(Keys):
        def examples(self, sample, rng, train):
            return {}["typo"] if train else super().examples(sample, rng, train)

    with pytest.raises(KeyError, match="typo"):
        read(config_of(SourceConfig(write_source("tar", [9])), num_workers=workers), 1, recipe=Buggy())


def test_a_cursor_holds_no_samples(write_source):
    state = read(config_of(SourceConfig(write_source("tgz", [400])), lanes=1), 5, recipe=Keys(20))[1]
    assert len(json.dumps(state["cursors"])) < 400 and "k0" not in json.dumps(state)


def test_packed_one_source_batches_still_follow_the_weights(write_source):
    sources = [SourceConfig(write_source("tar", [30], name), name, weight) for name, weight in (("a", 1), ("b", 3))]
    batches = read(config_of(*sources, one_source_batches=True, lanes=1), 400, recipe=Keys(23))[0]
    assert all(len(set(batch["sources"])) == 1 for batch in batches)
    assert sum(batch["sources"][0] == "a" for batch in batches) == pytest.approx(100, abs=25)
