"""tools.plan against the memory that real steps take."""

import json
from pathlib import Path

import pytest
import torch

from benchmarks.plans import real_peak_gb
from tests.support import jobs, steps
from tools.jobs import open_config
from tools.plan import largest_within, plan
from tools.planning.fake_device import PlanningDevice
from tools.planning.largest import Rows, largest_in_data
from training import RunError

DEMO = str(jobs.ROOT / "configs/vlm/demo.yaml")
SMALL = ["data.max_length=160", "train.global_batch_size=8", "train.micro_batch_size=4", *steps.ONE_LAYER]
# Weights, optimizer state and activations all matter at this size.
SIZED = [*SMALL, "model.tiny.text={num_hidden_layers: 3, vocab_size: 3000}", "loss.chunk_tokens=32"]


def test_the_plan_is_within_15_percent_of_the_real_peak():
    real = {}
    for name, overrides in {
        "full": [],
        "lora": ["model.lora={rank: 4}", "optimizer.part_lr.vision=0"],
        "checkpointing": ["model.activation_checkpointing=true"],
    }.items():
        job, config = open_config(DEMO, [*SIZED, *overrides])
        real[name], planned = real_peak_gb(job, config), plan(job, config, 1)["peak_gb"]
        print(f"{name}: planned {1e3 * planned:.1f} MB, real {1e3 * real[name]:.1f} MB")
        assert planned == pytest.approx(real[name], rel=0.15), name
    assert real["checkpointing"] < 0.85 / 1.15 * real["full"]  # so one figure could not pass for both


def test_the_command_needs_no_weights_or_data_and_shards_the_state(parts, tmp_path, capsys):
    model = tmp_path / "model"
    model.mkdir()
    for path in Path(parts.qwen("qwen3_vl_moe")).iterdir():
        if path.suffix != ".safetensors":
            (model / path.name).write_bytes(path.read_bytes())

    def report(*words):
        jobs.run("tools.plan", DEMO, f"model.name={model}", "data.train=[missing/shards]", *SMALL, *words, "--json")
        return json.loads(capsys.readouterr().out)

    one = report()
    two = report("train.parallel=fsdp", "train.precision=bf16", "--gpus", 2)
    assert one["tokens"] == 4 * 160 and one["peak_gb"] > two["peak_gb"] > 0
    assert two["optimizer_gb"] == pytest.approx(one["optimizer_gb"] / 2, rel=0.02)
    assert two["checkpoint_gb"] == pytest.approx(3 * one["weights_gb"], rel=0.01)  # the weights and two moments


def test_the_planned_checkpoint_is_as_large_as_the_real_one(parts, corpus, tmp_path):
    overrides = [f"model.name={parts.qwen('qwen3_vl')}", "model.lora={rank: 32}", "data.max_length=160"]
    _, path, *words = jobs.arguments("vlm", tmp_path, corpus / "shards", *overrides, "train.steps=1")
    jobs.run("train_vlm", path, *words)
    stored = sum(file.stat().st_size for file in tmp_path.glob("checkpoints/step_*/*"))
    assert plan(*open_config(path, words), 1)["checkpoint_gb"] == pytest.approx(stored / 1e9, rel=0.15)


def test_it_says_what_fits_or_what_to_turn_on(capsys):
    jobs.run("tools.plan", DEMO, *SMALL, "--gpu-memory", 0.02)
    text = capsys.readouterr().out
    assert "does not fit" in text and "model.activation_checkpointing=true" in text
    assert "The largest train.micro_batch_size found to fit is 2." in text


def test_the_search_finds_the_largest_size_that_fits():
    def peak(size):
        return 10 + size + size**2 / 500

    sizes = list(range(4, 200, 2))
    for room in (12, 15, 40, 80, 1000):
        expected = max((size for size in sizes if peak(size) <= room), default=None)
        assert largest_within(room, peak, sizes, (16, peak(16)), 9) == expected


@pytest.mark.parametrize("overrides", [[], ["data.pack_tokens=400"]])
def test_no_real_micro_batch_has_more_tokens_than_the_drawn_one(corpus, tmp_path, overrides):
    job, config = open_config(DEMO, [*SMALL, f"data.train=[{corpus}/shards]", *overrides])
    recipe = job.build_recipe(config)
    drawn = Rows(config, recipe, tmp_path).batch(4, recipe.token_budget)
    tokens, real = (sum(batch["counts"]["tokens"]) for batch in (drawn, largest_in_data(job, config, recipe, 5)))
    assert real <= tokens == 4 * (recipe.token_budget or 160)


@pytest.mark.parametrize("name", ["vlm/dpo_demo", "vlm/grpo_demo", "tokenizer/demo", "mlm/demo"])
def test_every_script_and_objective_is_planned(name, corpus):
    overrides = SMALL if "vlm" in name else [f"data.train=[{corpus}/shards]"]
    job, config = open_config(str(jobs.ROOT / f"configs/{name}.yaml"), overrides)
    report = plan(job, config, 1)
    weights = sum(4 * parameter.numel() for parameter in job.build(config).model.parameters())
    assert report["weights_gb"] == pytest.approx(weights / 1e9, rel=0.05) and report["activations_gb"] > 0


@pytest.mark.parametrize("name", ["mlm/bert_base_captions", "tokenizer/demo", "vlm/assemble_stage1"])
def test_pretrained_parts_are_planned_from_their_configs(name, parts):
    overrides = {
        "mlm": [f"model.text={parts.bert}", f"model.vision={parts.vit}", "data.image_size=32"],
        "tokenizer": [f"loss.perceptual={parts.resnet}"],
        "vlm": [
            f"model.vision_encoder={parts.siglip}",
            f"model.language_model={parts.language}",
            "data.max_length=256",
        ],
    }[name.partition("/")[0]]
    job, config = open_config(str(jobs.ROOT / f"configs/{name}.yaml"), [*overrides, "train.precision=fp32"])
    weights = sum(4 * parameter.numel() for parameter in job.build(config).model.parameters())
    assert plan(job, config, 1)["weights_gb"] == pytest.approx(weights / 1e9, rel=0.1)


def test_a_shape_that_depends_on_computed_values_is_named():
    with PlanningDevice().counting(), pytest.raises(RunError, match=r"cannot be planned.*nonzero"):
        torch.ones(3, device="cpu:0").nonzero()


def test_limits_that_no_row_can_meet_are_named():
    with pytest.raises(RunError, match=r"refuses a row drawn to the config's limits.*--from-data"):
        plan(*open_config(DEMO, ["data.max_length=20"]), 1)
