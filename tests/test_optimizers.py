"""The Optimizer contract, Muon and the schedules."""

import copy
import os
import signal
from functools import partial

import pytest
import torch
from torch import nn

import train_vlm
from models import Task
from tests.support import jobs, toy
from tests.support.vlm import recipe_for
from training import RunError
from training.optimizers import Optimizers, check_edits, kinds, schedule
from training.optimizers.groups import parameter_groups
from training.optimizers.muon import Muon
from training.settings import OptimizerConfig

CPU = torch.device("cpu")
# LBFGS needs a closure, SparseAdam sparse gradients, and torch's Muon only matrices.
CLASSES = ["ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop"]
BUILDERS = {name: getattr(torch.optim, name) for name in CLASSES} | {
    "fused AdamW": partial(torch.optim.AdamW, fused=True, amsgrad=True),
    "SGD": partial(torch.optim.SGD, momentum=0.9, dampening=0.1),
    "fused SGD": partial(torch.optim.SGD, momentum=0.9, fused=True),
    "Rprop": lambda groups: torch.optim.Rprop(groups),
}


class Small(Task):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.norm, self.inputs = nn.Linear(6, 6), nn.LayerNorm(6), torch.randn(5, 6)

    def loss(self):
        return self.norm(self.linear(self.inputs)).pow(3).sum()


class Counting(torch.optim.Optimizer):
    """Keeps a Python number, as many optimizers outside PyTorch do."""

    def __init__(self, groups, where="state"):
        super().__init__(groups, {})
        self.where = where

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                holder = self.state[parameter] if self.where == "state" else group
                holder["count"] = holder.get("count", 0) + 1
                parameter -= group["lr"] * parameter.grad / len(range(holder["count"]))


def optimizers_for(model, build, monkeypatch):
    monkeypatch.setitem(kinds.KINDS, "mine", lambda groups, config: build(groups))
    return Optimizers(model, OptimizerConfig(kind="mine", lr=0.05, weight_decay=0.5, clip=0.3), CPU, fp16=True)


def update(model, optimizers, poison=1.0):
    (model.loss() * optimizers.scale * poison).backward()
    optimizers.step(1.0)


def restored(model, optimizers, build, monkeypatch):
    stored = copy.deepcopy(optimizers.tensors())
    fresh = optimizers_for(model, build, monkeypatch)
    fresh.restore(stored, lambda tensors: [tensor.copy_(stored[name]) for name, tensor in tensors.items()])
    return fresh


@pytest.mark.parametrize("build", [*BUILDERS.values(), Counting], ids=[*BUILDERS, "Counting"])
def test_any_optimizer_is_unscaled_clipped_skipped_and_restored(build, monkeypatch):
    ours, theirs = Small(), Small()
    optimizers = optimizers_for(ours, build, monkeypatch)
    matrix, *vectors = theirs.parameters()
    stock = build(
        [{"params": [matrix], "lr": 0.05, "weight_decay": 0.5}, {"params": vectors, "lr": 0.05, "weight_decay": 0}]
    )
    for poison in (float("nan"), 1, 1, float("inf"), 1):
        update(ours, optimizers, poison)
        if poison == 1:
            theirs.loss().backward()
            norm = nn.utils.clip_grad_norm_(theirs.parameters(), 0.3).item()
            assert norm > 0.3 and optimizers.metrics()["grad_norm"] == pytest.approx(norm, rel=1e-3)
            stock.step()
            stock.zero_grad()
        optimizers = restored(ours, optimizers, build, monkeypatch)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-5, rtol=0)
    assert (optimizers.metrics()["nonfinite_steps"], optimizers.metrics()["loss_scale"]) == (2, 2**12)


def test_an_optimizer_that_cannot_be_resumed_or_drops_weights_is_refused(monkeypatch):
    model = Small()
    with pytest.raises(RunError, match="Counting keeps state in its parameter groups"):
        update(model, optimizers_for(model, partial(Counting, where="group"), monkeypatch))
    with pytest.raises(RunError, match="exactly one optimizer"):
        optimizers_for(model, lambda groups: torch.optim.SGD(groups[:1]), monkeypatch)
    adam = optimizers_for(model, torch.optim.Adam, monkeypatch)
    update(model, adam)
    with pytest.raises(RunError, match=r"holds \['exp_avg', .* SGD keeps \['momentum_buffer'\]"):
        restored(model, adam, BUILDERS["SGD"], monkeypatch)
    with pytest.raises(RunError, match=r"must be one of adamw, muon.*not 'moun'"):
        Optimizers(model, OptimizerConfig(kind="moun"), CPU, fp16=False)


@pytest.mark.parametrize("shape", [(24, 16), (16, 24), (16, 6, 2, 2), (3, 16, 24)], ids=str)
def test_muon_follows_pytorch_s_own_on_each_matrix(shape):
    def matrices(tensor):
        return list(tensor) if tensor.ndim == 3 else [tensor.flatten(1)]

    start = torch.randn(shape)
    ours, theirs = nn.Parameter(start.clone()), [nn.Parameter(matrix.clone()) for matrix in matrices(start)]
    muon = Muon([{"params": [ours]}], lr=0.1, weight_decay=0.1)
    stock = torch.optim.Muon(theirs, lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        ours.grad = torch.randn(shape)
        for matrix, gradient in zip(theirs, matrices(ours.grad), strict=True):
            matrix.grad = gradient.clone()
        muon.step()
        stock.step()
    expected = torch.stack(theirs).view(shape)
    assert (ours - expected).norm() < 0.03 * (expected - start).norm()  # PyTorch's iterates in bf16


def test_muon_leaves_embeddings_heads_and_vectors_to_adamw():
    recipe, config = recipe_for("tiny://qwen3_vl_moe")
    model = train_vlm.build_model(config, recipe)
    names = {parameter: name for name, parameter in model.named_parameters()}
    roles = {names[p]: group["role"] for group in parameter_groups(model, config.optimizer) for p in group["params"]}
    expected = {
        "embed_tokens.weight": "embedding",
        "pos_embed.weight": "embedding",
        "patch_embed.proj.weight": "embedding",
        "q_proj.weight": "hidden",
        "experts.down_proj": "hidden",
        "merger.linear_fc1.weight": "hidden",
        "input_layernorm.weight": "vector",
        "qkv.bias": "vector",
    }
    for ending, role in expected.items():
        assert {found for name, found in roles.items() if name.endswith(ending)} == {role}, ending
    assert roles[names[model.model.get_output_embeddings().weight]] == "embedding"


def die_in_step_five():
    forward = toy.Toy.forward
    toy.Toy.forward = lambda self, batch: (
        os.kill(os.getpid(), signal.SIGKILL) if self.step == 5 else forward(self, batch)
    )


@pytest.mark.parametrize("kind", ["muon", "sgd"])
def test_a_killed_run_resumes_with_identical_losses(corpus, tmp_path, kind):
    overrides = [f"optimizer.kind={kind}", "train.ema=0.5", "model.poisoned_step=3"]
    expected = toy.train(tmp_path / "whole", corpus / "shards", *overrides)
    words = toy.arguments(tmp_path / "killed", corpus / "shards", *overrides)
    jobs.Job(tmp_path, words, before=die_in_step_five).wait(-signal.SIGKILL)
    assert list((tmp_path / "killed/checkpoints").glob("step_*"))
    rows = toy.train(tmp_path / "killed", corpus / "shards", *overrides)
    assert jobs.losses(rows) == jobs.losses(expected) and rows[-1]["nonfinite_steps"] == 1


@pytest.mark.parametrize("kind", ["muon", "sgd"])
def test_clipping_applies_and_a_non_finite_step_changes_nothing(kind):
    def state_after(*factors, clip):
        model = Small()
        optimizers = Optimizers(model, OptimizerConfig(kind=kind, lr=0.05, weight_decay=0.1, clip=clip), CPU, False)
        for factor in factors:
            update(model, optimizers, factor)
        return model.state_dict() | {name: t for name, t in optimizers.tensors().items() if "skipped" not in name}

    plain = state_after(1, 1, clip=0.3)
    torch.testing.assert_close(state_after(1, float("nan"), 1, clip=0.3), plain, atol=0, rtol=0)
    torch.testing.assert_close(state_after(1, 100, clip=0.3), plain, atol=1e-4, rtol=0)
    assert not torch.allclose(state_after(1, 100, clip=0)["linear.weight"], plain["linear.weight"], atol=1e-3)


def test_muon_under_ddp_and_fsdp_agrees_with_one_process_across_resumes(corpus, tmp_path):
    train = partial(toy.train, tmp_path / "moved", corpus / "shards", "optimizer.kind=muon", "train.steps=9")
    expected = toy.train(tmp_path / "one", corpus / "shards", "optimizer.kind=muon", "train.steps=9")
    train("train.steps=2", "train.parallel=ddp", ranks=2)
    train("train.steps=7", "train.parallel=fsdp", ranks=2)
    jobs.assert_close(train(), expected, 1e-4)


def test_muon_trains_a_vlm_alike_on_one_process_and_under_fsdp(corpus, tmp_path):
    overrides = [corpus / "shards", "optimizer.kind=muon", "optimizer.eps=1e-4"]
    expected = jobs.train("vlm", tmp_path / "one", *overrides)
    jobs.Job(tmp_path, jobs.arguments("vlm", tmp_path / "two", *overrides, "train.parallel=fsdp"), 2).wait()
    jobs.assert_close(jobs.metrics(tmp_path / "two"), expected, 1e-4)
    assert expected[-1]["loss"] < expected[0]["loss"] - 0.1


def test_another_kind_is_refused_on_resume(corpus, tmp_path):
    toy.train(tmp_path / "run", corpus / "shards", "train.steps=2")
    with pytest.raises(RunError, match=r"optimizer\.kind: adamw -> muon"):
        toy.train(tmp_path / "run", corpus / "shards", "optimizer.kind=muon")


def test_with_lora_a_rate_for_the_language_model_is_never_silently_ignored(corpus, tmp_path, caplog):
    train = partial(jobs.train, "vlm", tmp_path, corpus / "shards", "model.lora={rank: 2}")
    train("train.steps=1", "optimizer.part_lr.language=0.1")
    assert "optimizer.part_lr.language has no effect" in caplog.text
    with pytest.raises(RunError, match=r"part_lr\.language: 0\.1 -> 0\.2 would change nothing.*part_lr\.lora"):
        train("train.steps=2", "optimizer.part_lr.language=0.2")
    assert train("train.steps=2", "optimizer.part_lr.lora=0.2", "optimizer.schedule=constant")[-1]["lr/lora"] == 0.2


@pytest.mark.parametrize(
    ("before", "edit"),
    [
        ({}, {"momentum": 0.5}),
        ({}, {"decay_ratio": 0.5}),
        ({"schedule": "constant"}, {"final_lr_ratio": 0.5}),
        ({"warmup_ratio": 0.1}, {"warmup_steps": 5}),
        ({"part_lr": {"model": 0.1}}, {"lr": 0.5}),
    ],
)
def test_an_edit_that_would_change_nothing_is_refused(before, edit):
    with pytest.raises(RunError, match=f"optimizer.{next(iter(edit))}.*would change nothing"):
        check_edits(before, OptimizerConfig(**before, **edit), {"model"})
    check_edits(before | edit, OptimizerConfig(**before, **edit), {"model"})
    check_edits(before | edit, OptimizerConfig(**before), {"model"})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"schedule": "constant"}, [0.5, 1, 1, 1, 1, 1]),
        ({"schedule": "linear"}, [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ({"schedule": "cosine"}, [0.5, 1, 1, 0.8828, 0.6, 0.3172]),
        ({"schedule": "wsd", "decay_ratio": 0.4}, [0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4]),
        ({"schedule": "wsd", "decay_ratio": 1}, [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ({"schedule": "constant", "warmup_ratio": 0.07}, [step / 7 for step in range(1, 8)] + [1] * 93),
        ({"schedule": "constant", "warmup_ratio": 0}, [1, 1, 1]),
    ],
)
def test_schedules(settings, expected):
    config, steps = OptimizerConfig(warmup_steps=2, final_lr_ratio=0.2, **settings), len(expected)
    assert [schedule(config, step, steps) for step in range(1, steps + 1)] == pytest.approx(expected, abs=1e-4)
