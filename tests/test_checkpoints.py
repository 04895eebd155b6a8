"""What a checkpoint holds and leaves out, how it is written, and which ones stay."""

import json
import shutil
import threading

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from models import ModelError, VLMTask
from models.checkpoints import find_weights
from models.vlm.tiny import tiny_model, tiny_processor
from tests.support import jobs, toy
from training import RunError
from training.run import checkpoints, saving
from training.run.checkpoints import find_checkpoint, list_checkpoints
from training.run.tensors import load_tensors, stored_shapes
from training.step import Stepper

QUICK = ["data.num_workers=0", "optimizer.schedule=constant", "train.global_batch_size=2", "train.steps=2"]
LORA = ["model.lora={rank: 64}", "optimizer.part_lr.vision=0", "optimizer.part_lr.connector=0"]
VISION_WEIGHT = "model.visual.blocks.0.attn.qkv.weight"


@pytest.fixture(scope="module")
def stored_base(tmp_path_factory):
    folder, processor = tmp_path_factory.mktemp("base"), tiny_processor("qwen3_vl")
    processor.save_pretrained(folder)
    tiny_model("qwen3_vl", processor).save_pretrained(folder)
    return folder


@pytest.fixture
def base(stored_base, tmp_path):
    return shutil.copytree(stored_base, tmp_path / "base")


@pytest.fixture
def train(corpus, tmp_path, base):
    def train(name, *overrides):
        return jobs.train("vlm", tmp_path / name, corpus / "shards", f"model.name={base}", *QUICK, *overrides)

    return train


def edit_weights(folder, edit):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(weights)
    (folder / "model.safetensors").unlink()  # earlier models may still map it
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def change_one_value(weights):
    weights[VISION_WEIGHT][-1, -1] += 1e-3


def stored_tensors(path):
    folder = find_checkpoint(path).path
    load_tensors(tensors := {name: torch.empty(shape) for name, shape in stored_shapes(folder).items()}, folder)
    return tensors


def assert_same_export(first, second):
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (first, second))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def steps_saved(folder):
    return [int(path.name[5:]) for path in list_checkpoints(folder / "checkpoints")]


def test_a_lora_checkpoint_holds_what_trains_and_gives_what_a_whole_one_gives(train, tmp_path):
    expected = train("whole", *LORA, "checkpoint.frozen_weights=true", "train.steps=3")
    train("small", *LORA)
    stored = stored_tensors(tmp_path / "small")
    weights = [name for name in stored if name.startswith("model.")]
    assert weights and all(".lora_" in name for name in weights)
    assert f"model.model.{VISION_WEIGHT}" in stored_tensors(tmp_path / "whole")
    size = sum(path.stat().st_size for path in find_checkpoint(tmp_path / "small").path.iterdir())
    assert size <= 1.2 * 3 * sum(stored[name].nbytes for name in weights)  # the weights and AdamW's two moments

    assert jobs.losses(train("small", *LORA, "train.steps=3")) == jobs.losses(expected)
    jobs.run("tools.export", tmp_path / "small", tmp_path / "again")
    for export in (tmp_path / "small/export", tmp_path / "again"):
        assert_same_export(export, tmp_path / "whole/export")


def test_another_base_is_refused_by_name_wherever_a_checkpoint_is_opened(train, base, tmp_path):
    train("run", *LORA)
    supplied = load_file(base / "model.safetensors")
    find_weights(tmp_path / "run", "model.").check_base(supplied)
    edit_weights(base, change_one_value)
    message = f"base model, {base}, .*{VISION_WEIGHT}"
    for attempt in (
        lambda: train("run", *LORA, "train.steps=3"),
        lambda: train("next", *LORA, f"init_from={tmp_path}/run"),
        lambda: jobs.run("tools.export", tmp_path / "run", tmp_path / "again"),
        lambda: jobs.run("tools.generate", tmp_path / "run", "--prompt", "red"),
    ):
        with pytest.raises(RunError, match=message):
            attempt()
    with pytest.raises(ModelError, match=message):
        grpo = "loss={objective: grpo, kl_weight: 0.1, rewards: {exact_match: 1}}"
        train("rewarded", *LORA, grpo, f"loss.reference={tmp_path}/run")
    assert steps_saved(tmp_path / "run") == [2]


def test_a_hub_model_stays_at_its_revision_when_the_hub_moves_on(train, base, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, first, second = tmp_path / "hub/models--owner--model", "1" * 40, "2" * 40
    shutil.copytree(base, repository / "snapshots" / first)
    edit_weights(shutil.copytree(base, repository / "snapshots" / second), change_one_value)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(first)
    expected = train("folder", *LORA, "train.steps=3")
    train("run", *LORA, "model.name=owner/model")

    (repository / "refs/main").write_text(second)
    train("later", *LORA, "model.name=owner/model", "train.steps=0")
    assert find_checkpoint(tmp_path / "later").base.revisions == {"owner/model": second}
    assert jobs.losses(train("run", *LORA, "model.name=owner/model", "train.steps=3")) == jobs.losses(expected)
    assert find_checkpoint(tmp_path / "run").base.revisions == {"owner/model": first}
    jobs.run("tools.export", tmp_path / "run", tmp_path / "again")
    assert_same_export(tmp_path / "again", tmp_path / "folder/export")
    shutil.rmtree(repository / "snapshots" / first)
    with pytest.raises(ModelError, match=f"'owner/model' from the Hub at its pinned revision {first}"):
        jobs.run("tools.export", tmp_path / "run", tmp_path / "again")


def test_a_part_can_be_thawed_and_frozen_again_on_resume(train, tmp_path):
    key, rows = f"model.model.{VISION_WEIGHT}", {}
    for name, whole in (("small", "false"), ("whole", "true")):
        for steps, rate in ((1, 0), (2, 0.01), (3, 0), (4, 0)):
            overrides = [f"train.steps={steps}", f"optimizer.part_lr.vision={rate}"]
            rows[name] = train(name, f"checkpoint.frozen_weights={whole}", *overrides)
            assert (key in stored_shapes(find_checkpoint(tmp_path / name).path)) == (name == "whole" or steps > 1)
    assert jobs.losses(rows["small"]) == jobs.losses(rows["whole"])
    assert_same_export(tmp_path / "small/export", tmp_path / "whole/export")


@pytest.mark.parametrize("how", ["drawn at random", "from init_from", "written by the task"])
def test_a_frozen_weight_that_the_base_cannot_supply_is_stored(train, base, tmp_path, monkeypatch, how):
    overrides = []
    if how == "drawn at random":
        edit_weights(base, lambda weights: weights.pop(VISION_WEIGHT))
    elif how == "from init_from":
        edit_weights(shutil.copytree(base, tmp_path / "other"), change_one_value)
        overrides = [f"init_from={tmp_path}/other"]
    else:
        monkeypatch.setattr(VLMTask, "after_step", lambda task: shrink(task.model.get_parameter(VISION_WEIGHT)))
    train("run", *LORA, *overrides)
    stored = stored_tensors(tmp_path / "run")
    key = f"model.model.{VISION_WEIGHT}"
    assert [name for name in stored if name.startswith("model.") and ".lora_" not in name] == [key]
    assert torch.equal(load_file(tmp_path / "run/export/model.safetensors")[VISION_WEIGHT], stored[key])


def shrink(parameter):
    parameter.data.mul_(0.9)  # as a momentum encoder is updated, unseen by autograd's version counter
    return {}


def test_an_assembled_model_stores_its_new_connector_even_when_it_is_frozen(train, parts, tmp_path):
    model = ["model.name=null", f"model.vision_encoder={parts.siglip}", f"model.language_model={parts.language}"]
    train("run", *model, *LORA)
    checkpoint = find_checkpoint(tmp_path / "run")
    assert set(checkpoint.base.fingerprints) == {str(parts.siglip), str(parts.language)}
    assert "model.model.model.multi_modal_projector.linear_1.weight" in stored_shapes(checkpoint.path)


def test_a_frozen_helper_is_neither_stored_nor_averaged(corpus, tmp_path):
    toy.train(tmp_path / "run", corpus / "shards", "train.ema=0.9", "train.steps=1")
    names = list(stored_shapes(find_checkpoint(tmp_path / "run").path))
    assert "ema.embed.weight" in names and not [name for name in names if "teacher" in name]


def test_training_goes_on_during_a_save_and_the_checkpoint_is_that_of_its_own_step(corpus, tmp_path, monkeypatch):
    toy.train(tmp_path / "blocking", corpus / "shards", "train.ema=0.9", "checkpoint.background=false")
    save_tensors, take_step, next_step_is_done = saving.save_tensors, Stepper.step, threading.Semaphore(0)

    def save_a_step_later(*arguments):
        if threading.current_thread() is not threading.main_thread():
            assert next_step_is_done.acquire(timeout=120)
            late.append(True)
        return save_tensors(*arguments)

    def step(self, number, batches):
        outcome = take_step(self, number, batches)
        if number in (3, 5):
            next_step_is_done.release()
        return outcome

    late = []
    monkeypatch.setattr(saving, "save_tensors", save_a_step_later)
    monkeypatch.setattr(Stepper, "step", step)
    toy.train(tmp_path / "background", corpus / "shards", "train.ema=0.9")
    assert len(late) == 2
    for name in ("step_00000002", "step_00000004"):
        ours, theirs = (stored_tensors(tmp_path / run / "checkpoints" / name) for run in ("background", "blocking"))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_neither_a_save_nor_the_export_reads_a_checkpoint_for_its_checksums(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_crc", lambda path: pytest.fail(f"{path} was read back"))
        train("run", "checkpoint.every=1")
    for folder in list_checkpoints(tmp_path / "run/checkpoints"):
        listed = json.loads((folder / "state.json").read_text())["files"]
        assert listed == {path.name: checkpoints._crc(path) for path in folder.iterdir() if path.name != "state.json"}
    assert steps_saved(tmp_path / "run") == [1, 2] and (tmp_path / "run/export").is_dir()


@pytest.fixture
def train_with_scores(corpus, tmp_path, monkeypatch):
    """Runs the toy job with given validation figures, one a step, and returns the steps of the checkpoints left."""

    def train_with_scores(metric, scores, *overrides):
        monkeypatch.setattr(toy.Toy, "summarize", lambda task, _: {metric: scores[task.step]})
        common = [f"data.val=[{corpus}/val.tar]", "eval.every=1", "checkpoint.keep=1", f"checkpoint.best=val/{metric}"]
        toy.train(tmp_path / "run", corpus / "shards", *common, f"train.steps={len(scores) - 1}", *overrides)
        return steps_saved(tmp_path / "run")

    return train_with_scores


@pytest.mark.parametrize(
    ("metric", "mode", "best", "warning"),
    [
        ("word_accuracy", "null", 1, None),
        ("rfid", "null", 2, None),
        ("novelty", "max", 1, None),
        ("novelty", "null", 2, "the lowest val/novelty counts as the best"),
        ("psnr", "min", 2, "keeps the worst val/psnr"),
    ],
)
def test_the_best_checkpoint_follows_the_metric_s_direction(train_with_scores, caplog, metric, mode, best, warning):
    assert train_with_scores(metric, [0.5, 0.9, 0.1, float("nan"), 0.5], f"checkpoint.best_mode={mode}") == [best, 4]
    assert warning in caplog.text if warning else "best" not in caplog.text.replace("test_the_best", "")


def test_the_vlm_s_scores_are_better_when_higher_and_its_losses_when_lower(corpus, tmp_path, monkeypatch):
    scores = [0.1, 0.7, 0.0, 0.2]
    monkeypatch.setattr(VLMTask, "summarize", lambda task, _: {"source/loss/exact_match": scores[task.step]})
    overrides = [f"data.val=[{corpus}/val.tar]", "eval.every=1", "checkpoint.keep=1", "train.steps=3"]
    jobs.train("vlm", tmp_path, corpus / "shards", *QUICK, *overrides, "checkpoint.best=val/source/loss/exact_match")
    assert steps_saved(tmp_path) == [1, 3]
    task = VLMTask.__new__(VLMTask)
    names = ["cider", "preference_accuracy", "reward", "loss", "loss/text", "perplexity", "codebook_perplexity"]
    assert [task.higher_is_better(name) for name in names] == [True, True, True, False, False, False, True]


def test_scores_are_not_compared_across_an_edit_of_the_validation_settings(train_with_scores, caplog):
    scores = [0.0, 1.0, 0.0, 0.4, 0.6, 0.5, 0.5, 0.3]
    assert train_with_scores("accuracy", scores[:3], "eval.max_samples=1") == [1, 2]
    assert train_with_scores("accuracy", scores[:6]) == [1, 4, 5]
    assert "not compared with earlier ones" in caplog.text and "step_00000001" in caplog.text
    assert train_with_scores("accuracy", scores, "log.every=2", "optimizer.lr=0.02") == [1, 4, 7]


def test_the_benchmark_runs_and_leaves_nothing_behind(corpus, tmp_path, capsys):
    _, *config = jobs.arguments("vlm", tmp_path / "run", corpus / "shards", *QUICK)
    jobs.run("benchmarks.checkpoints", *config, "--rounds=1", "--steps=1")
    assert "of the blocking one" in capsys.readouterr().out and not any(tmp_path.iterdir())
