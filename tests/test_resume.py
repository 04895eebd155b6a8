"""Real processes and real signals: a run that was stopped gives the losses of one that never was."""

import itertools
import os
import random
import resource
import signal
import threading
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.support import jobs
from training.run import saving
from training.run.checkpoints import list_checkpoints
from training.step import Stepper

LONG = ["train.steps=14", "checkpoint.every=3", "data.lanes=8", "data.shuffle_block=4"]


def case(name, corpus):
    """The task, its sources and its overrides."""
    mixture = [
        {"path": f"datasets://{corpus}/parquet", "weight": 2},
        {"path": corpus / "text.jsonl", "weight": 1},
        {"path": corpus / "media.jsonl", "weight": 1},
    ]
    return {
        "shards": ("vlm", corpus / "shards", "data.augment=[crop]"),
        "streamed": (
            "tokenizer",
            f"datasets://{corpus}/parquet",
            "loss.gan={weight: 0.5, start_step: 4, width: 8, layers: 2, lecam: 0.1}",
        ),
        "arrow": ("mlm", corpus / "table.arrow", "train.precision=fp32"),
        "packed mixture": (
            "vlm",
            mixture,
            "data.pack_tokens=160",
            "data.frames=2",
            "train.global_batch_size=2",
            "train.micro_batch_size=1",
        ),
    }[name]


def last_step(folder):
    return max((row["step"] for row in jobs.metrics(folder)), default=0)


def signal_after(step, delay, number):
    """For `before`: the last rank and its workers get the signal at the start of that step, or `delay`
    seconds later.
    """
    take_step = Stepper.step

    def signalling(self, current, batches):
        if current == step and self.ranks.rank == self.ranks.size - 1:
            os.killpg(0, number) if delay is None else threading.Timer(delay, os.killpg, (0, number)).start()
        return take_step(self, current, batches)

    Stepper.step = signalling


def kill_during_a_save():
    """For `before`: the second save dies with its tensors written and its folder not yet in place."""
    commit, saves = saving._commit, itertools.count()
    saving._commit = lambda *arguments: os.killpg(0, signal.SIGKILL) if next(saves) else commit(*arguments)


def same_export(first, second):
    pairs = [
        (load_file(path), load_file(second / path.relative_to(first))) for path in first.glob("export/**/*.safetensors")
    ]
    return bool(pairs) and all(torch.equal(ours[name], theirs[name]) for ours, theirs in pairs for name in ours)


@pytest.mark.parametrize("name", ["shards", "streamed", "arrow", "packed mixture"])
def test_sigkill_at_any_moment_changes_no_loss(corpus, tmp_path, name):
    task, source, *overrides = case(name, corpus)
    expected = jobs.train(task, tmp_path / "whole", source, *LONG, *overrides)
    for workers in (0, 2):
        folder, rng = tmp_path / f"killed{workers}", random.Random(f"{name}{workers}")
        words = jobs.arguments(task, folder, source, *LONG, *overrides, f"data.num_workers={workers}")
        during_training = partial(signal_after, rng.randint(4, 6), rng.uniform(0, 0.05), signal.SIGKILL)
        for before in (during_training, kill_during_a_save):
            jobs.Job(tmp_path, words, before=before).wait(-signal.SIGKILL)
        assert any(folder.glob("checkpoints/saving/*"))
        assert "resuming from" in jobs.Job(tmp_path, words).wait()
        assert jobs.losses(jobs.metrics(folder)) == jobs.losses(expected)
        assert same_export(tmp_path / "whole", folder)


@pytest.mark.parametrize(("parallel", "number"), [("ddp", signal.SIGINT), ("fsdp", signal.SIGTERM)])
def test_a_signal_to_one_rank_saves_on_all_and_the_run_goes_on_exactly(corpus, tmp_path, parallel, number):
    task, source, *overrides = case("streamed", corpus)

    def words(name):
        return jobs.arguments(
            task,
            tmp_path / name,
            source,
            *LONG,
            *overrides,
            "checkpoint.every=0",
            f"train.parallel={parallel}",
            "data.num_workers=1",
        )

    jobs.Job(tmp_path, words("whole"), 2).wait()
    job = jobs.Job(tmp_path, words("stopped"), 2, partial(signal_after, 3, None, number))
    assert "Traceback" not in job.wait(128 + number)
    assert [path.name for path in list_checkpoints(tmp_path / "stopped/checkpoints")] == [
        f"step_{last_step(tmp_path / 'stopped'):08d}"
    ]
    jobs.Job(tmp_path, words("stopped"), 2).wait()
    assert jobs.losses(jobs.metrics(tmp_path / "stopped")) == jobs.losses(jobs.metrics(tmp_path / "whole"))
    assert same_export(tmp_path / "whole", tmp_path / "stopped")


def test_a_second_launch_into_a_live_folder_is_refused(corpus, tmp_path):
    words = jobs.arguments("tokenizer", tmp_path / "run", corpus / "shards", "train.steps=100000", "checkpoint.every=0")
    first = jobs.Job(tmp_path, words)
    first.until(lambda: last_step(tmp_path / "run") >= 1)
    first.send(signal.SIGSTOP)
    try:
        for more in ([], ["resume=false"]):
            assert "another launch is running" in jobs.Job(tmp_path, words + more).wait(1)
    finally:
        first.kill()


def test_a_full_disk_during_a_save_leaves_the_previous_checkpoint_usable(corpus, tmp_path):
    expected = jobs.train("mlm", tmp_path / "whole", corpus / "table.arrow", "optimizer.schedule=constant")
    words = jobs.arguments(
        "mlm", tmp_path / "run", corpus / "table.arrow", "optimizer.schedule=constant", "checkpoint.keep=1"
    )
    jobs.run(*words, "train.steps=2")
    no_room = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))  # the kernel refuses the write
    output = jobs.Job(tmp_path, words, before=no_room).wait(1)
    assert "could not save" in output and "File too large" in output and "Traceback" not in output
    assert os.listdir(tmp_path / "run/checkpoints") == ["step_00000002"]
    jobs.run(*words)
    assert jobs.losses(jobs.metrics(tmp_path / "run")) == jobs.losses(expected)
