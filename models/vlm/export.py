"""A trained VLM to a stock model folder or a peft adapter, and back."""

import copy
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..base import revision_of
from ..loading import load_exactly
from ..task import ModelError
from .base_files import keep_base_files
from .build import load_base_of_adapter, load_stock_model, load_vlm
from .lora import modules_to_save, same_adapters, save_adapter, weights_with_adapters

if TYPE_CHECKING:
    from .task import VLMTask

log = logging.getLogger("triptych")


def check_export(task: "VLMTask") -> None:
    """Raise now what `write_export` would raise after the last step."""
    _generation_config(task)
    if _exports_adapter(task):
        modules_to_save(task.model, _base_of_adapter(task))


def _base_of_adapter(task: "VLMTask") -> Any:
    if _stored_base(task) is None:
        raise ModelError(
            f"model.lora.export=adapter needs a stored base model, and {task.config.name} is drawn at random: "
            "set model.lora.export=merged"
        )
    return load_stock_model(task.config, task.processor)


def write_export(task: "VLMTask", folder: Path) -> None:
    task.model.generation_config = _generation_config(task)
    task.processor.save_pretrained(folder)
    if _exports_adapter(task):
        task.model.generation_config.save_pretrained(folder)
        task._peft[0].peft_config["default"].revision = revision_of(task.config.name or "")
        save_adapter(task._peft[0], _base_of_adapter(task), _stored_base(task) or "", folder)
    else:
        model = task._peft[0].merge_and_unload() if task._peft else task.model
        dtype = torch.bfloat16 if task.config.export_dtype == "bf16" else torch.float32
        for name in model.config.sub_configs:
            if part := getattr(model.config, name, None):
                part.dtype = dtype
        model.to(dtype).save_pretrained(folder)
    if base := _stored_base(task):
        keep_base_files(base, revision_of(base), task.processor, folder)


def read_export(task: "VLMTask", path: str) -> None:
    """An adapter goes on training where the run's adapters are alike. Anything else becomes the run's base weights."""
    folder = Path(path).expanduser()
    folder = folder / "export" if (folder / "export").is_dir() else folder
    if task.config.lora and (folder / "adapter_config.json").exists():
        adapted = _load_unmerged(folder)
        if same_adapters(task.model, adapted):
            load_exactly(task.model, weights_with_adapters(adapted), path)
            return
        if _exports_adapter(task):
            raise ModelError(
                f"the adapter in {path} cannot be continued with another rank, alpha or set of layers: "
                "give model.lora those of its adapter_config.json, or set model.lora.export=merged"
            )
        log.info("the adapter in %s has another rank, alpha or set of layers, so it is merged into the weights", path)
    own = task.model.state_dict()
    own_names = {name.replace(".base_layer.", "."): name for name in own}
    weights = {name: tensor for name, tensor in own.items() if ".lora_" in name}
    weights |= {own_names.get(name, name): tensor for name, tensor in load_vlm(path)[0].state_dict().items()}
    load_exactly(task.model, weights, path)


def _load_unmerged(folder: Path) -> Any:
    from peft import PeftModel

    return PeftModel.from_pretrained(load_base_of_adapter(folder), folder).get_base_model()


def _exports_adapter(task: "VLMTask") -> bool:
    return task.config.lora is not None and task.config.lora.export == "adapter"


def _stored_base(task: "VLMTask") -> str | None:
    """The folder or Hub name that the model and its processor came from. An assembled or random model has none."""
    name = task.config.name
    if name is None or name.startswith("tiny://"):
        return None
    return str(Path(name).expanduser())


def _generation_config(task: "VLMTask") -> Any:
    """The model's own, which also stops at the chat template's end of an answer."""
    generation = copy.deepcopy(task.model.generation_config)
    stops = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    if task.stop_id not in stops:
        generation.eos_token_id = [token for token in (task.stop_id, *stops) if token is not None]
    if generation.pad_token_id is None:
        generation.pad_token_id = task.pad_id
    generation._from_model_config = False  # or loading would derive it from the model's config again
    try:
        generation.validate(strict=True)
    except ValueError as error:
        raise ModelError(
            f"transformers will refuse to save the generation_config.json of {task.config.name}: mend it in a local "
            f"copy of the model. {error}"
        ) from None
    return generation
