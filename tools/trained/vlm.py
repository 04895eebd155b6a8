"""Opens a VLM's export or any stock image-text model, and asks it questions."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data.media.images import looks_like_picture
from data.sources.paths import open_shard
from training import Job, Request, RunError, Trained

from .inputs import batch_of, model_settings, sample_of

log = logging.getLogger("triptych")


def recognises(path: Path) -> bool:
    """A stock folder with a vision tower, a peft adapter, or a name on the Hub."""
    return not path.exists() or "vision_config" in model_settings(path) or (path / "adapter_config.json").is_file()


def open_export(job: Job, path: str, values: dict[str, Any], overrides: Sequence[str]) -> Trained:
    """The export takes the place of the base model, so that one need not be within reach."""
    loaded = {"name": path, "vision_encoder": None, "language_model": None, "lora": None, "compile": False}
    trained = job.build(job.config_from(values | {"model": values.get("model", {}) | loaded}, overrides))
    own = [name for name, weight in trained.model.named_parameters() if weight.requires_grad]
    if added := [name for name in own if not name.startswith("model.")]:
        log.warning(
            "%s is a stock model without the job's own weights (%s), so loss terms that use them are not the run's: "
            "name the run folder instead",
            path,
            ", ".join(added[:4]),
        )
    return trained


def generate(trained: Trained, request: Request) -> str:
    """Caption the images or videos, or answer the prompt about them."""
    if not request.media and not request.prompt:
        raise RunError("give an image or a video, or a --prompt")
    data = trained.config.data
    parts = [{"type": _kind_of(path, data.limits.network_tries), "path": path} for path in request.media]
    parts.append({"type": "text", "text": request.prompt or data.for_source(sample_of(data, {}).config).prompts[0]})
    turns = [{"role": "user", "content": parts}, {"role": "assistant", "content": "unknown"}]
    return trained.model.generate(batch_of(trained.recipe, sample_of(data, {"messages": turns}), request.device))[0]


def _kind_of(path: str, tries: int) -> str:
    if Path(path).is_dir():
        return "video"
    with open_shard(path, tries) as file:
        return "image" if looks_like_picture(file.read(16)) else "video"
