"""The step and validation keep the Task contract."""

import gzip
import json
from collections import UserDict
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import train_vlm
from data.recipes.base import make_batch
from models import Task, Term
from tests.support import files, jobs, steps, toy
from tests.support.vlm import chat, example_of, recipe_for
from training import RunConfig, RunError
from training.protocols import to_device
from training.ranks import Ranks
from training.run.launcher import Layout
from training.speed import known_peak_tflops
from training.step import Stepper

BATCH = {"index": 0, "keys": ["a", "b"], "sources": ["s", "s"], "counts": {"samples": [1, 1], "tokens": [7, 1200]}}


class OnlyForward(Task):
    def __init__(self, terms):
        super().__init__()
        self.linear, self.terms = nn.Linear(2, 1), terms

    def forward(self, batch):
        return self.terms(self.linear(torch.eye(2))[:, 0])


def stepper_for(task, config=None):
    return Stepper(task, config or RunConfig(), Layout(), Ranks(), 1)


def test_four_micro_batches_give_the_update_of_one_large_batch(corpus):
    recipe, config = recipe_for("tiny://qwen3_vl", "optimizer.lr=1e-2", "optimizer.eps=1e-3")
    rows = [chat(["picture.jpg", "?"] if n % 3 else "?", "red " * n) for n in range(1, 9)]
    examples = [example_of(recipe, row, corpus) for row in rows]

    def update(size):
        torch.manual_seed(0)
        model = train_vlm.build_model(config, recipe)
        before = nn.utils.parameters_to_vector(model.parameters()).detach().clone()
        batches = [make_batch(recipe, examples[start : start + size]) | {"index": start} for start in range(0, 8, size)]
        tally, _ = stepper_for(model, config).step(1, batches)
        return tally.means(Ranks())["loss"], nn.utils.parameters_to_vector(model.parameters()).detach() - before

    (loss, change), (whole_loss, whole_change) = update(2), update(8)
    assert loss == pytest.approx(whole_loss, abs=1e-6) and whole_change.abs().max() > 1e-3
    torch.testing.assert_close(change, whole_change, atol=1e-6, rtol=0)


def test_a_metric_is_logged_and_never_trained():
    def terms(values):
        return {"fit": Term.of_samples(values, 2.0), "wild": Term.metric(values * float("inf")), "n": Term.metric(ones)}

    ones = torch.ones(3)
    stepper = stepper_for(OnlyForward(terms))
    values = stepper.step(1, [BATCH])[0].means(stepper.ranks) | stepper.optimizers.metrics()
    assert values["loss"] == pytest.approx(2 * values["loss/fit"]) and values["n"] == 1.5 and "loss/n" not in values
    assert values["grad_norm"] == pytest.approx(6**0.5)  # of (1, 1) for the weight and 2 for the bias


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (lambda values: {"mine": Term(values.sum(), "words")}, "'mine' is a mean over 'words'.*samples, tokens"),
        (lambda values: {"mine": Term(values)}, r"'mine' has a sum of shape \(2,\)"),
        (lambda values: values.sum(), "must return a dict of Terms"),
        (lambda values: {"mine": Term(values.sum().detach())}, "no loss term of OnlyForward depends on a trained"),
        (lambda values: {"loss": Term.metric(values)}, "'loss' needs another name"),
    ],
)
def test_a_new_task_s_mistakes_are_named(terms, message):
    with pytest.raises(RunError, match=message):
        stepper_for(OnlyForward(terms)).step(1, [BATCH])


def test_running_out_of_memory_gives_the_tokens_and_the_settings_that_help():
    _, config = recipe_for("tiny://qwen3_vl", "data.pack_tokens=4096")
    stepper = stepper_for(OnlyForward(lambda values: torch.empty(2**60, dtype=torch.uint8)), config)
    with pytest.raises(RunError, match="out of memory in step 1") as caught:
        stepper.step(1, [BATCH])
    for words in ("1,207 tokens", "'b' of source s", "activation_checkpointing=true", "pack_tokens (now 4096)", "fsdp"):
        assert words in str(caught.value)


def test_a_frozen_child_that_is_no_marked_helper_gets_a_warning(caplog):
    stepper_for(toy.Toy())
    assert "no trainable weight" not in caplog.text
    task = toy.Toy()
    task.critic = nn.Linear(2, 2).requires_grad_(False)
    stepper_for(task)
    assert "self.critic has no trainable weight" in caplog.text


def test_a_rate_for_a_part_that_the_model_lacks_is_refused(corpus, tmp_path):
    with pytest.raises(RunError, match=r"part_lr\.head: no such part; the parts are model"):
        toy.train(tmp_path / "run", corpus / "shards", "optimizer.part_lr.head=0.1")


def test_containers_decide_what_goes_to_the_device_and_no_key_does():
    tensor, rows = torch.ones(1), [{"host": "example.org", "counts": 2, "tags": [1, "a", {"b": b"c"}]}]
    batch = {"lists": [None, [tensor]], "mine": UserDict(ids=tensor), "media": {"host": tensor}, "rows": rows}
    moved = to_device(batch, torch.device("meta"))
    assert moved["lists"][1][0].is_meta and moved["media"]["host"].is_meta
    assert moved["mine"]["ids"] is tensor and moved["rows"] == rows


def check_the_teacher_is_sharded_between_steps():
    step = Stepper.step

    def checked(self, *arguments):
        assert all(weight.to_local().numel() < weight.numel() for weight in self.model.teacher.parameters())
        return step(self, *arguments)

    Stepper.step = checked


def test_a_task_that_samples_through_a_helper_scores_alike_on_any_layout(corpus, tmp_path):
    def run(name, *overrides, **options):
        common = [f"data.val=[{corpus}/val.tar]", "eval.batch_size=4", "eval.every=2", "model.poisoned_step=3"]
        rows = toy.train(tmp_path / name, corpus / "shards", *common, *overrides, **options)
        return [{key: row.get(key) for key in ("loss", "spaces", "val/loss", "val/spaces")} for row in rows]

    expected = run("one")
    spaces = [members["txt"].ljust(12)[:12].count(b" ") for _, members in files.captioned(11, "v")]
    assert expected[0]["val/spaces"] == pytest.approx(sum(spaces) / 11)
    assert expected[-1]["val/loss"] < expected[0]["val/loss"]
    for parallel, before in (("ddp", None), ("fsdp", check_the_teacher_is_sharded_between_steps)):
        rows = run(parallel, f"train.parallel={parallel}", ranks=2, before=before)
        assert rows == [pytest.approx(row, abs=1e-5) for row in expected]
    never_validated = run("unvalidated", "data.val=[]")
    assert [row["loss"] for row in never_validated] == [row["loss"] for row in expected[1:]]


def count_reductions_across_groups(folder):
    all_reduce = dist.all_reduce

    def counting(tensor, *arguments, group=None, **options):
        if group is not None and dist.get_process_group_ranks(group) == [0, 2] and dist.get_rank() == 0:
            with (folder / "reductions").open("a") as file:
                file.write(".")
        return all_reduce(tensor, *arguments, group=group, **options)

    dist.all_reduce = counting


def test_hybrid_sharding_reduces_across_groups_once_a_step(corpus, tmp_path):
    overrides = [corpus / "shards", "train.global_batch_size=24", "train.steps=2"]  # three micro-batches a rank
    counting = partial(count_reductions_across_groups, tmp_path)
    rows = toy.train(
        tmp_path / "four", *overrides, "train.parallel=fsdp", "train.shard_size=2", ranks=4, before=counting
    )
    jobs.assert_close(rows, toy.train(tmp_path / "one", *overrides), 1e-5)
    assert len((tmp_path / "reductions").read_text()) == 2 * 4  # steps, times the three blocks and the root


def test_each_validation_source_gets_its_share_of_the_generated_samples(corpus, tmp_path, monkeypatch):
    chosen = []
    monkeypatch.setattr(toy.Toy, "evaluate", lambda self, batch, _: (self.forward(batch), {"names": batch["sources"]}))
    monkeypatch.setattr(
        toy.Toy,
        "summarize",
        lambda _, records: chosen.extend(r["names"][i] for r in records for i in r["chosen"]) or {},
    )
    sources = f"data.val=[{{path: {corpus}/val.tar, name: a}}, {{path: {corpus}/shards, name: b}}]"
    toy.train(tmp_path / "run", corpus / "shards", sources, "eval.generate_samples=6", "train.steps=0")
    assert sorted(chosen) == list("aaabbb")


def test_mfu_and_a_profile_are_written(corpus, tmp_path):
    rows = toy.train(tmp_path / "run", corpus / "shards", "log.peak_tflops=50", "log.profile=[2]", "train.steps=3")
    assert [row["mfu"] for row in rows] == pytest.approx([8e9 / row["step_seconds"] / 50e12 for row in rows])
    (trace,) = (tmp_path / "run/profile").iterdir()
    names = [event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    assert trace.name.startswith("step_00000002") and names.count("aten::embedding") == 8


def test_a_card_s_peak_is_known_by_whole_words():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA RTX A1000", "NVIDIA L40"]
    assert [known_peak_tflops(name) for name in names] == [989, 756, 312, None, None]


def test_compiled_blocks_train_as_eager_ones_do(corpus, tmp_path):
    def train(name, *overrides):
        validated = [f"data.val=[{corpus}/val.tar]", "eval.max_samples=2", "eval.generate_samples=2"]
        return jobs.train("vlm", tmp_path / name, corpus / "text.jsonl", *steps.ONE_LAYER, *validated, *overrides)

    torch.compiler.reset()
    statistics = torch._dynamo.utils.counters["stats"]
    statistics.clear()
    compiled = train("compiled", "model.compile=true")
    assert 0 < statistics["unique_graphs"] < 16  # so the 16 micro-batches, of many lengths, share their graphs
    jobs.assert_close(compiled, train("eager"), 1e-5)
