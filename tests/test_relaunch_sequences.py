"""Seeded random sequences of edits, kills, deletions and relaunches, in real processes."""

import json
import os
import random
import shutil
import signal
from functools import partial

import pytest
import yaml

from tests.support import jobs, small_job
from tests.support.small_job import contents, digest, launches
from training.step import Stepper

LAUNCHES = 14


def interrupt(moment, number):
    """For `before`: a signal at the start of this launch's nth step, or in the middle of its export."""
    take_step, taken = Stepper.step, []

    def stepping(self, step, batches):
        taken.append(step)
        if len(taken) == moment:
            os.killpg(0, number)
        return take_step(self, step, batches)

    Stepper.step = stepping
    if moment == "export":
        small_job.Small.usage = lambda self: os.killpg(0, signal.SIGKILL)


def edit(settings, rng):
    choices = {
        "optimizer.lr": rng.choice([0.01, 0.02, 0.03]),
        "penalty.weight": rng.choice([1, 2, 3]),
        "train.steps": max(1, settings["train.steps"] + rng.choice([-2, 2, 3])),
        "resume": rng.choice(["true", "false"]),
        "seed": rng.choice([0, 1]),
    }
    keys = rng.choices(list(choices), weights=[3, 2, 6, 2, 1], k=rng.randint(0, 2))
    return settings | {key: choices[key] for key in keys}


def delete_something(run, rng):
    saved = sorted(run.glob("checkpoints/step_*"))
    shutil.rmtree(rng.choice([run / "checkpoints", run / "export", *saved[-1:] * 2]), ignore_errors=True)


def exports_under(folder):
    """The step of each export, by the digest of its weights."""
    records = [path for path in folder.rglob("triptych.json") if not path.parent.name.startswith(".")]
    return {digest(path.with_name("model.safetensors")): json.loads(path.read_text())["step"] for path in records}


def lines_under(folder):
    return {json.dumps(row) for path in folder.rglob("metrics.jsonl") for row in jobs.metrics(path.parent)}


def assert_the_record_says_what_ran(run):
    rows, record = jobs.metrics(run), launches(run)
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    for row in rows:
        config = next(launch for launch in reversed(record) if launch["step"] < row["step"])["config"]
        assert row["lr/model"] == config["optimizer"]["lr"]
        assert row["loss"] == pytest.approx(config["penalty"]["weight"] * row["loss/error"])
    if record:
        assert yaml.safe_load((run / "config.yaml").read_text()) == record[-1]["config"]
        assert len({launch["config"]["seed"] for launch in record if launch["step"]}) <= 1
    if (run / "export").exists():
        about = json.loads((run / "export/triptych.json").read_text())
        assert rows[about["step"] - 1]["lr/model"] == about["config"]["optimizer"]["lr"]
    if (run / "finished.json").exists():
        assert rows[-1]["step"] == record[-1]["config"]["train"]["steps"]
        assert rows[-1]["lr/model"] == record[-1]["config"]["optimizer"]["lr"]


@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_lost_and_the_record_says_what_ran(corpus, tmp_path, seed):
    rng, runs, outcomes = random.Random(seed), tmp_path / "runs", []
    run, settings = (
        runs / "run",
        {"train.steps": 3, "checkpoint.background": "false"},
    )  # so that a kill finds a known state
    runs.mkdir()
    for _ in range(LAUNCHES):
        if rng.random() < 0.25:
            delete_something(run, rng)
        asked = edit(settings, rng)
        words = small_job.arguments(run, corpus, *(f"{key}={value}" for key, value in asked.items()))
        if (run / "config.yaml").exists() and rng.random() < 0.2:
            words = [words[0], run / "config.yaml"]
        moment, number = rng.choice([None, None, None, 1, 2, 3, "export"]), rng.choice([signal.SIGKILL, signal.SIGTERM])
        files, exports, lines = contents(runs), exports_under(runs), lines_under(runs)

        job = jobs.Job(tmp_path / "logs", words, before=partial(interrupt, moment, number))
        job.processes[0].join(150)
        code, output = job.processes[0].exitcode, job.output()
        job.kill()
        outcomes.append(code)
        print(asked, len(words), moment, number, code, output, sep="\n")

        assert code in (0, 1, -signal.SIGKILL, 128 + signal.SIGTERM) and "Traceback" not in output
        if code == 1 or "nothing was changed" in output:
            assert contents(runs) == files
        else:
            settings = asked
        assert lines <= lines_under(runs)
        for weights in exports.keys() - exports_under(runs).keys():
            assert code == 0 and launches(run)[-1]["step"] >= exports[weights], "only a continuation replaces an export"
        assert code != 0 or (run / "export/model.safetensors").exists()
        assert_the_record_says_what_ran(run)
    assert len(set(outcomes)) >= 3
