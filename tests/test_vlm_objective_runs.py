"""Whole runs of DPO and GRPO: in real processes, killed and resumed, and with a reference that must not move."""

import math
import os
import signal
import time
from functools import partial

import pytest

from models import REWARDS, ModelError
from tests.support import files, jobs
from training import RunError
from training.step import Stepper

STEADY = ["optimizer.schedule=constant", "optimizer.eps=1e-4", "train.global_batch_size=4", "data.frames=2"]
ADAPTERS_ONLY = ["model.lora={rank: 2}", "optimizer.part_lr={vision: 0, connector: 0}", "optimizer.lr=1e-2"]
OBJECTIVES = {
    "dpo": ["loss.objective=dpo"],
    "grpo": ["loss={objective: grpo, rewards: {vowels: 1}, group_size: 3, max_new_tokens: 4, kl_weight: 0.1}"],
}


@pytest.fixture(scope="module")
def pairs(corpus, tmp_path_factory):
    """With a picture, a clip or neither, so that ranks differ in what they run."""
    media = [{"image": str(corpus / "picture.jpg")}, {}, {"video": str(corpus / "clip.mp4")}, {}, {}]
    rows = [
        {**media[number % 5], "question": f"{number}?", "chosen": "red " * (number % 4) + "circle", "rejected": "blue"}
        for number in range(15)
    ]
    path = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    files.write_jsonl(path, rows)
    return path


def vowels(answer, references, row):
    return sum(map(answer.count, "aeiou"))


def prepare_process(killed_in=None):
    """With `killed_in`, that run dies by SIGKILL in step 4, when it has logged a step beyond its checkpoint."""
    REWARDS["vowels"], take_step = vowels, Stepper.step

    def step(self, number, batches):
        if killed_in and number == 4:
            while not any(killed_in.glob("checkpoints/step_*2")):
                time.sleep(0.01)
            self.ranks.gather(None)
            os.kill(os.getpid(), signal.SIGKILL)
        return take_step(self, number, batches)

    Stepper.step = step


def figures(rows):
    names = ("loss", "grad_norm", "reward", "reward_margin", "val/loss", "val/reward", "val/preference_accuracy")
    return {(row["step"], name): row[name] for row in rows for name in names if name in row}


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_ddp_and_fsdp_agree_with_one_process_and_a_killed_run_repeats_itself(pairs, tmp_path, monkeypatch, objective):
    monkeypatch.setitem(REWARDS, "vowels", vowels)
    options = [*STEADY, *OBJECTIVES[objective], f"data.val=[{pairs}]", "eval.max_samples=5"]
    options += ADAPTERS_ONLY if objective == "grpo" else []  # so that each kind of reference is sharded

    def job(name, parallel, killed=False):
        words = jobs.arguments("vlm", tmp_path / name, pairs, *options, f"train.parallel={parallel}")
        return jobs.Job(tmp_path, words, 2, partial(prepare_process, tmp_path / name if killed else None))

    expected = figures(jobs.train("vlm", tmp_path / "one", pairs, *options))
    assert all(expected[step, "grad_norm"] > 1e-3 for step in (1, 2, 3, 4))
    assert (4, "val/preference_accuracy" if objective == "dpo" else "val/reward") in expected
    for parallel in ("ddp", "fsdp"):
        job(parallel, parallel).wait()
        assert figures(jobs.metrics(tmp_path / parallel)) == pytest.approx(expected, rel=1e-3, abs=1e-4)
    job("killed", "fsdp", killed=True).wait(-signal.SIGKILL)
    assert "resuming from" in job("killed", "fsdp").wait()
    assert figures(jobs.metrics(tmp_path / "killed")) == figures(jobs.metrics(tmp_path / "fsdp"))


def test_padded_pairs_within_a_token_budget_train_under_fsdp(pairs, tmp_path):
    """The ranks cut their rows into different numbers of groups."""
    options = [*STEADY, "loss.objective=dpo", "model.flat_rows=false", "data.pack_tokens=300", "train.steps=2"]
    options += ["train.global_batch_size=2", "train.micro_batch_size=1"]
    jobs.Job(tmp_path, jobs.arguments("vlm", tmp_path / "two", pairs, *options, "train.parallel=fsdp"), 2).wait()
    flat = jobs.train("vlm", tmp_path / "one", pairs, *options, "model.flat_rows=true")
    assert figures(jobs.metrics(tmp_path / "two")) == pytest.approx(figures(flat), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("start", ["sft", "sft/export"])
@pytest.mark.parametrize("lora", [[], ["model.lora={rank: 2, export: adapter}", *ADAPTERS_ONLY[1:]]])
def test_dpo_after_init_from_measures_from_those_weights(parts, pairs, tmp_path, start, lora):
    options = [*STEADY, f"model.name={parts.qwen('qwen3_vl')}", "train.steps=1", *lora]
    jobs.train("vlm", tmp_path / "sft", pairs, *options)
    rows = jobs.train("vlm", tmp_path / "dpo", pairs, *options, "loss.objective=dpo", f"init_from={tmp_path / start}")
    assert rows[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_a_resume_that_would_change_the_reference_is_refused(pairs, tmp_path):
    def train(name, steps, *options):
        return jobs.train("vlm", tmp_path / name, pairs, *STEADY, f"train.steps={steps}", *options)

    train("sft", 1)
    after_sft = ["loss.objective=dpo", f"init_from={tmp_path}/sft"]
    train("dpo", 1, *after_sft)
    train("sft", 2)
    with pytest.raises(ModelError, match="the reference model has other weights"):
        train("dpo", 2, *after_sft)
    earlier = f"loss.reference={tmp_path}/sft/checkpoints/step_00000001"
    assert train("next", 1, "loss.objective=dpo", f"init_from={tmp_path}/dpo", earlier)[0]["reward_chosen"] > 0

    adapters = ["loss.objective=dpo", *ADAPTERS_ONLY]
    train("lora", 1, *adapters)
    assert train("lora", 2, *adapters, "optimizer.part_lr.connector=1e-2")[-1]["lr/connector"] == 1e-2
    with pytest.raises(ModelError, match="only the adapters training"):
        train("lora", 3, *adapters)


def test_a_setting_without_effect_is_named_at_launch_and_refused_as_an_edit(pairs, tmp_path, caplog):
    def train(steps, *options):
        return jobs.train("vlm", tmp_path, pairs, *STEADY, "model.lora={rank: 2}", f"train.steps={steps}", *options)

    idle = ["loss.beta=0.3", "optimizer.part_lr.language=0.5"]
    train(1, *idle)
    assert "loss.beta has no effect" in caplog.text and "optimizer.part_lr.language has no effect" in caplog.text
    for edit, reason in (
        ("loss.beta=0.4", "objective=sft does not use"),
        ("optimizer.part_lr.language=0.1", "lr.lora"),
    ):
        with pytest.raises(RunError, match=reason):
            train(2, *idle, edit)
    assert train(2, *idle, "optimizer.part_lr.lora=0.02")[-1]["lr/lora"] == 0.02
