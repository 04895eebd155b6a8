"""A VLM's export keeps its base model's files, and an adapter can be trained further."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoProcessor

from models import ModelError, load_vlm
from models.vlm.tiny import tiny_model, tiny_processor
from tests.support import jobs

ADAPTER = "model.lora={rank: 2, export: adapter}"
SHORT = ["train.steps=1", "train.global_batch_size=2", "data.max_pixels=2048", "optimizer.lr=1e-2"]


def read(path):
    return json.loads(path.read_text())


def as_published(source, folder):
    """A model folder with the files that transformers 4 wrote, as the Hub's Qwen models have them."""
    shutil.copytree(source, folder)
    nested = read(folder / "processor_config.json")
    (folder / "processor_config.json").unlink()
    image = nested["image_processor"] | {"processor_class": nested["processor_class"]}
    size = image.pop("size")
    image |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(image))
    template = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    tokenizer = read(folder / "tokenizer_config.json")
    tokenizer["additional_special_tokens"] = tokenizer.pop("extra_special_tokens")
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    config = read(folder / "config.json")
    rope = config["text_config"].pop("rope_parameters")
    config["text_config"] |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    config["text_config"]["perceiver_config"] = {"torch_dtype": "float32"}  # a leftover that SmolVLM's has
    config["torch_dtype"] = config.pop("dtype")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_an_export_keeps_the_base_s_files_and_changes_only_what_training_did(parts, corpus, tmp_path, caplog, dtype):
    base, export = as_published(parts.qwen("qwen2_5_vl"), tmp_path / "base"), tmp_path / "run/export"
    jobs.train("vlm", tmp_path / "run", corpus / "shards", f"model.name={base}", f"model.export_dtype={dtype}", *SHORT)
    assert "older transformers" not in caplog.text
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.json"] + ["config.json"] * (dtype == "fp32"):
        assert (export / name).read_bytes() == (base / name).read_bytes()
    assert not (export / "processor_config.json").exists() and "rope_parameters" not in read(export / "config.json")
    assert read(export / "preprocessor_config.json")["max_pixels"] == 2048
    processor = AutoProcessor.from_pretrained(export)
    assert processor.image_processor.size["longest_edge"] == 2048 and processor.video_processor.num_frames == 8
    assert AutoConfig.from_pretrained(export).dtype == {"fp32": torch.float32, "bf16": torch.bfloat16}[dtype]
    assert all(path.stat().st_mode & 0o044 == 0o044 for path in export.iterdir())


def test_experts_are_exported_in_the_layout_that_the_base_has(corpus, tmp_path):
    processor = tiny_processor("qwen3_vl_moe")
    processor.save_pretrained(tmp_path / "base")
    model = tiny_model("qwen3_vl_moe", processor, {"hidden_size": 96})
    model.save_pretrained(tmp_path / "base")
    weights = load_file(tmp_path / "base/model.safetensors")
    published = {
        key: (value.mT if ".experts." in key else value).clone().contiguous() for key, value in weights.items()
    }
    del weights
    (tmp_path / "base/model.safetensors").unlink()
    save_file(published, tmp_path / "base/model.safetensors", metadata={"format": "pt"})
    frozen = "optimizer.part_lr={language: 0}"
    jobs.train("vlm", tmp_path / "run", corpus / "shards", f"model.name={tmp_path}/base", frozen, *SHORT)
    exported = load_file(tmp_path / "run/export/model.safetensors")
    experts = [key for key in published if ".experts." in key]
    assert len(experts) == 4 and all(torch.equal(exported[key], published[key]) for key in experts)


def test_an_adapter_export_is_continued_and_exported_again(parts, corpus, tmp_path):
    def train(name, *overrides):
        words = [f"model.name={parts.qwen('qwen3_vl')}", ADAPTER, f"data.val=[{corpus}/val.tar]", *SHORT, *overrides]
        return jobs.train("vlm", tmp_path / name, corpus / "shards", *words)

    first = train("first")
    second = train("second", f"init_from={tmp_path}/first/export", "optimizer.lr=1e-9")
    assert abs(first[0]["val/loss"] - first[-1]["val/loss"]) > 0.01
    assert first[-1]["val/loss"] == pytest.approx(second[0]["val/loss"], abs=1e-6)
    before, after = (load_file(tmp_path / name / "export/adapter_model.safetensors") for name in ("first", "second"))
    torch.testing.assert_close(after, before)
    torch.testing.assert_close(*(load_vlm(tmp_path / name)[0].state_dict() for name in ("first", "second")))
    with pytest.raises(ModelError, match="another rank"):
        train("third", f"init_from={tmp_path}/first/export", "model.lora.rank=4")


@pytest.mark.parametrize("start", ["tuned", "tuned/export", None])
def test_an_adapter_that_could_not_be_exported_is_refused_before_the_first_step(parts, corpus, tmp_path, start):
    words = [ADAPTER, *SHORT]
    if start:
        name = f"model.name={parts.qwen('qwen3_vl')}"
        jobs.train("vlm", tmp_path / "tuned", corpus / "shards", name, *SHORT)
        words += [name, f"init_from={tmp_path / start}"]
    with pytest.raises(ModelError, match=r"model\.lora\.export=merged"):
        jobs.train("vlm", tmp_path / "run", corpus / "shards", *words)
    assert not jobs.metrics(tmp_path / "run") and not list(Path(tmp_path).glob("run/checkpoints/*"))


def test_an_adapter_s_base_is_asked_for_at_the_revision_that_it_records(tmp_path):
    adapter = {"base_model_name_or_path": "nobody/nothing", "revision": "a" * 40}
    (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
    with pytest.raises(ModelError, match=f"at its pinned revision {'a' * 40}"):
        load_vlm(tmp_path)
