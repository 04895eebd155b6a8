"""The manual's commands and examples run, and the wheel works from another folder."""

import os
import re
import shlex
import subprocess
import sys
import zipfile

import pytest

from data.sources import OPENERS
from tests.support import files, jobs
from tests.support.streams import config_of, keys_of, read
from tools.keys import key_tables

PAGES = [jobs.ROOT / "README.md", jobs.ROOT / "CONTRIBUTING.md", *sorted((jobs.ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (jobs.ROOT / page).read_text(), re.DOTALL)


def test_the_configuration_page_lists_every_key():
    assert (jobs.ROOT / "docs/configuration.md").read_text().endswith(key_tables())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for target, _, heading in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", text)):
        assert (page.parent / target).exists()
        assert not heading or f"# {heading.replace('-', ' ')}\n" in (page.parent / target).read_text().lower()
    assert not [
        name
        for name in re.findall(r"\b(?:configs|data|models|training|tests)/[\w/]+\.(?:yaml|py|sh)", text)
        if not (jobs.ROOT / name).exists()
    ]


def test_the_readme_s_jobs_run(parts, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos/images").mkdir(parents=True)
    for index in range(30):
        (tmp_path / f"photos/images/sample_{index}.jpg").write_bytes(files.jpeg(index))
    (tmp_path / "photos/captions.csv").write_text("".join(f"sample_{index}.jpg,a red square\n" for index in range(30)))
    short = ["train.steps=2", "train.global_batch_size=2", "train.micro_batch_size=2", "data.num_workers=0"]
    smaller = {  # tiny stand-ins for the Hub's models, and sizes for 30 pictures
        "check": [f"model.name={parts.smolvlm}", "data.max_pixels=1024"],
        "train_vlm": [f"model.name={parts.smolvlm}", "data.max_pixels=1024", "metrics.max_new_tokens=2", *short],
        "train_tokenizer": ["data.val.0.skip=25", *short],
        "train_mlm": [f"model.text={parts.bert}", f"model.vision={parts.vit}", "data.image_size=32", *short],
    }
    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines() if line.startswith("triptych ")]
    assert len(lines) == 10
    for _, name, *words in (shlex.split(line.replace("--val-last 200", "--val-last 5")) for line in lines):
        jobs.run(name if name.startswith("train_") else f"tools.{name}", *words, *smaller.get(name, []))
    assert "25 samples in 1 shard " in capsys.readouterr().out and (tmp_path / "evaluation/predictions.jsonl").exists()


def test_the_example_that_adds_a_loss_trains_its_layer_also_under_fsdp(corpus, tmp_path):
    words = jobs.arguments(
        "vlm", tmp_path / "one", corpus / "shards", "optimizer.part_lr={vision: 0, language: 0}", "optimizer.lr=1e-2"
    )[1:]
    jobs.run("examples.add_a_loss", *words)
    rows = jobs.metrics(tmp_path / "one")
    assert rows[-1]["loss/length"] < rows[0]["loss/length"] / 2
    assert rows[0]["loss"] == pytest.approx(rows[0]["loss/text"] + 0.1 * rows[0]["loss/length"])
    jobs.Job(tmp_path, ["examples.add_a_loss", *words, f"output_dir={tmp_path}/two", "train.parallel=fsdp"], 2).wait()
    jobs.assert_close(jobs.metrics(tmp_path / "two"), rows, 1e-3)


def test_the_example_that_adds_a_source_streams(tmp_path, monkeypatch):
    monkeypatch.setitem(OPENERS, "lines", None)
    exec(blocks("docs/extending.md", "python")[0], {})
    (tmp_path / "corpus.txt").write_text("a\nb\nc\n")
    assert sorted(keys_of(read(config_of(f"lines://{tmp_path}/corpus.txt", lanes=1), 1)[0])) == ["0", "1", "2"]


def test_the_three_packages_never_import_each_other():
    for path in (path for name in ("data", "models", "training") for path in (jobs.ROOT / name).rglob("*.py")):
        assert not re.search(r"^\s*(from|import) (data|models|training|tools)\b", path.read_text(), re.MULTILINE), path


def test_the_wheel_runs_the_demo_from_a_folder_with_its_own_data_and_models(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=jobs.ROOT,
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.partition("/")[0].partition("-")[0] for name in wheel.namelist()} == {"triptych"}
        wheel.extractall(tmp_path / "site")
    for name in ("data", "models"):
        (tmp_path / "work" / name).mkdir(parents=True)
        (tmp_path / "work" / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    options = {
        "cwd": tmp_path / "work",
        "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        "capture_output": True,
        "text": True,
    }
    done = subprocess.run(
        [sys.executable, "-m", "triptych", "train_vlm", "configs/vlm/demo.yaml", "train.steps=1", "data.val=[]"],
        **options,
    )
    assert done.returncode == 0 and (tmp_path / "work/runs/vlm_demo/export/model.safetensors").exists(), done.stderr
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            "from triptych.models import load_visual_tokenizer; from triptych.data import make_loader",
        ],
        **options,
    )
    assert done.returncode == 0, done.stderr
