"""Opens an image tokenizer's export or weights file, and reconstructs a picture with it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from models import load_visual_tokenizer
from training import Job, Request, RunError, Trained
from training.job import load_export_into_new_model

from .inputs import batch_of, model_settings, sample_of


def recognises(path: Path) -> bool:
    return path.is_file() or "quantizer" in model_settings(path)


def open_export(job: Job, path: str, values: dict[str, Any], overrides: Sequence[str]) -> Trained:
    """The weights say which network they are, also where no run recorded a config."""
    given = values.get("model") or None  # from --config, for a file that stores none
    network = load_visual_tokenizer(path, given if Path(path).is_file() else None).config
    data = {"image_size": network.image_size or 256} | values.get("data", {})
    model = values.get("model", {}) | dataclasses.asdict(network)
    return load_export_into_new_model(job, path, values | {"data": data, "model": model}, overrides)


def generate(trained: Trained, request: Request) -> str:
    """Write the picture's reconstruction."""
    if len(request.media) != 1:
        raise RunError("give one image to reconstruct")
    tokenizer, output = trained.model.tokenizer, request.output or Path("reconstruction.png")
    batch = batch_of(trained.recipe, sample_of(trained.config.data, {"image": request.media[0]}), request.device)
    codes = tokenizer.encode(batch["images"] / 127.5 - 1)
    noise = torch.randn(batch["images"].shape, generator=torch.Generator().manual_seed(trained.config.seed))
    pixels = ((tokenizer.decode(codes, noise)[0] + 1) * 127.5).round().byte()
    output.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy()).save(output)
    return f"{codes.shape[1]} x {codes.shape[2]} codes, reconstructed to {output}"
