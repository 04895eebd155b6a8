import io
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import webdataset
from PIL import Image

from data import DataError
from models import VLMTask, load_visual_tokenizer, load_vlm
from tests.support import files, jobs
from tests.support.hub import Uploads
from tests.support.server import serve
from tests.support.vlm import chat, recipe_for, stock_inputs
from training import RunError


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for task in ("vlm", "tokenizer", "mlm"):
        jobs.train(
            task,
            folder / task,
            corpus / "shards",
            f"data.val=[{corpus}/val.tar]",
            "eval.generate_samples=11",
            "eval.batch_size=4",
            "optimizer.lr=1e-2",
        )
    return folder


def printed(capsys, *words):
    capsys.readouterr()
    jobs.run(*words)
    return capsys.readouterr().out


@pytest.fixture
def rows(corpus, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (60, 40)).save(tmp_path / "turned.jpg", exif=exif)
    good = [
        {"id": "<b>", "image": "turned.jpg", "caption": "<script>alert(1)</script>"},
        {"id": 2, "video": str(corpus / "clip.mp4"), "caption": "red blue"},
    ]
    return files.write_jsonl(
        tmp_path / "rows.jsonl",
        [good[0], {"image": "gone.jpg", "caption": "red blue"}, good[1], {"image": "turned.jpg", "caption": "red"}],
    )


def test_check_json_reads_one_pass_and_loads_no_weights(rows, capsys, monkeypatch):
    monkeypatch.setattr(VLMTask, "__init__", lambda *_: pytest.fail("the model was built"))
    words = [
        "tools.check",
        "configs/vlm/demo.yaml",
        f"data.train=[{rows}]",
        "data.val=[]",
        "data.frames=2",
        "data.frame_sampling=middle",
        "--json",
    ]
    found = json.loads(printed(capsys, *words, "--samples", 50))
    assert found["skipped"] == {"missing_file": 1, "caption_too_short": 1}
    assert [sample.pop("text").count(sample["target"]) for sample in found["samples"]] == [1, 1]
    assert found["samples"] == [
        {
            "key": "<b>",
            "source": "rows",
            "target": "<script>alert(1)</script><|im_end|>",
            "media": [{"kind": "image", "width": 40, "height": 60, "times": []}],
        },
        {
            "key": "2",
            "source": "rows",
            "target": "red blue<|im_end|>",
            "media": [{"kind": "video", "width": 48, "height": 32, "times": [1.0, 3.0]}],
        },
    ]
    assert len(json.loads(printed(capsys, *words, "--samples", 1))["samples"]) == 1


def test_a_full_check_lists_every_bad_row_and_writes_an_escaped_page(rows, tmp_path, capsys):
    output = printed(
        capsys,
        "tools.check",
        "configs/vlm/demo.yaml",
        f"data.train=[{rows}]",
        "data.val=[]",
        f"output_dir={tmp_path}",
        "data.num_workers=2",
        "--full",
    )
    for expected in (
        "rows.jsonl line 2: missing_file",
        "rows.jsonl line 4: caption_too_short",
        "read 2 samples",
        "median",
        "passes",
        "samples/s",
    ):
        assert expected in output
    page = (tmp_path / "check.html").read_text()
    assert "<mark>&lt;script&gt;alert(1)" in page and "<script" not in page and "<b>" not in page
    assert page.count("<img") == page.count('src="data:image/jpeg') == 9 and " s</figcaption>" in page


@pytest.mark.parametrize("task", ["tokenizer", "mlm"])
def test_check_serves_the_other_scripts(corpus, tmp_path, capsys, task):
    words = [
        "tools.check",
        f"configs/{task}/demo.yaml",
        f"data.train=[{corpus}/shards]",
        "data.val=[]",
        "--samples",
        3,
        "--json",
        "--html",
        tmp_path / "page.html",
    ]
    samples = json.loads(printed(capsys, *words))["samples"]
    assert [sample["media"][0]["width"] for sample in samples] == [32, 48, 32] and (
        tmp_path / "page.html"
    ).read_text().count("<img") == 3
    assert all(bool(sample["target"]) == (task == "mlm") for sample in samples)
    with pytest.raises(DataError, match="no usable sample"):
        jobs.run(*words, "data.train.0.image_field=photo")


@pytest.mark.parametrize("task", ["vlm", "tokenizer", "mlm"])
def test_evaluate_repeats_a_run_s_validation_from_its_export_alone(runs, corpus, tmp_path, capsys, task):
    shutil.copytree(runs / task / "export", tmp_path / "moved")
    expected = {name: value for name, value in jobs.metrics(runs / task)[-1].items() if name.startswith("val/")}
    for words in ([tmp_path / "moved", corpus / "val.tar"], [runs / task]):
        assert json.loads(printed(capsys, "tools.evaluate", *words, "--output", tmp_path / "out")) == pytest.approx(
            expected, abs=1e-5
        )
    assert (tmp_path / "out/samples.png").exists()


def test_evaluate_on_two_processes_saves_each_prediction_once(runs, corpus, tmp_path):
    jobs.run("tools.evaluate", runs / "vlm/export", "--output", tmp_path / "one")
    jobs.Job(tmp_path, ["tools.evaluate", runs / "vlm/export", "--output", tmp_path / "two"], 2).wait()
    one, two = (
        [json.loads(line) for line in (tmp_path / name / "predictions.jsonl").open()] for name in ("one", "two")
    )
    assert one == two and [(row["key"], row["references"]) for row in two] == [
        (key, [m["txt"].decode()]) for key, m in files.captioned(11, "v")
    ]


def stock_prompt(model, row, folder):
    """The stock processor's inputs for a question: those of an answered one, up to the template's generation prompt."""
    recipe = recipe_for(str(model))[0]
    answered = {"messages": [*row["messages"], {"role": "assistant", "content": [{"type": "text", "text": "red"}]}]}
    inputs = stock_inputs(recipe, [answered], folder)
    answer = len(recipe.processor.tokenizer("red<|im_end|>\n").input_ids)
    per_token = ("input_ids", "attention_mask", "mm_token_type_ids")
    return inputs | {name: inputs[name][:, :-answer] for name in per_token}


def test_generate_matches_validation_s_preprocessing(runs, corpus, tmp_path, capsys):
    (tmp_path / "first").write_bytes(files.captioned(1, "v")[0][1]["jpg"])
    jobs.run("tools.evaluate", runs / "vlm", "--output", tmp_path)
    expected = json.loads((tmp_path / "predictions.jsonl").read_text().splitlines()[0])["prediction"]
    assert printed(capsys, "tools.generate", runs / "vlm/export", tmp_path / "first") == expected + "\n"
    row = chat(["clip.mp4", "Which way?"])
    inputs = stock_prompt(runs / "vlm/export", row, corpus)
    model, processor = load_vlm(runs / "vlm")
    new = model.generate(**inputs, max_new_tokens=3, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    words = [runs / "vlm/export", corpus / "clip.mp4", "--prompt", "Which way?", "data.system=Be brief."]
    assert printed(capsys, "tools.generate", *words) == processor.decode(new, skip_special_tokens=True).strip() + "\n"

    assert "4 x 4 codes" in printed(
        capsys, "tools.generate", runs / "tokenizer", tmp_path / "first", "--output", tmp_path / "made.png"
    )
    model, pixels = (
        load_visual_tokenizer(runs / "tokenizer"),
        torch.tensor(np.array(Image.open(tmp_path / "first"))).permute(2, 0, 1)[None] / 127.5 - 1,
    )
    assert (
        np.abs(
            np.asarray(Image.open(tmp_path / "made.png"))
            - (model.decode(model.encode(pixels))[0].permute(1, 2, 0).detach().numpy() + 1) * 127.5
        ).max()
        < 0.51
    )

    filled = printed(
        capsys, "tools.generate", runs / "mlm/export", tmp_path / "first", "--prompt", "red [MASK] top"
    ).split()
    assert len(filled) == 3 and filled[::2] == ["red", "top"] and filled[1] in files.WORDS


def test_encode_keeps_keys_captions_and_labels(runs, tmp_path):
    for index, name in enumerate(("cat/a.1.jpg", "dog/b.jpg")):
        (tmp_path / "in" / name).parent.mkdir(parents=True)
        (tmp_path / "in" / name).write_bytes(files.jpeg(index, (32, 32)))
    (tmp_path / "in/dog/b.txt").write_text("a dog")
    jobs.run("tools.encode", runs / "tokenizer/export", tmp_path / "in", tmp_path / "out")
    cat, dog = webdataset.WebDataset(str(tmp_path / "out/00000.tar"), shardshuffle=False)
    assert (json.loads(cat["json"])["key"], cat["cls"], dog["__key__"], dog["txt"]) == (
        "cat/a.1.jpg",
        b"cat",
        "dog/b",
        b"a dog",
    )
    pixels = torch.tensor(np.array(Image.open(tmp_path / "in/dog/b.jpg"))).permute(2, 0, 1)[None] / 127.5 - 1
    assert np.array_equal(
        np.load(io.BytesIO(dog["codes.npy"])), load_visual_tokenizer(runs / "tokenizer").encode(pixels)[0]
    )


def test_export_writes_any_checkpoint_with_a_card_and_spares_other_folders(runs, tmp_path):
    jobs.run("tools.export", runs / "vlm/checkpoints/step_00000002", tmp_path / "early", "model.export_dtype=bf16")
    card = (tmp_path / "early/README.md").read_text()
    assert "Trained for 2 steps" in card and "shards`" in card and "| val/loss |" in card and "warmup_steps" in card
    assert json.loads((tmp_path / "early/config.json").read_text())["dtype"] == "bfloat16"
    with pytest.raises(RunError, match="not empty and is not an earlier export"):
        jobs.run("tools.export", runs / "vlm", tmp_path)


def test_push_uploads_the_export(runs, tmp_path):
    (tmp_path / "hub").mkdir()
    with serve(tmp_path / "hub", handler=Uploads) as server:
        environment = os.environ | {
            "HF_ENDPOINT": server.url,
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "hf_test",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_XET": "1",
        }
        command = [sys.executable, "-m", "tools.export", runs / "tokenizer", tmp_path / "out", "--push", "owner/model"]
        done = subprocess.run(command, env=environment, cwd=jobs.ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "hf_test" not in done.stdout + done.stderr, done.stderr
    assert b"private" in server.requests[0][1]
    assert {p.name: p.read_bytes() for p in (tmp_path / "hub").iterdir()} == {
        p.name: p.read_bytes() for p in (tmp_path / "out").iterdir()
    }
