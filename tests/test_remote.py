import itertools
import json
import os
import subprocess
import sys

import pytest

from data import DataError, Stream, errors, make_loader
from data.media.video import FrameSampling, read_video
from data.sample import Sample
from data.settings import Limits
from data.sources import remote, retries
from tests.support import files, jobs
from tests.support.hub import Hub
from tests.support.server import serve
from tests.support.streams import Keys, config_of, keys_of, read
from training import config

KEYS = [key for key, _ in files.captioned(75)]


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_WAIT", 0.001)


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    "path", ["{}/shards/{{0..2}}.tar", "datasets://{}/parquet/train-{{0..2}}.parquet", "{}/table.arrow"]
)
def test_dropped_connections_and_503_lose_no_sample(corpus, path, ranges):
    with serve(corpus, itertools.cycle([503, 3000, 700, 503, 20_000, None]), ranges) as server:
        assert keys_of(make_loader(path.format(server.url))) == KEYS
    assert len(server.requests) > 5


def test_a_read_goes_on_from_the_byte_where_it_stopped(corpus):
    with serve(corpus, itertools.repeat(5000)) as server, remote.RemoteFile(f"{server.url}/shards/0.tar", 2) as file:
        assert file.readall() == (corpus / "shards/0.tar").read_bytes()
    assert [start for _, start, _ in server.requests[:4]] == [0, 5000, 10000, 15000]


def test_429_is_honoured(corpus):
    with serve(corpus, [429]) as server:
        remote.RemoteFile(f"{server.url}/val.tar", 3).close()
    assert server.requests[1][0] - server.requests[0][0] >= 0.4


def test_a_404_and_a_dead_server_are_clear_errors_not_skips(corpus):
    with serve(corpus) as server, pytest.raises(DataError, match=r"cannot read .*gone\.tar.*404"):
        make_loader(f"{server.url}/gone.tar")
    with serve(corpus, itertools.repeat(503)) as server, pytest.raises(DataError, match="after 3 tries"):
        read(config_of(f"{server.url}/val.tar", limits=Limits(network_tries=3)), 1)


def test_json_lines_stream_and_resume_by_byte(tmp_path):
    files.write_jsonl(tmp_path / "train.jsonl", [{"id": key, "caption": "x" * 50_000} for key in KEYS])
    with serve(tmp_path) as server:
        lines = config_of(f"datasets://{server.url}/train.jsonl", lanes=1, shuffle_block=10)
        first, state = read(lines, 12)
        assert sorted(keys_of(first + read(lines, 13, state=state)[0])) == KEYS
    assert server.requests[-1][1] > 0


def test_media_come_from_a_remote_root_or_an_allowed_url_despite_faults(corpus, tmp_path):
    with serve(corpus, itertools.cycle([503, 300, None])) as server:
        rows = [{"image": "picture.jpg"}, {"video": "clip.mp4"}, {"image": f"{server.url}/picture.jpg"}]
        path = str(files.write_jsonl(tmp_path / "rows.jsonl", rows))
        assert len(keys_of(make_loader(path, root=server.url))) == 2
        assert len(keys_of(make_loader(path, root=server.url, allow_urls=True))) == 3


def test_a_token_in_a_url_is_sent_but_never_stored_or_logged(corpus, tmp_path, caplog):
    with serve(corpus, [503]) as server:
        url = server.url.replace("//", "//user:s3cret@") + "/shards/0.tar?signature=s3cret"
        jobs.train("tokenizer", tmp_path, url, "train.steps=2")
        assert len(jobs.train("tokenizer", tmp_path, url.replace("s3cret", "renewed"), "train.steps=3")) == 3
    assert server.requests[0][2]["Authorization"].startswith("Basic ")
    assert "trying again" in caplog.text and "s3cret" not in caplog.text
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]


def test_a_hub_dataset_defaults_to_train_is_pinned_and_explains_gating(tmp_path):
    for commit, prefix in (("a" * 40, "old"), ("b" * 40, "new")):
        files.write_parquet(tmp_path / commit / "data/train-00000-of-00001.parquet", files.captioned(30, prefix))
        files.write_parquet(tmp_path / commit / "data/test-00000-of-00001.parquet", files.captioned(3, "test"))
    (tmp_path / "main").write_text("a" * 40)
    program = f"""
import json, pathlib
from data import DataError
from tests.support.streams import Keys, config_of, keys_of, read
config = config_of("datasets://owner/open", num_workers=2)
first, state = read(config, 2)
pathlib.Path({str(tmp_path / "main")!r}).write_text("b" * 40)
found = [keys_of(batches) for batches in (first, read(config, 2, state=state)[0], read(config, 2)[0])]
try:
    read(config_of("datasets://owner/gated"), 1)
except DataError as error:
    print(json.dumps([*found, str(error)]))
"""
    with serve(tmp_path, handler=Hub) as server:
        environment = os.environ | {
            "HF_ENDPOINT": server.url,
            "HF_HUB_OFFLINE": "0",
            "HF_HOME": str(tmp_path / "home"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        # The time limit also shows that a process which streamed only part of a dataset exits.
        done = subprocess.run(
            [sys.executable, "-c", program], env=environment, cwd=jobs.ROOT, capture_output=True, text=True, timeout=120
        )
    assert done.returncode == 0, done.stderr
    first, resumed, fresh, message = json.loads(done.stdout)
    assert {key[:3] for key in first + resumed} == {"old"} and {key[:3] for key in fresh} == {"new"}
    assert "gated" in message and "hf auth login" in message


@pytest.mark.parametrize("redact", [errors.redact, config.redact])
def test_redaction(redact):
    secret = ["s3://key:se/cret@b/x.tar", "https://token@h/x.tar?a", "abfs://c/x.tar?sig=secret"]
    assert list(map(redact, secret)) == ["s3://b/x.tar", "https://h/x.tar?***", "abfs://c/x.tar?***"]
    for harmless in ("hf://datasets/a/b@main/x.tar", "s3://b/0?.tar", "http://127.0.0.1:80/a@2x.jpg"):
        assert redact(harmless) == harmless


def test_a_malformed_url_in_a_row_is_a_skip(corpus, tmp_path, caplog):
    rows = [{"image": str(corpus / "picture.jpg")}, {"image": "http://[x/a.jpg"}, {"image": "nowhere://a.jpg"}]
    assert len(keys_of(make_loader(str(files.write_jsonl(tmp_path / "rows.jsonl", rows)), allow_urls=True))) == 1
    assert caplog.text.count("not a URL that can be opened") == 2


def test_a_long_wait_for_a_remote_video_is_not_a_timeout(corpus):
    with serve(corpus, [429] * 8) as server:
        sample = Sample("", {}, "", server.url)
        assert len(read_video("clip.mp4", sample, FrameSampling(2), Limits(video_seconds=2.5)).frames) == 2


def web_page(handler, content):
    handler.answer(200, b"<!DOCTYPE html><p>Please try again later</p>", {"Content-Type": "text/html"})


def cut_at_a_line_end(handler, content):
    handler.answer(200, content[: content.index(b"\n", len(content) // 2) + 1], {"Content-Length": None})


def shorter_file(handler, content):
    handler.answer(200, content[: content.index(b"\n", len(content) // 2) + 1])


@pytest.mark.parametrize("fault", [web_page, cut_at_a_line_end, shorter_file])
@pytest.mark.parametrize("name", ["rows.tar", "rows.jsonl"])
def test_a_reply_that_is_not_the_file_is_a_passing_fault(tmp_path, name, fault):
    files.write_tar(tmp_path / "rows.tar", [(key, {"txt": b"a line\n"}) for key in KEYS])
    files.write_jsonl(tmp_path / "rows.jsonl", [{"id": key, "caption": "x"} for key in KEYS])
    with serve(tmp_path) as server:
        stream = Stream(config_of(f"datasets://{server.url}/{name}"), Keys(), seed=0, batch_size=1)
        server.faults = iter([fault, fault])
        assert keys_of(stream.one_pass(stream.train, 8)) == KEYS
        server.faults = itertools.repeat(fault)
        with pytest.raises(DataError, match="after 10 tries"):
            list(stream.one_pass(stream.train, 8))


@pytest.mark.parametrize("headers", [{"RateLimit": '"resolvers";r=0;t=280'}, {}])
def test_the_waits_outlast_a_rate_limit_of_five_minutes(corpus, monkeypatch, headers):
    def limited(handler, content):
        return handler.answer(200, content) if sum(waits) > 280 else handler.answer(429, headers=headers)

    monkeypatch.setattr(retries, "wait", (waits := []).append)
    with serve(corpus, itertools.repeat(limited)) as server, remote.RemoteFile(f"{server.url}/val.tar", 3) as file:
        assert file.readall() == (corpus / "val.tar").read_bytes()
    assert waits == [281] or not headers


def test_a_download_in_a_worker_shows_as_activity(corpus):
    with serve(corpus) as server:
        stream = Stream(config_of(f"{server.url}/val.tar", lanes=1, num_workers=1), Keys(), seed=0, batch_size=1)
        before = stream.activity()
        assert "micro-batch 0 of lane 0" in stream.waiting_for()
        next(stream.batches())
    assert stream.activity() != before
