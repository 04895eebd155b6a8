"""Loads processors and models. The family always comes from the model's own config."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from ..loading import from_pretrained
from ..task import ModelError
from .assemble import assemble_model, assemble_processor
from .internals import transposing_without_copies
from .settings import VLMConfig
from .templates import plain_template
from .tiny import PATCH_SIZE, tiny_model, tiny_processor

TINY = "tiny://"
_LOADS_WEIGHTS = ContextVar("loads_weights", default=True)
loads_weights = _LOADS_WEIGHTS.get


@contextmanager
def without_weights() -> Iterator[None]:
    """Inside this, models are built from their configs alone. Use it with the meta device or with fake tensors."""
    token = _LOADS_WEIGHTS.set(False)
    try:
        yield
    finally:
        _LOADS_WEIGHTS.reset(token)


def load_processor(config: VLMConfig) -> Any:
    """Small and quick, so that the data can be checked before any weights load."""
    from transformers import AutoProcessor

    if config.name is None:
        processor = assemble_processor(config)
    elif config.name.startswith(TINY):
        processor = tiny_processor(
            config.name.removeprefix(TINY), config.tiny.vision.get("patch_size", PATCH_SIZE), words=config.tiny.words
        )
    else:
        processor = from_pretrained(AutoProcessor, config.name, "model.name")
    if not hasattr(processor, "image_processor") or not getattr(processor, "image_token", None):
        raise ModelError(
            f"model.name: {config.name} takes no images. To give a language model eyes, "
            "use model.vision_encoder and model.language_model"
        )
    if config.template:
        processor.chat_template = plain_template(
            config.template, processor.image_token, getattr(processor, "video_token", "")
        )
    return processor


def load_stock_model(config: VLMConfig, processor: Any) -> Any:
    """Weights keep their stored type here, which leaves them memory-mapped until they are cast or sharded."""
    if config.name is None:
        return assemble_model(config, processor, _pretrained)
    if config.name.startswith(TINY):
        return tiny_model(config.name.removeprefix(TINY), processor, config.tiny.text, config.tiny.vision)
    with transposing_without_copies():
        model = _load(config.name, "model.name")
    if hasattr(model.config, "image_grid_pinpoints"):  # the pixel budget may have narrowed them
        model.config.image_grid_pinpoints = processor.image_processor.image_grid_pinpoints
    return model


def load_vlm(path: str | Path, device: str | torch.device = "cpu") -> tuple[Any, Any]:
    """An export of train_vlm.py: the stock model in eval mode, with any adapter merged in, and its processor."""
    folder = Path(path).expanduser()
    name = str(folder / "export" if (folder / "export").is_dir() else path)
    return _load(name, "the export").to(device).eval(), load_processor(VLMConfig(name))


def _load(name: str, key: str, revision: str | None = None) -> Any:
    from transformers import AutoModelForImageTextToText

    adapter = Path(name).expanduser() / "adapter_config.json"
    if not adapter.exists():
        return _pretrained(AutoModelForImageTextToText, name, key, dtype="auto", revision=revision)
    from peft import PeftModel

    base = load_base_of_adapter(adapter.parent)
    if not loads_weights():
        return base
    return PeftModel.from_pretrained(base, adapter.parent).merge_and_unload().requires_grad_(True)


def load_base_of_adapter(folder: Path) -> Any:
    """In fp32, and at the Hub commit on which the adapter was trained."""
    adapter = json.loads((folder / "adapter_config.json").read_bytes())
    return _load(adapter["base_model_name_or_path"], f"the base model of {folder}", adapter.get("revision")).float()


def _pretrained(kind: Any, name: str, key: str, **options: Any) -> Any:
    """`kind.from_pretrained`, unless `without_weights` is in force."""
    from transformers import AutoConfig

    if loads_weights():  # kernels from the Hub would be fetched and swapped at every change of train and eval mode
        return from_pretrained(kind, name, key, use_kernels=False, **options)
    config = options.get("config") or from_pretrained(AutoConfig, name, key, revision=options.get("revision"))
    return kind.from_config(config) if hasattr(kind, "from_config") else kind(config)
