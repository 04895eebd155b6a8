"""The manual's commands and examples run, and the wheel works from another folder."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import zipfile
from unittest import mock

import pytest

from data.sources import OPENERS
from models import SCORES
from tests.support import files, jobs, manual
from tests.support.streams import config_of, keys_of, read
from tools.keys import key_tables
from training.optimizers.kinds import KINDS

PAGES = [jobs.ROOT / "README.md", jobs.ROOT / "CONTRIBUTING.md", *sorted((jobs.ROOT / "docs").rglob("*.md"))]


def test_the_configuration_page_lists_every_key():
    assert (jobs.ROOT / "docs/configuration.md").read_text().endswith(key_tables())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(jobs.ROOT)))
def test_links_and_named_files_exist(page):
    text = page.read_text()
    for target, _, heading in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", text)):
        assert (page.parent / target).exists()
        assert not heading or heading in anchors(page.parent / target if target else page)
    assert not [
        name
        for name in re.findall(
            r"\b(?:configs|data|models|training|tests|examples|benchmarks)/[\w/]+\.(?:yaml|py|sh)", text
        )
        if not (jobs.ROOT / name).exists()
    ]


def test_the_readme_s_jobs_run(parts, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos/images").mkdir(parents=True)
    for index in range(30):
        (tmp_path / f"photos/images/sample_{index}.jpg").write_bytes(files.jpeg(index))
    (tmp_path / "photos/captions.csv").write_text("".join(f"sample_{index}.jpg,a red square\n" for index in range(30)))
    short = ["train.steps=2", "train.global_batch_size=2", "train.micro_batch_size=2", "data.num_workers=0"]
    small = [f"model.name={parts.smolvlm}", "data.max_pixels=1024", "metrics.max_new_tokens=2", *short]
    for line in manual.commands("README.md"):
        name, *words = shlex.split(line.replace("--val-last 200", "--val-last 5"))
        manual.run(name, *words, *(small if name in ("check", "train_vlm") else []))
    assert "25 samples" in capsys.readouterr().out and (tmp_path / "evaluation/predictions.jsonl").exists()
    assert {run.name for run in (tmp_path / "runs").iterdir()} == {"trial", "vlm_smolvlm_256m"}


def test_the_manual_s_fork_trains_with_the_manual_s_optimizer_and_score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.save_named_blocks("docs/extending.md", tmp_path)
    short = ["train.steps=2", "eval.max_samples=4", "metrics.max_new_tokens=2", "data.val.0.take=4"]
    train, evaluate = map(shlex.split, manual.commands("docs/extending.md"))
    with mock.patch.dict(SCORES), mock.patch.dict(KINDS):
        runpy.run_path("sgd.py")
        runpy.run_path("first_word.py")
        manual.run(*train, *short, "optimizer.kind=sgd", "metrics.scores=[first_word]")
        manual.run(*evaluate)
    last, found = jobs.metrics("runs/calm")[-1], json.loads((tmp_path / "evaluation/metrics.json").read_text())
    assert found["val/loss"] == pytest.approx(last["val/loss/text"] + 0.1 * last["val/loss/calm"])
    assert found["val/large"] == pytest.approx(last["val/large"]) and "val/first_word" in found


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
    manual.save_named_blocks("docs/extending.md", tmp_path)
    runpy.run_path(str(tmp_path / "lines.py"))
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
