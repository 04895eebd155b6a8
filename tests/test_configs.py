import json
import re

import pytest

import train_vlm
from tests.support import jobs
from tools.jobs import open_config
from training import RunError, load_config

SHIPPED = sorted(path for task in ("vlm", "tokenizer", "mlm") for path in (jobs.ROOT / "configs" / task).glob("*.yaml"))
DEMO = "configs/vlm/demo.yaml"


def small_stand_ins(config, corpus, parts):
    """Overrides that swap a config's data and Hub models for tiny ones, and leave its other choices alone."""
    words = [
        "train.steps=2",
        "train.global_batch_size=2",
        "train.micro_batch_size=1",
        "eval.max_samples=4",
        "eval.batch_size=2",
        "eval.generate_samples=2",
        "data.num_workers=0",
    ]
    for split in ("train", "val"):
        for index, source in enumerate(getattr(config.data, split)):
            rows = "text.jsonl" if "text" in source.path else "media.jsonl"
            path = corpus / (rows if config.task == "vlm" and "json" in source.path else "shards")
            words += (
                []
                if source.path.startswith("demo://")
                else [f"data.{split}.{index}={{path: {path}, root: null, skip: 0, holdout: {source.holdout and 0.5}}}"]
            )
    model = config.model
    if config.task == "tokenizer":
        words += [
            "data.image_size=32",
            "model.width=8",
            "model.latent_channels=8",
            "loss.gan={start_step: 1, width: 8}",
        ]
        return words + [f"loss.perceptual={parts.resnet}", "metrics.inception=null", "checkpoint.best=val/loss"] * bool(
            config.loss.perceptual
        )
    if config.task == "mlm":
        vision = {"microsoft/resnet-50": parts.resnet, "google/vit-base-patch16-224": parts.vit}.get(
            model.vision, model.vision
        )
        return [
            *words,
            "data.image_size=64",
            f"model.vision={json.dumps(vision)}",
            *[f"model.text={parts.bert}"] * bool(model.text),
        ]
    words += ["metrics.max_new_tokens=2"] + ["data.pack_tokens=400"] * bool(config.data.pack_tokens)
    if not model.name or model.name.startswith("runs/"):
        return words + (
            [] if model.name else [f"model.vision_encoder={parts.siglip}", f"model.language_model={parts.language}"]
        )
    family = (
        parts.smolvlm if "SmolVLM" in model.name else parts.qwen("qwen2_5_vl" if "2.5" in model.name else "qwen3_vl")
    )
    return words + [f"model.name={family}", "data.max_pixels=4096"] * (not model.name.startswith("tiny://"))


@pytest.mark.parametrize(
    "path",
    [path for path in SHIPPED if path.stem != "assemble_stage2"],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_every_shipped_config_trains_at_tiny_size(corpus, parts, tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)  # stage 2 finds stage 1 where its default output folder is
    for stage in [path, path.with_stem("assemble_stage2")] if path.stem == "assemble_stage1" else [path]:
        script, config = open_config(str(stage), [])
        jobs.run(script.name, stage, *small_stand_ins(config, corpus, parts))
        rows = jobs.metrics(config.output_dir)
        assert rows[-1]["step"] == 2 and rows[-1]["loss"] > 0 and rows[-1]["val/loss"] > 0
        assert list((tmp_path / config.output_dir / "export").rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=3", "unknown key train.stepz; did you mean train.steps?"),
        ("train.lr=3", "did you mean optimizer.lr?"),
        ("data.train.0.wieght=2", "did you mean data.train.0.weight?"),
        ("train.steps=many", "train.steps must be a whole number, not 'many'"),
        ("train.parallel=zero", "train.parallel must be one of ddp, fsdp"),
        ("log.every=0", "log.every must be at least 1"),
        ("data.train=x.tar", "data.train must be a list"),
        ("data.train.5.weight=1", "a list index from 0 to 1"),
        ("optimizer.part_lr.visual=0", "the parts are vision, connector"),
        ("train.micro_batch_size=5", "must be a multiple"),
        ("--steps", "overrides look like key=value"),
    ],
)
def test_a_wrong_key_or_value_fails_at_once_and_helps(override, message):
    with pytest.raises(RunError, match=re.escape(message)):
        load_config(train_vlm.Config, [DEMO, override])


def test_inheritance_overrides_and_the_default_folder(tmp_path):
    text = f"base: {DEMO}\r\noptimizer: {{lr: 3e-5}}\r\ndata:\r\n  train: [a.tar, b.tar]\r\nseed: ${{train.steps}}\r\n"
    (tmp_path / "mine.yaml").write_text(text, encoding="utf-8-sig")
    config = load_config(
        train_vlm.Config,
        [
            str(tmp_path / "mine.yaml"),
            "data.train.0.weight=2",
            "data.train.1.weight=1",
            "data.val=[]",
            "train.steps=7",
            "data.system=Say: hi",
        ],
    )
    assert [(source.path, source.weight) for source in config.data.train] == [
        ("a.tar", 2),
        ("b.tar", 1),
    ] and not config.data.val
    assert (config.optimizer.lr, config.optimizer.warmup_steps, config.seed, config.output_dir, config.data.system) == (
        3e-5,
        30,
        7,
        "runs/mine",
        "Say: hi",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "not valid"),
        ("- 1", "not a list"),
        ("base: mine.yaml", "its own base"),
        ("task: mlm", "train_mlm.py"),
        ("task: VLM", "needs .vlm.$"),
    ],
)
def test_a_broken_config_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(RunError, match=f"mine.yaml.*{message}"):
        load_config(train_vlm.Config, [str(tmp_path / "mine.yaml")])
