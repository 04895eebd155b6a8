import logging
import os
import random
from pathlib import Path

os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    TOKENIZERS_PARALLELISM="false",
)

import pytest
import torch

from tests.support import files

logging.getLogger("c10d-NullHandler-dcp_logger").disabled = True  # pytest would keep two records for each saved tensor


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """One for all test processes, so the demo data is drawn once."""
    base = tmp_path_factory.getbasetemp()
    os.environ["XDG_CACHE_HOME"] = str((base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / "cache")


@pytest.fixture(autouse=True)
def plain_process(request, monkeypatch, caplog):
    """Equality is promised bit for bit on the CPU, so that is where all but the GPU tests run."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.setattr(logging.getLogger("triptych"), "propagate", True)
    caplog.set_level(logging.INFO, "triptych")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("TRIPTYCH_TEST_DATA"):
        pytest.skip("TRIPTYCH_TEST_DATA is not set")
    return Path(os.environ["TRIPTYCH_TEST_DATA"])


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The same 75 captioned pictures as every kind of source, and a file of mixed conversations."""
    folder = tmp_path_factory.mktemp("corpus")
    rows = files.captioned(75)
    for index, part in enumerate((rows[:50], rows[50:70], rows[70:])):
        files.write_tar(folder / "shards" / f"{index}.tar", part)
        files.write_parquet(folder / "parquet" / f"train-{index}.parquet", part)
    files.write_arrow(folder / "table.arrow", rows)
    files.write_tar(folder / "val.tar", files.captioned(11, "v"))
    files.write_video(folder / "clip.mp4")
    (folder / "picture.jpg").write_bytes(files.jpeg(1))
    rng = random.Random(0)

    def row(number, **media):
        return {
            "id": number,
            **media,
            "QA": [{"q": "What is it?", "a": " ".join(rng.choices(files.WORDS, k=rng.randint(1, 9)))}],
        }

    files.write_jsonl(folder / "text.jsonl", [row(number) for number in range(20)])
    rows = []
    for number in range(20):
        image, video = {"image": f"{number}.jpg"}, {"video": f"{number}.mp4"}
        os.link(folder / "picture.jpg", folder / image["image"])
        os.link(folder / "clip.mp4", folder / video["video"])
        rows.append(row(number, **(image, video, image | video)[number % 3]))
    files.write_jsonl(folder / "media.jsonl", rows)
    pair = {"question": "What is it?", "chosen": "a red circle", "rejected": "a blue square"}
    files.write_jsonl(folder / "pairs.jsonl", [pair | {"image": f"{number}.jpg"} for number in range(8)])
    return folder


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """Folders of tiny models of the real classes, which stand where Hub names would."""
    from tests.support import pretrained

    return pretrained.write_all(tmp_path_factory.mktemp("parts"))
