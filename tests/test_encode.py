import io
import signal

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

from data import make_loader
from data.sources.shard_index import read_index
from models import load_visual_tokenizer
from tests.support import files, jobs, visual
from tools import encode
from training import RunError

OPTIONS = ["--shard-size", "5", "--flip", "eval.batch_size=3", "data.num_workers=0"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A tokenizer, and 21 pictures beside a broken one."""
    folder = tmp_path_factory.mktemp("encode")
    pictures = visual.write_class_folders(folder / "pictures")
    (pictures / "bee/05.png").write_bytes(b"not a picture")
    return visual.write_tokenizer(folder / "tokenizer", "dar"), pictures


@pytest.fixture(scope="module")
def shards(inputs):
    output = inputs[0].parent / "tokens"
    jobs.Job(output.parent, ["tools.encode", *inputs, output, *OPTIONS]).wait()
    return output


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def pixels_of(path):
    return torch.tensor(np.array(Image.open(path))).permute(2, 0, 1) / 127.5 - 1


def test_token_shards_name_their_tokenizer_and_are_an_ordinary_source(inputs, shards):
    model, about = load_visual_tokenizer(inputs[0]), read_index(str(shards)).about
    assert about["tokenizer"]["fingerprint"] == model.fingerprint() and about["classes"] == visual.CLASSES
    (batch,) = make_loader(str(shards))
    pictures = torch.stack([pixels_of(inputs[1] / f"{key}.png") for key in batch["keys"]])
    assert len(pictures) == 21 and torch.equal(batch["codes"], model.encode(pictures))
    assert batch["labels"] == [key.partition("/")[0] for key in batch["keys"]]
    views = {tuple(codes.flatten().tolist()) for codes in model.encode(torch.cat([pictures, pictures.flip(3)]))}
    shuffled = next(iter(make_loader(str(shards), batch_size=256, shuffle=True)))
    drawn = {tuple(codes.flatten().tolist()) for codes in shuffled["codes"]}
    assert drawn <= views and len(drawn) > 30


def test_ten_crops_are_torchvision_s(inputs, tmp_path):
    from torchvision.transforms.functional import ten_crop

    files.write_tar(tmp_path / "in.tar", [("a", {"png": (picture := files.jpeg(0, (20, 20), "PNG"))})])
    jobs.run("tools.encode", inputs[0], tmp_path / "in.tar", tmp_path / "out", "--crops", 5, "--zoom", 1.25, "--flip")
    (sample,) = webdataset.WebDataset(str(tmp_path / "out/00000.tar"), shardshuffle=False)
    expected = load_visual_tokenizer(inputs[0]).encode(torch.stack(ten_crop(pixels_of(io.BytesIO(picture)), 16)))
    stored = np.load(io.BytesIO(sample["codes.npy"]))
    assert sorted(stored.tolist()) == sorted(expected.tolist()) and stored[0].tolist() == expected[4].tolist()


def print_each_key():
    encode_batch = encode.encode_batch

    def printing(batch, *rest):
        print("".join(f"encoding {key}\n" for key in batch["keys"]), end="", flush=True)
        return encode_batch(batch, *rest)

    encode.encode_batch = printing


def test_two_processes_share_the_work_and_write_the_same_bytes(inputs, shards, tmp_path):
    job = jobs.Job(tmp_path, ["tools.encode", *inputs, tmp_path / "out", *OPTIONS], 2, print_each_key)
    assert "21 samples in 5 shards" in job.wait() and "1 skipped" in job.output()
    counts = [log.read_text().count("encoding ") for log in job.logs]
    assert sum(counts) == 21 and min(counts) >= 8 and contents(tmp_path / "out") == contents(shards)


def die_at_the_13th_sample():
    from data.sources.writers import ShardWriter

    write = ShardWriter.write
    ShardWriter.write = lambda self, *sample: signal.raise_signal(9) if self.count == 12 else write(self, *sample)


def test_the_same_command_continues_after_a_kill_and_another_is_refused(inputs, shards, tmp_path):
    words = ["tools.encode", *inputs, tmp_path / "out", *OPTIONS]
    jobs.Job(tmp_path, words, before=die_at_the_13th_sample).wait(-signal.SIGKILL)
    assert not list((tmp_path / "out").glob("*.tar"))
    other = visual.write_tokenizer(tmp_path / "other", "dar", seed=1)
    with pytest.raises(RunError, match="unfinished encoding that differs in its tokenizer"):
        jobs.run("tools.encode", other, *words[2:])
    assert jobs.Job(tmp_path, words, before=print_each_key).wait().count("encoding ") == 11
    assert contents(tmp_path / "out") == contents(shards)


def test_nothing_is_replaced_unasked_and_the_source_never(inputs, tmp_path):
    source = files.write_tar(tmp_path / "in/00000.tar", files.captioned(3)).parent
    before = contents(source)
    with pytest.raises(RunError, match="the source's own shards"):
        jobs.run("tools.encode", inputs[0], source, source, "--overwrite")
    jobs.run("tools.encode", inputs[0], source, tmp_path / "out", "--shard-size", 1)
    with pytest.raises(RunError, match="pass --overwrite"):
        jobs.run("tools.encode", inputs[0], source, tmp_path / "out")
    jobs.run("tools.encode", inputs[0], source, tmp_path / "out", "--overwrite")
    assert [path.name for path in (tmp_path / "out").glob("*.tar")] == ["00000.tar"] and contents(source) == before
