"""Opens a VLM's export or any stock image-text model, and asks it questions."""

import copy
import dataclasses
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data.media.images import looks_like_picture
from data.sources.paths import open_shard
from models import VLMLoss
from models.vlm import generation
from models.vlm.predictions import prediction_rows, warn_of_cut_answers
from training import Job, Request, RunError, Sampling, Trained

from .inputs import batch_of, model_settings, sample_of

log = logging.getLogger("triptych")


def recognises(path: Path) -> bool:
    """A stock folder with a vision tower, a peft adapter, or a name on the Hub."""
    return not path.exists() or "vision_config" in model_settings(path) or (path / "adapter_config.json").is_file()


def open_export(job: Job, path: str, values: dict[str, Any], overrides: Sequence[str]) -> Trained:
    """The export takes the place of the base model, so only an objective with a reference needs that within reach."""
    model, loss = values.get("model", {}), values.get("loss", {})
    if loss.get("objective") == "dpo" or loss.get("kl_weight"):
        loss = loss | {"reference": loss.get("reference") or values.get("init_from") or model.get("name")}
        if not loss["reference"]:
            raise RunError(f"the reference model of {path} was assembled at the start of its run: name the run folder")
    model = model | {"name": path, "vision_encoder": None, "language_model": None, "lora": None, "compile": False}
    model.pop("tiny", None)
    trained = job.build(job.config_from(values | {"model": model, "loss": loss}, overrides))
    own = [name for name, weight in trained.model.named_parameters() if weight.requires_grad]
    if added := [name for name in own if not name.startswith("model.")]:
        log.warning(
            "%s is a stock model without the job's own weights (%s), so loss terms that use them are not the run's: "
            "name the run folder instead",
            path,
            ", ".join(added[:4]),
        )
    return trained


def inference_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Without its objective, the model needs no reference and no reward functions."""
    ours = {item.name for item in dataclasses.fields(VLMLoss)}
    return values | {"loss": {key: value for key, value in values.get("loss", {}).items() if key not in ours}}


def prompt_recipe(trained: Trained, prompt: str | None) -> Any:
    """The job's own recipe, switched to prompts, so that a fork's preprocessing stays."""
    recipe = copy.copy(trained.recipe)
    recipe.reads, recipe.prompt = "prompts", prompt
    return recipe


def predict(trained: Trained, batch: dict[str, Any], sampling: Sampling) -> list[dict[str, Any]]:
    task = trained.model
    answers = generation.generate(task, batch, *sampling) if sampling.temperature else task.generate(batch)
    return prediction_rows(batch, answers)


def generate(trained: Trained, request: Request) -> str:
    """Caption the images or videos, or answer the prompt about them."""
    if not request.media and not request.prompt:
        raise RunError("give an image or a video, or a --prompt")
    data = trained.config.data
    parts = [{"type": _kind_of(path, data.limits.network_tries), "path": path} for path in request.media]
    parts.append({"type": "text", "text": request.prompt or data.for_source(sample_of(data, {}).config).prompts[0]})
    sample = sample_of(data, {"messages": [{"role": "user", "content": parts}]})
    (row,) = predict(trained, batch_of(prompt_recipe(trained, None), sample, request.device), Sampling())
    if "reasoning" in row:
        log.info("reasoning: %s", row["reasoning"])
    for box in row.get("boxes", []):
        log.info("in the original picture's pixels: %s", json.dumps(box, ensure_ascii=False))
    warn_of_cut_answers(row["cut_off"], 1, trained.model.metrics.max_new_tokens)
    return row["prediction"]


def _kind_of(path: str, tries: int) -> str:
    if Path(path).is_dir():
        return "video"
    with open_shard(path, tries) as file:
        return "image" if looks_like_picture(file.read(16)) else "video"
