"""Writes what a release stores, as small as it runs: `python tests/released/make.py CHECKOUT ARCHIVE.tar.xz`.

CHECKOUT is a clone at the released commit, and only its code runs. All data is generated. Each run stops after two
steps; `expected.json` holds its validation figures there, and the losses with which the release itself went on.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

COMMON = {
    "train": {"steps": 2, "global_batch_size": 4, "micro_batch_size": 2},
    "optimizer": {"lr": 1e-2, "schedule": "constant"},
    "eval": {"generate_samples": 0},
    "log": {"every": 1},
}
SHARDS = {"train": ["shards/train"], "val": ["shards/val"], "num_workers": 0, "lanes": 2}
VLM = {"task": "vlm", "data": SHARDS | {"max_pixels": 1024}, "metrics": {"max_new_tokens": 3}}
CONV = {"width": 4, "multipliers": [1, 1], "blocks": 1, "latent_channels": 4, "attention": False, "codebook_size": 16}
TOKENIZER = {"task": "tokenizer", "data": SHARDS | {"image_size": 16}, "model": CONV}
BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
RUNS = {
    "vlm": VLM | {"model": {"name": "base"}},
    "vlm_lora": VLM | {"model": {"name": "base", "lora": {"rank": 2, "export": "adapter"}}},
    "tokenizer": TOKENIZER,
    "tokenizer_gan_ema": TOKENIZER
    | {
        "loss": {"gan": {"weight": 0.5, "width": 4, "layers": 1, "lecam": 0.1}},
        "train": COMMON["train"] | {"ema": 0.9},
    },
    "mlm": {
        "task": "mlm",
        "data": SHARDS | {"train": ["arrow"], "val": ["arrow"], "image_size": 32, "max_length": 16},
        "model": {
            "text": None,
            "text_config": BERT | {"max_position_embeddings": 16},
            "vision": "resnet",
            "vision_config": {"embedding_size": 4, "hidden_sizes": [4, 4], "depths": [1, 1], "layer_type": "basic"},
        },
    },
}


def write_inputs():
    import torch
    from PIL import Image

    from models.vlm.tiny import tiny_model, tiny_processor

    Path("photos").mkdir()
    colours = ["red", "green", "blue", "yellow", "purple", "white"]
    for index in range(24):
        picture = Image.new("RGB", (32, 32), (10 * index, 0, 0))
        picture.paste(colours[index % 6], (index // 2, 4, index // 2 + 12, 16))
        picture.save(f"photos/{index:02d}.jpg")
        Path(f"photos/{index:02d}.txt").write_text(f"a {colours[index % 6]} square at the top")
    torch.manual_seed(0)
    processor = tiny_processor("qwen3_vl")
    processor.save_pretrained("base")
    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 12}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    tiny_model("qwen3_vl", processor, text, vision).save_pretrained("base")


def write_runs():
    from tests.support import jobs

    jobs.run("tools.prepare", "photos", "shards", "--val-last", 4, "--shard-size", 12)
    jobs.run("tools.prepare", "photos", "arrow", "--val-last", 4, "--format", "arrow")
    expected = {}
    for name, config in RUNS.items():
        Path(f"{name}.yaml").write_text(json.dumps(COMMON | config))
        script = f"train_{config['task']}"
        jobs.run(script, f"{name}.yaml")
        shutil.copytree(f"runs/{name}", "continued")
        jobs.run(script, f"{name}.yaml", "train.steps=4", "output_dir=continued")
        figures = {key: value for key, value in jobs.metrics(f"runs/{name}")[-1].items() if key.startswith("val/")}
        expected[name] = {"figures": figures, "losses": jobs.losses(jobs.metrics("continued"))}
        shutil.rmtree("continued")
        Path(f"runs/{name}/curves.png").unlink()
    Path("expected.json").write_text(json.dumps(expected, indent=1))
    jobs.run("tools.encode", "runs/tokenizer", "shards/val", "tokens")
    adapter = Path("runs/vlm_lora/export/adapter_config.json")  # it names its base by an absolute path
    adapter.write_text(adapter.read_text().replace(f"{Path.cwd()}/", ""))


def main():
    checkout, archive = (Path(word).resolve() for word in sys.argv[1:])
    sys.path.insert(0, str(checkout))
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["OMP_NUM_THREADS"] = "1"
        write_inputs()
        write_runs()
        shutil.copytree(checkout / "examples", "examples", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copytree(
            checkout / "docs", "docs", ignore=shutil.ignore_patterns("images", "performance.md", "results.md")
        )
        with tarfile.open(archive, "w:xz") as tar:
            for name in sorted(os.listdir()):
                tar.add(name)


if __name__ == "__main__":
    main()
