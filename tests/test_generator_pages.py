"""The tokenizer's how-to, the generator's demo and the scripts behind the figures of docs/tokenizers.md."""

import json
import shlex
import subprocess

import torch

from benchmarks.judge_drawings import judge
from data import make_loader
from tests.support import jobs, manual, visual

PAGE = "docs/how-to/tokenizer.md"
SHORT = ["train.steps=2", "train.global_batch_size=2", "train.micro_batch_size=2", "data.num_workers=0"]


def test_the_how_to_goes_from_pictures_to_a_scored_generator(parts, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    visual.write_class_folders(tmp_path / "pictures", 30)
    manual.save_named_blocks(PAGE, tmp_path)
    scored = f"metrics={{frechet_backbone: {parts.dinov2}, frechet_image_size: 28, grid_samples: 1}}"
    smaller = {
        "train_tokenizer": [*SHORT, "data.image_size=16", "model.width=8"],
        "examples/train_generator.py": [*SHORT, "data.image_size=16", "model={layers: 1, width: 16}", scored],
    }
    for name, *words in map(shlex.split, manual.commands(PAGE)):
        manual.run(str(jobs.ROOT / name) if name.endswith(".py") else name, *words, *smaller.get(name, []))
    assert json.loads((tmp_path / "scores/tokenizer/metrics.json").read_text())["val/psnr"] > 0
    assert json.loads((tmp_path / "scores/generator/metrics.json").read_text())["val/frechet_dinov2"] > 0
    assert (tmp_path / "cats.png").exists()

    capsys.readouterr()
    options = ["--samples", 20, "--backbone", parts.dinov2, "--side", 28]
    jobs.run("benchmarks.compare_tokenizers", "pictures", "pictures", "runs/generator", *options)
    floor, row = map(json.loads, capsys.readouterr().out.splitlines())
    assert floor == {"training_pictures": 0} and row["tokens"] == 4
    assert min(row[name] for name in ("reconstructions", "samples", "random_codes")) > 0


def test_the_demo_s_one_command_makes_its_tokenizer_and_shards_once(tmp_path, monkeypatch):
    def in_this_process(words, env):
        started.append(words[3])
        jobs.run(*words[3:])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "call", in_this_process)
    started, pictures = [], visual.write_class_folders(tmp_path / "pictures")
    (tmp_path / "small.yaml").write_text(
        "{base: configs/tokenizer/demo.yaml, data: {train: [pictures], val: [], image_size: 16}, train: {steps: 1}}"
    )
    words = [f"prepare={{tokenizer: small.yaml, pictures: {pictures}}}", "data={val: [], image_size: 16}", *SHORT]
    for steps in (1, 2):
        jobs.run("examples.train_generator", "configs/generator/demo.yaml", *words, f"train.steps={steps}")
    assert started == ["train_tokenizer", "tools.encode"] and jobs.metrics("runs/generator_demo")[-1]["step"] == 2


def test_the_judge_names_real_drawings_and_refuses_others():
    batch = next(iter(make_loader("demo://drawings/val", batch_size=360)))
    pictures = batch["images"].float()
    verdicts = [judge(picture) for picture in pictures]
    assert [verdict.name for verdict in verdicts] == batch["labels"]
    assert len({verdict.corner for verdict in verdicts}) == 4
    two_shapes = torch.maximum(pictures[0], pictures[0].flip(2))
    noise = 255 * torch.rand(3, 64, 64)
    assert [judge(picture) for picture in (two_shapes, noise, torch.zeros(3, 64, 64))] == [None] * 3
