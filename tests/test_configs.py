"""Every shipped config trains, with tiny stand-ins for its data and its pretrained models."""

import json

import pytest

from tests.support import jobs
from tools.jobs import open_config

SHIPPED = sorted(path for task in ("vlm", "tokenizer", "mlm") for path in (jobs.ROOT / "configs" / task).glob("*.yaml"))
SMALL_DAR = (
    "model.dar={tokens: 8, groups: 2, head_dim: 8, encoder_width: 16, encoder_layers: 1, decoder_width: 16, "
    "decoder_layers: 1, denoiser_width: 16, denoiser_layers: 2}"
)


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
            if config.task == "vlm" and config.loss.reads == "pairs":
                path = corpus / "pairs.jsonl"
            words += (
                []
                if source.path.startswith("demo://")
                else [f"data.{split}.{index}={{path: {path}, root: null, skip: 0, holdout: {source.holdout and 0.5}}}"]
            )
    model = config.model
    if config.task == "tokenizer":
        words += ["data.image_size=32", "loss.gan={start_step: 1, width: 8}"]
        words += [SMALL_DAR] if model.architecture == "dar" else ["model.width=8", "model.latent_channels=8"]
        if config.loss.alignment.weight:
            words += [f"loss.alignment={{teacher: {parts.dinov2}, layer: 1, width: 16, image_size: 28}}"]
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
    words += ["loss.max_new_tokens=2", "loss.group_size=2"] * (config.loss.objective == "grpo")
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
        assert rows[-1]["step"] == 2
        if "val/reward" in rows[-1]:  # GRPO's loss is about zero
            assert rows[-1]["val/answer_length"] > 0
        else:
            assert rows[-1]["loss"] > 0 and rows[-1]["val/loss"] > 0
        assert list((tmp_path / config.output_dir / "export").rglob("*.safetensors"))
