"""The loop, checkpoints, and editing a config between launches."""

import json
import os
import pickle
import zlib

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

import train_vlm
from data import DataError, Stream
from data.recipes.base import make_batch
from models import TokenizerTask, VLMTask, load_visual_tokenizer
from tests.support import files, jobs
from tests.support.small_job import launches
from tests.support.vlm import chat, example_of, recipe_for
from training import RunError
from training.optimizers import Optimizers
from training.ranks import Ranks
from training.run import checkpoints
from training.run.launcher import Layout
from training.settings import OptimizerConfig
from training.step import Stepper


@pytest.fixture
def train(corpus, tmp_path):
    return lambda *overrides, name="run": jobs.train(
        "tokenizer", tmp_path / name, corpus / "shards", "optimizer.schedule=constant", *overrides
    )


def steps_saved(folder):
    return [int(path.name[5:]) for path in checkpoints.list_checkpoints(folder / "checkpoints")]


def test_four_micro_batches_give_the_update_of_one_large_batch(corpus):
    recipe, config = recipe_for("tiny://qwen3_vl", "optimizer.lr=1e-2", "optimizer.eps=1e-3")
    examples = [
        example_of(recipe, chat(["picture.jpg", "?"] if n % 3 else "?", "red " * n), corpus) for n in range(1, 9)
    ]

    def update(size):
        torch.manual_seed(0)
        model = train_vlm.build_model(config, recipe)
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()
        batches = [make_batch(recipe, examples[start : start + size]) | {"index": start} for start in range(0, 8, size)]
        tally, _ = Stepper(model, config, Layout(), Ranks(), 1).step(1, batches)
        return tally.means(Ranks())["loss"], torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before

    (loss, change), (whole_loss, whole_change) = update(2), update(8)
    assert loss == pytest.approx(whole_loss, abs=1e-6) and whole_change.abs().max() > 1e-3
    torch.testing.assert_close(change, whole_change, atol=1e-6, rtol=0)


def test_the_update_is_clipped_adamw_with_no_decay_on_norms_and_biases():
    def network():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4))
        model.part_of, model.adversaries = lambda _: "all", ()
        return model

    ours, theirs, inputs = network(), network(), torch.randn(5, 4)
    optimizers = Optimizers(
        ours, OptimizerConfig(lr=0.1, weight_decay=0.5, clip=0.3, eps=1e-2), torch.device("cpu"), fp16=True
    )
    groups = [{"params": [theirs[0].weight]}, {"params": list(theirs.parameters())[1:], "weight_decay": 0}]
    stock = torch.optim.AdamW(groups, 0.1, (0.9, 0.95), 1e-2, 0.5)
    for poison in (1, float("inf"), 1):
        (ours(inputs).pow(3).sum() * optimizers.scale * poison).backward()
        optimizers.step(1.0)
        if poison == 1:
            theirs(inputs).pow(3).sum().backward()
            assert optimizers.metrics()["grad_norm"] == pytest.approx(
                torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.3).item(), rel=1e-4
            )
            stock.step()
            stock.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert (optimizers.metrics()["nonfinite_steps"], optimizers.metrics()["loss_scale"]) == (1, 2**13)


def test_the_run_folder(corpus, tmp_path):
    rows = jobs.train(
        "vlm",
        tmp_path,
        corpus / "shards",
        f"data.val=[{corpus}/val.tar]",
        "eval.generate_samples=2",
        "eval.every=3",
        "log.every=2",
        "log.wandb=offline",
        "log.trackers=[tensorboard]",
    )
    assert [(row["step"], "loss" in row, "val/exact_match" in row) for row in rows] == [
        (0, False, True),
        (2, True, False),
        (3, False, True),
        (4, True, True),
    ]
    assert {
        "samples_per_s",
        "tokens_per_s",
        "data_wait",
        "grad_norm",
        "lr/language",
        "peak_memory_gb",
        "source/shards/loss",
    } <= rows[-1].keys()
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["train"]["steps"] == 4
    assert json.loads((tmp_path / "launches.jsonl").read_text())["versions"]["torch"].startswith(
        torch.__version__.partition("+")[0]
    )
    assert all(
        Image.open(path).width > 200 for path in (tmp_path / "curves.png", tmp_path / "samples/step_00000004.png")
    )
    assert b"val/exact_match" in next(tmp_path.glob("wandb/offline-*/*.wandb")).read_bytes() and list(
        tmp_path.glob("wandb/offline-*/files/media/images/*")
    )
    assert b"PNG" in next(tmp_path.glob("tensorboard/triptych/events.*")).read_bytes()
    assert "val/loss" in (tmp_path / "export/README.md").read_text()
    jobs.run("train_vlm", tmp_path / "config.yaml", "log.wandb=disabled")  # the saved config is a config
    assert jobs.metrics(tmp_path) == rows


def test_epochs_become_steps(train):
    assert train("train.epochs=0.5")[-1]["step"] == 5  # half of 75 samples, 8 a step
    assert train("train.epochs=1", "train.global_batch_size=18")[-1]["step"] == 7  # the other 35, 18 a step


def test_edits_to_the_optimizer_take_effect_and_are_logged(train, tmp_path, caplog):
    train("train.steps=2", "train.ema=0", "optimizer.part_lr.encoder=0")
    before = load_file(tmp_path / "run/export/model.safetensors")
    rows = train(
        "optimizer.lr=1e-5",
        "optimizer.part_lr.decoder=0",
        "data.num_workers=1",
        "train.micro_batch_size=4",
        "model.revive_after=2",
    )
    after = load_file(tmp_path / "run/export/model.safetensors")
    assert (
        [row["step"] for row in rows] == [1, 2, 3, 4]
        and rows[-1]["lr/encoder"] == 1e-5
        and "optimizer.lr: 0.003 -> 1e-05" in caplog.text
    )
    assert 0 < (after["encoder.conv_in.weight"] - before["encoder.conv_in.weight"]).abs().max() < 3e-5
    assert torch.equal(after["decoder.conv_in.weight"], before["decoder.conv_in.weight"])


def test_the_gan_s_weight_can_be_edited(train):
    gan = "loss.gan={weight: 0.5, width: 8, layers: 2}"
    train(gan, "train.steps=2")
    train(gan, "train.steps=2", name="edited")
    same, edited = train(gan)[2], train(gan, "loss.gan.weight=2", name="edited")[2]
    assert same["loss/reconstruction"] == edited["loss/reconstruction"]
    assert edited["loss"] - same["loss"] == pytest.approx(1.5 * same["loss/adversarial"], abs=1e-6) != 0


def test_a_loss_term_can_be_turned_on_in_the_middle_of_a_run(corpus, tmp_path):
    off = ["loss.contrastive_weight=0", "loss.word_in_image_weight=0"]
    jobs.train("mlm", tmp_path, corpus / "shards", *off, "train.steps=1")
    rows = jobs.train("mlm", tmp_path, corpus / "shards", *off, "loss.contrastive_weight=1", "train.steps=2")
    assert ["loss/contrastive" in row for row in rows] == [False, True]


@pytest.mark.parametrize(
    "edit", ["data.flip=false", "model.blocks=2", "loss.reconstruction=l1", "seed=1", "data.train.0.take=9"]
)
def test_edits_to_data_model_or_loss_refuse_and_offer_a_fresh_start(train, tmp_path, edit):
    rows, config = train("train.steps=2"), (tmp_path / "run/config.yaml").read_text
    saved = config()
    with pytest.raises(RunError, match=f"(?s){edit.partition('=')[0]}: .* -> .*resume=false"):
        train(edit)
    assert config() == saved
    assert len(train(edit, "resume=false", "train.steps=1")) == 1 and jobs.metrics(tmp_path / "run.old1") == rows


@pytest.mark.parametrize("damage", ["flipped bit", "truncated", "missing file", "edited state"])
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(train, tmp_path, caplog, damage):
    train("train.steps=2")
    earlier = load_visual_tokenizer(tmp_path / "run/export").state_dict()
    expected = jobs.losses(train())
    later = load_visual_tokenizer(tmp_path / "run/export").state_dict()
    assert not torch.equal(earlier["encoder.conv_in.weight"], later["encoder.conv_in.weight"])
    newest = tmp_path / "run/checkpoints/step_00000004"
    path = newest / "state.json" if damage == "edited state" else next(newest.glob("*.distcp"))
    data = path.read_bytes()
    path.unlink()
    if damage != "missing file":
        path.write_bytes(
            {
                "flipped bit": data[:5000] + bytes([data[5000 % len(data)] ^ 1]) + data[5001:],
                "truncated": data[:-9],
            }.get(damage)
            or data.replace(b'"step": 4', b'"step": 5')
        )
    torch.testing.assert_close(load_visual_tokenizer(tmp_path / "run").state_dict(), earlier, rtol=0, atol=0)
    assert jobs.losses(train()) == expected and "step_00000004 is damaged" in caplog.text
    assert [launch["step"] for launch in launches(tmp_path / "run")] == [0, 2, 2]
    torch.testing.assert_close(load_visual_tokenizer(tmp_path / "run/export").state_dict(), later, rtol=0, atol=0)


def test_a_run_with_no_whole_checkpoint_or_a_later_format_is_left_alone(train, tmp_path):
    train("train.steps=2")
    state = tmp_path / "run/checkpoints/step_00000002/state.json"
    for text, message in (('{"format": 3}', "upgrade Triptych"), ("{", "every checkpoint")):
        state.write_text(text)
        with pytest.raises(RunError, match=message):
            train()
        assert state.read_text() == text and len(jobs.metrics(tmp_path / "run")) == 2


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_a_checkpoint_runs_no_code(train, tmp_path):
    train("train.steps=2")
    folder, payload = tmp_path / "run/checkpoints/step_00000002", pickle.dumps(MakesAFolder(tmp_path / "ran"))
    (folder / ".metadata").write_bytes(payload)
    state = checkpoints.read_state(folder)
    state["files"][".metadata"] = zlib.crc32(payload)
    (folder / "state.json").write_text(json.dumps(state | {"crc": checkpoints._state_crc(state)}))
    with pytest.raises(RunError, match="mkdir, which a checkpoint never holds"):
        train()
    load_visual_tokenizer(tmp_path / "run")  # falls back to the export
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("mode", "kept"), [("min", [5, 6]), ("max", [0, 5, 6])])
def test_the_last_and_the_best_checkpoints_are_kept(train, corpus, tmp_path, mode, kept):
    train(
        "train.steps=6",
        "checkpoint.every=1",
        "eval.every=3",
        f"data.val=[{corpus}/val.tar]",
        "checkpoint.best=val/loss/reconstruction",
        f"checkpoint.best_mode={mode}",
    )
    assert steps_saved(tmp_path / "run") == kept
    with pytest.raises(RunError, match=r"validation gives .*val/psnr"):
        train(f"data.val=[{corpus}/val.tar]", "checkpoint.best=val/typo", name="other")


@pytest.mark.parametrize("task", ["vlm", "tokenizer", "mlm"])
def test_init_from_starts_a_new_run_from_earlier_weights(corpus, tmp_path, task):
    validation = f"data.val=[{corpus}/val.tar]"
    first = jobs.train(task, tmp_path / "first", corpus / "shards", validation, "train.steps=2")
    for index, start in enumerate(("first", "first/checkpoints/step_00000002", "first/export")):
        rows = jobs.train(
            task,
            tmp_path / f"next{index}",
            corpus / "shards",
            validation,
            "train.steps=0",
            "seed=1",
            f"init_from={tmp_path / start}",
        )
        assert rows[0]["val/loss"] == pytest.approx(first[-1]["val/loss"], abs=1e-6) != first[0]["val/loss"]


def test_non_finite_steps_in_a_row_stop_the_run(train, monkeypatch):
    forward = TokenizerTask.forward
    monkeypatch.setattr(
        TokenizerTask, "forward", lambda self, batch: forward(self, batch | {"images": batch["images"] * float("nan")})
    )
    with pytest.raises(RunError, match="3 steps in a row had non-finite"):
        train("train.max_nonfinite_steps=3")


def test_a_validation_that_a_signal_cut_short_is_done_on_resume(train, corpus, tmp_path, monkeypatch):
    overrides, evaluate = [f"data.val=[{corpus}/val.tar]", "eval.every=2", "eval.batch_size=4"], TokenizerTask.evaluate
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(
            TokenizerTask,
            "evaluate",
            lambda self, *rest: (self.step == 2 and os.kill(os.getpid(), 15)) or evaluate(self, *rest),
        )
        train(*overrides)
    assert "val/loss" not in jobs.metrics(tmp_path / "run")[-1]
    train(*overrides, "train.steps=2")
    assert "val/loss" in checkpoints.find_checkpoint(tmp_path / "run").state["metrics"]  # so it can be the best
    assert [row.get("val/loss") for row in train(*overrides)] == [
        row.get("val/loss") for row in train(*overrides, name="whole")
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [("gone.tar", "does not exist"), ("none-*.tar", "matches no"), ("bare.tar", "no_text: no .*the fields are jpg")],
)
def test_bad_data_is_reported_before_any_weights_load(tmp_path, monkeypatch, source, message):
    files.write_tar(tmp_path / "bare.tar", [(key, {"jpg": members["jpg"]}) for key, members in files.captioned(5)])
    monkeypatch.setattr(VLMTask, "__init__", lambda *_: pytest.fail("the model was built"))
    with pytest.raises(DataError, match=message):
        jobs.train("vlm", tmp_path / "run", tmp_path / source)


def test_a_stream_survives_pickling_for_platforms_that_spawn_workers(corpus):
    recipe, vlm = recipe_for(
        "tiny://qwen3_vl",
        f"data.train=[{corpus}/table.arrow, {corpus}/shards, {corpus}/media.jsonl]",
        "data.num_workers=0",
    )
    stream = Stream(vlm.data, recipe, seed=0, batch_size=8)
    ours, theirs = (next(each.batches())["host"]["input_ids"] for each in (pickle.loads(pickle.dumps(stream)), stream))
    assert torch.equal(ours, theirs)
