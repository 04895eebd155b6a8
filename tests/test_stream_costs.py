"""What reading costs in processes, bytes, requests and open files does not grow with lanes or ranks."""

import itertools
import os
from contextlib import closing

import psutil
import pytest
import torch

from data import DataError, Stream, make_loader
from data.settings import DataConfig, SourceConfig
from data.sources import parquet
from data.sources.base import Source
from data.sources.writers import ShardWriter
from data.stream.workers import divide_workers
from tests.support import files
from tests.support.server import serve
from tests.support.streams import Keys, config_of, keys_of, outline, read, texts
from tests.support.streams import write_source as write_source

ROWS = [(key, members | {"jpg": os.urandom(2000)}) for key, members in texts(1024)]


class Processes(Keys):
    def examples(self, sample, rng, train):
        if train and sample.captions() == ["stop"]:
            raise DataError("a helper says so")
        return [example | {"label": os.getpid()} for example in super().examples(sample, rng, train)]


def sent(server, suffix):
    """Bytes of the replies since the last call."""
    replies, server.replies = server.replies, []
    return sum(length for path, length in replies if path.endswith(suffix))


@pytest.mark.parametrize("lanes", [1, 2, 3, 4, 32, 96])
def test_the_workers_asked_for_decode_whatever_the_lanes_of_a_rank(lanes):
    for asked in range(1, 17):
        workers, helpers = divide_workers(asked, lanes, most_reading=4)
        assert lanes % workers == 0 and workers <= 4 and asked <= workers * (helpers or 1) <= asked + 1


def test_helpers_decode_for_a_rank_with_one_lane_and_end_with_it(write_source):
    def last_of_64(workers):
        config = config_of(SourceConfig(path), num_workers=workers)
        stream = Stream(config, Processes(20), seed=0, batch_size=4, rank=63, world_size=64)
        with closing(stream.batches()) as batches:
            return list(itertools.islice(batches, 8)), psutil.Process().children(recursive=True)

    path = write_source("tgz", [640])
    (expected, before), (batches, during) = last_of_64(0), last_of_64(3)
    started = set(during) - set(before)
    decoders = {pid for batch in batches for pid in batch["labels"]}
    assert outline(batches) == outline(expected) and len(started) == 1 + 3
    assert decoders <= {process.pid for process in started}
    assert not psutil.wait_procs(started, timeout=60)[1]


def test_helpers_give_the_pictures_and_video_frames_that_one_process_gives(corpus):
    def batch(workers):
        loader = make_loader(str(corpus / "media.jsonl"), batch_size=6, shuffle=True, num_workers=workers)
        with closing(iter(loader)) as batches:
            return loader.stream.helpers, next(batches)["images"]

    (_, expected), (helpers, got) = batch(0), batch(3)
    assert helpers == 2 and {image.ndim for image in got} == {3, 4}
    torch.testing.assert_close(got, expected)


def test_a_data_error_in_a_helper_reaches_the_trainer(tmp_path):
    config = config_of(files.write_jsonl(tmp_path / "rows.jsonl", [{"caption": "stop"}]), lanes=1, num_workers=2)
    with pytest.raises(DataError, match=r"^a helper says so$"):
        read(config, 1, recipe=Processes())


@pytest.mark.parametrize("writer", ["ours", "sizes.json", "_info.json", "no counts"])
def test_a_pass_over_two_remote_shards_reads_them_once_on_any_number_of_ranks(tmp_path, writer):
    names = ["00000.tar", "00001.tar"]
    with ShardWriter(tmp_path, 512) as shards:
        for row in ROWS:
            shards.write(*row)
    if writer != "ours":
        (tmp_path / "shards.index").unlink()
        splits = {"splits": {"train": {"filenames": names, "shard_lengths": [512, 512]}}}
        files.write_jsonl(tmp_path / writer, [splits if writer == "_info.json" else dict.fromkeys(names, 512)])
    stored = sum((tmp_path / name).stat().st_size for name in names)
    with serve(tmp_path) as server:
        config, fetched, requests = config_of(server.url + "/{00000..00001}.tar", interleave=2), [], []
        for _ in range(2):  # the first launch indexes foreign shards
            options = {"seed": 0, "batch_size": 4, "world_size": 8, "probe": False}
            streams = [Stream(config, Keys(), rank=rank, **options) for rank in range(8)]
            sent(server, ".tar")
            keys = keys_of(batch for stream in streams for batch in itertools.islice(stream.batches(), 32))
            assert sorted(keys) == [key for key, _ in ROWS]
            requests.append(len(server.replies))
            fetched.append(sent(server, ".tar") / stored)
    assert streams[0].train[0].size == (None if writer == "no counts" else 1024)
    assert fetched[0] < (1.05 if writer == "ours" else 2.05) and fetched[1] < 1.05
    assert requests[1] <= 32 * 2 + 2  # a stretch each, and two that cross from one shard into the other


def test_one_rank_fetches_the_footers_and_a_relaunch_none(tmp_path):
    for index in range(12):
        files.write_parquet(tmp_path / f"{index}.parquet", texts(200))
    with serve(tmp_path) as server:
        config, requests = config_of(f"datasets://{server.url}/{{0..11}}.parquet"), []
        for rank in (0, 1, 7, 0):
            assert Stream(config, Keys(), seed=0, batch_size=1, rank=rank, world_size=8).train[0].size == 2400
            requests.append({path for path, _ in server.replies})
            server.replies.clear()
    assert len(requests[0]) == 12 and not requests[1] and not requests[2]
    assert {"/5.parquet", "/8.parquet"} <= requests[0] - requests[3]


def test_very_many_remote_files_are_counted_only_when_asked_and_a_resume_keeps_that(tmp_path, monkeypatch):
    for index in range(12):
        files.write_parquet(tmp_path / f"{index}.parquet", texts(3, f"{index}-"))
    with serve(tmp_path) as server, monkeypatch.context() as patch:
        patch.setattr(parquet, "MOST_COUNTED", 8)
        path = f"datasets://{server.url}/{{0..11}}.parquet"
        first, state = read(config := config_of(path, lanes=2), 4)
        assert state["sources"]["train"][0]["size"] is None
        assert Stream(config_of(SourceConfig(path, count_rows=True)), Keys(), seed=0, batch_size=1).epoch_size() == 36
        patch.undo()
        assert len(set(keys_of(first + read(config, 8, state=state)[0]))) == 36


@pytest.mark.parametrize("kind", ["tgz", "parquet"])
def test_open_files_stay_few_and_closing_them_changes_no_batch(write_source, monkeypatch, kind):
    def batches_and_files():
        before, batches = psutil.Process().num_fds(), Stream(config, Keys(), seed=0, batch_size=3).batches()
        with closing(batches):
            found = outline(itertools.islice(batches, 64)), psutil.Process().num_fds() - before
        assert psutil.Process().num_fds() <= before
        return found

    config = config_of(SourceConfig(write_source(kind, [40] * 16)), lanes=16, shuffle_block=4)
    expected, many = batches_and_files()
    monkeypatch.setattr("data.stream.room._OPEN_FILES", 3)
    got, few = batches_and_files()
    assert got == expected and few <= 3 < 10 < many


def test_streamed_validation_rows_are_fetched_once_for_all_ranks_and_validations(tmp_path):
    path = files.write_tar(tmp_path / "val.tar", ROWS)
    with serve(tmp_path) as server:
        config = DataConfig(val=[SourceConfig(f"{server.url}/val.tar")], num_workers=0)
        streams = [Stream(config, Keys(), seed=0, batch_size=1, rank=rank, world_size=8) for rank in range(8)]
        sent(server, ".tar")
        for _ in range(2):
            keys = keys_of(batch for stream in streams for batch in stream.validation(4, 256))
            assert sorted(keys) == [key for key, _ in ROWS[:256]]
        assert sent(server, ".tar") < 2 * path.stat().st_size / 4


@pytest.mark.parametrize("kind", ["jsonl", "tgz"])
def test_held_out_rows_are_found_once(write_source, monkeypatch, kind):
    config = config_of(SourceConfig(write_source(kind, [200]), holdout=0.1))
    first = keys_of(Stream(config, Keys(), seed=0, batch_size=1).validation(4))
    monkeypatch.delattr(Source, "validates_on")
    assert len(first) > 8 and keys_of(Stream(config, Keys(), seed=0, batch_size=1).validation(4)) == first


@pytest.mark.parametrize("kind", ["arrow", "tgz"])
@pytest.mark.parametrize(("contiguous", "workers"), [(False, 0), (False, 2), (True, 2)])
def test_a_pass_numbers_its_rows_and_leaves_out_those_that_are_done(write_source, kind, contiguous, workers):
    config, shares = config_of(SourceConfig(write_source(kind, [9, 14])), num_workers=workers), []
    for rank in range(2):
        stream = Stream(config, Keys(), seed=0, batch_size=1, rank=rank, world_size=2)
        batches = list(stream.one_pass(stream.train, 4, leave_out=range(6), contiguous=contiguous))
        rows = [row for batch in batches for row, _ in batch["positions"]]
        assert keys_of(batches) == [f"k{row:04d}" for row in rows]
        shares.append(rows)
    assert sorted(shares[0] + shares[1]) == list(range(6, 23))
    assert (shares[0][-1] < shares[1][0]) == contiguous
