"""No launch destroys or misreports earlier work."""

import json
import os
import re
import shutil
import signal
import tarfile
from contextlib import contextmanager

import pytest
import yaml

from tests.support import jobs, small_job, toy
from tests.support.small_job import contents, digest, launches
from training import RunError
from training.step import Stepper


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(run, corpus):
    return lambda *overrides: small_job.train(run, corpus, *overrides)


@contextmanager
def ending_in(step, how=lambda: os.kill(os.getpid(), signal.SIGTERM), raises=SystemExit):
    take_step = Stepper.step

    def stepping(self, number, batches):
        if number == step:
            how()
        return take_step(self, number, batches)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(raises):
        patch.setattr(Stepper, "step", stepping)
        yield


def crashing_in(step):
    return ending_in(step, lambda: 1 / 0, ZeroDivisionError)


@pytest.mark.parametrize("length", ["train.steps=4", "train.epochs=0.4"])
def test_a_finished_run_is_left_as_it_is_and_its_advice_on_sweeps_works(train, run, length, caplog):
    rows = train(length)
    before = contents(run)
    train(length)
    train(length, "log.every=2", "data.num_workers=1")
    assert caplog.text.count("is finished at step 4") == 2
    for edit in ("train.steps=3", "penalty.weight=2", "optimizer.lr=0.5"):
        with pytest.raises(RunError, match=f"(?s)is finished.*{edit.partition('=')[0]}: ") as refusal:
            train(length, edit)
    train(length, "optimizer.lr=0.5", re.search(r"'(output_dir=.*)'", str(refusal.value))[1])
    assert jobs.metrics(run.with_name("run_0.5"))[-1]["lr/model"] == 0.5 != rows[-1]["lr/model"]
    assert contents(run) == before


def test_a_finished_run_without_its_checkpoints_keeps_its_results(train, run, corpus):
    train()
    shutil.rmtree(run / "checkpoints")
    before = contents(run)
    train()
    with pytest.raises(RunError, match=f"checkpoints are gone.*init_from={run}/export"):
        train("train.steps=6")
    with pytest.raises(RunError, match="is finished"):
        train("seed=1")
    assert contents(run) == before
    small_job.train(run.with_name("next"), corpus, f"init_from={run}/export", "train.steps=0")
    assert digest(run.with_name("next") / "export/model.safetensors") == before[run / "export/model.safetensors"]


def test_a_lost_export_is_written_again_and_an_export_option_takes_effect(train, run):
    rows, weights = train(), digest(run / "export/model.safetensors")
    shutil.rmtree(run / "export")
    assert train() == rows and digest(run / "export/model.safetensors") == weights
    assert train("penalty.export_note=hello") == rows and (run / "export/note.txt").read_text() == "hello"
    assert json.loads((run / "export/triptych.json").read_text())["config"]["penalty"]["export_note"] == "hello"


def test_going_back_behind_the_export_keeps_it_and_its_metrics(train, run):
    rows, weights = train(), digest(run / "export/model.safetensors")
    shutil.rmtree(run / "checkpoints/step_00000004")
    assert train() == rows and not (run / "replaced").exists()
    assert [row["lr/model"] for row in train("train.steps=5", "optimizer.lr=0.1")] == [0.01, 0.01, 0.1, 0.1, 0.1]
    assert digest(run / "replaced/export1/model.safetensors") == weights
    assert jobs.metrics(run / "replaced") == rows[2:]


def test_a_stopped_run_can_end_where_it_stands_but_not_before(train, run):
    with ending_in(3):
        train("train.steps=9")
    before = contents(run)
    for edits in (["train.steps=2"], ["train.steps=3", "optimizer.lr=0.5"]):
        with pytest.raises(RunError, match="could not take effect"):
            train(*edits)
    assert contents(run) == before
    train("train.steps=3")
    assert json.loads((run / "export/triptych.json").read_text())["step"] == 3


@pytest.mark.parametrize("from_its_own_export", [False, True])
def test_starting_anew_happens_once(train, run, tmp_path, from_its_own_export):
    first = train()
    command = ["resume=false", "optimizer.lr=0.02"] + [f"init_from={run}/export"] * from_its_own_export
    with ending_in(1):
        train(*command)
    with ending_in(2):
        jobs.run(small_job.__name__, run / "config.yaml")
    train(*command)
    train(*command)
    assert [launch["step"] for launch in launches(run)] == [0, 1, 2]
    assert [path.name for path in tmp_path.glob("run.old*")] == ["run.old1"]
    assert jobs.metrics(tmp_path / "run.old1") == first
    train(*command, "optimizer.lr=0.03")
    assert len(launches(run)) == 1 and len(launches(tmp_path / "run.old2")) == 3


def test_a_moved_folder_s_config_continues_that_folder(train, run, tmp_path):
    train("train.steps=2")
    moved = run.rename(tmp_path / "moved")
    jobs.run(small_job.__name__, moved / "config.yaml", "train.steps=3")
    assert [launch["step"] for launch in launches(moved)] == [0, 2] and not run.exists()
    edited = yaml.safe_load((moved / "config.yaml").read_text()) | {"output_dir": str(tmp_path / "other")}
    (moved / "config.yaml").write_text(yaml.safe_dump(edited))
    jobs.run(small_job.__name__, moved / "config.yaml")
    assert [launch["step"] for launch in launches(tmp_path / "other")] == [0]


def test_an_edit_of_the_saved_config_is_an_edit(train, run):
    train()
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("lr: 0.01", "lr: 0.5"))
    with pytest.raises(RunError, match=r"(?s)is finished.*optimizer.lr: 0.01 -> 0.5"):
        jobs.run(small_job.__name__, run / "config.yaml")


def test_a_released_run_that_saved_resume_false_is_continued_where_it_lies(tmp_path, monkeypatch):
    with tarfile.open(jobs.ROOT / "tests/released/bc7350e.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    moved = (tmp_path / "runs/tokenizer").rename(tmp_path / "moved")
    config = moved / "config.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | {"resume": False}))
    with pytest.raises(RunError, match="is finished"):
        jobs.run("train_tokenizer", config, "optimizer.lr=0.5")
    jobs.run("train_tokenizer", config, "train.steps=3")
    assert [launch["step"] for launch in launches(moved)] == [0, 2] and not (tmp_path / "runs/tokenizer").exists()


def test_metrics_with_no_checkpoint_survive_a_new_start(train, run, tmp_path):
    with crashing_in(3):
        train("checkpoint.every=0")
    first = jobs.metrics(run)
    with crashing_in(2):
        train("checkpoint.every=0")
    assert jobs.metrics(run / "replaced") == first and len(first) == 2
    train("checkpoint.every=0", "seed=1")
    assert len(jobs.metrics(tmp_path / "run.old1")) == 1 and len(launches(run)) == 1


def test_an_edit_takes_effect_or_is_refused(train, run, corpus, caplog):
    train("train.steps=2")
    for edit in ("penalty.applies=false", "seed=1", f"init_from={run}/export"):
        with pytest.raises(RunError, match=f"(?s)cannot resume.*{edit.partition('=')[0]}: "):
            train(edit)
    last = train("penalty.weight=3", "eval.every=7")[-1]
    assert last["loss"] == pytest.approx(3 * last["loss/error"])
    assert launches(run)[-1]["edits"] == ["train.steps: 2 -> 4", "penalty.weight: 1.0 -> 3.0"]
    assert "eval.every: 1000 -> 7 changes nothing" in caplog.text

    other = run.with_name("other")
    small_job.train(other, corpus, "train.steps=2", "penalty.applies=false")
    with pytest.raises(RunError, match=r"penalty.weight: 1.0 -> 3.0 would change nothing: penalty.applies is off"):
        small_job.train(other, corpus, "penalty.applies=false", "penalty.weight=3")


def test_another_job_cannot_continue_a_run(train, run, corpus):
    train("train.steps=2")
    with pytest.raises(RunError, match="job: 'small' -> 'toy'"):
        toy.train(run, corpus / "table.arrow")


def test_files_of_the_user_s_in_a_new_folder_are_kept(train, run):
    (run / "export").mkdir(parents=True)
    (run / "export/notes.txt").write_text("mine")
    (run / "config.yaml").write_text("# mine")
    with pytest.raises(RunError, match="not an earlier export"):
        train()
    assert not jobs.metrics(run)
    (run / "export").rename(run / "notes")
    train()
    assert (run / "replaced/config1.yaml").read_text() == "# mine"


@pytest.mark.parametrize("lists_its_files", [True, False])
def test_files_that_were_added_to_an_export_survive_the_next_one(train, run, lists_its_files, caplog):
    train("train.steps=4")
    train("train.steps=6")
    assert not list(run.glob("*export.old*"))
    own_files = set(os.listdir(run / "export"))
    if not lists_its_files:
        about = json.loads((run / "export/triptych.json").read_text())
        del about["files"]
        (run / "export/triptych.json").write_text(json.dumps(about))
    (run / "export/scores").mkdir()
    (run / "export/scores/metrics.json").write_text("{}")
    (run / "export/model.gguf").write_text("converted")
    train("train.steps=8")
    kept = run / "export.old1"
    assert set(os.listdir(run / "export")) == own_files and set(os.listdir(kept)) == {"scores", "model.gguf"}
    assert (kept / "model.gguf").read_text() == "converted" and (kept / "scores/metrics.json").read_text() == "{}"
    assert f"have moved to {kept}" in caplog.text


def test_the_export_tool_leaves_another_run_s_export_alone(train, run, corpus):
    train()
    small_job.train(run.with_name("other"), corpus, "seed=1")
    before = contents(run)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError, match="belongs to another run"):
        patch.setattr("tools.jobs.shipped_jobs", lambda: [small_job.JOB])
        jobs.run("tools.export", run.with_name("other"), run / "export")
    assert contents(run) == before
