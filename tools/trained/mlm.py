"""Opens a masked language model's export or a stock BERT folder, and fills masks with it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from models import load_mlm
from training import Job, Request, RunError, Trained

from .inputs import model_settings, sample_of


def recognises(path: Path) -> bool:
    return model_settings(path).get("model_type") == "bert" or (path / "image_bert.json").is_file()


def open_export(job: Job, path: str, values: dict[str, Any], overrides: Sequence[str]) -> Trained:
    """The job builds its task from the export's own parts, so neither a base model nor the training text is needed."""
    network, _ = load_mlm(path)
    parts: dict[str, Any] = {
        "text": f"{path}/text" if network.vision else path,
        "vision": f"{path}/vision_backbone" if network.vision else None,
        "tokenizer": None,
        "text_config": {},
        "vision_config": {},
    }
    trained = job.build(job.config_from(values | {"model": values.get("model", {}) | parts}, overrides))
    trained.model.model = network  # with the layers that join the parts, and the pixel statistics of its training
    trained.model.load_heads(Path(path))
    return trained


def generate(trained: Trained, request: Request) -> str:
    """Fill each mask token in the prompt, looking at the picture."""
    recipe, data = trained.recipe, trained.config.data
    tokenizer = recipe.tokenizer
    if tokenizer.mask_token not in (request.prompt or ""):
        raise RunError(f"give a --prompt with {tokenizer.mask_token} in it")
    if len(request.media) != (1 if recipe.images else 0):
        raise RunError("give one image" if recipe.images else "this model reads text only")
    images = None
    if request.media:
        images = recipe.picture(sample_of(data, {"image": request.media[0]}))["image"][None].to(request.device)
    encoded = tokenizer(request.prompt, return_tensors="pt", truncation=True, max_length=data.max_length)
    ids = encoded.input_ids.to(request.device)
    guesses = trained.model.model(ids, images=images).argmax(-1)
    return tokenizer.decode(torch.where(ids == tokenizer.mask_token_id, guesses, ids)[0], skip_special_tokens=True)
