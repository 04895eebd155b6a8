import itertools
import json
import os
import subprocess
import sys

import pytest

from data import DataError, errors, make_loader
from data.media.video import FrameSampling, read_video
from data.sample import Sample
from data.settings import Limits
from data.sources import remote
from tests.support import files, jobs
from tests.support.hub import Hub
from tests.support.server import serve
from tests.support.streams import config_of, keys_of, read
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
from tests.support.streams import config_of, keys_of, read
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
