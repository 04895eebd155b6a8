"""A trained VLM to a stock model folder or a peft adapter, and back."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..loading import load_exactly
from .build import load_stock_model, load_vlm
from .lora import save_adapter

if TYPE_CHECKING:
    from .task import VLMTask


def write_export(task: "VLMTask", folder: Path) -> None:
    generation = task.model.generation_config
    stops = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    generation.eos_token_id = list(dict.fromkeys(token for token in (task.stop_id, *stops) if token is not None))
    generation.pad_token_id, generation._from_model_config = task.pad_id, False
    task.processor.save_pretrained(folder)
    if task.config.lora and task.config.lora.export == "adapter":
        generation.save_pretrained(folder)
        save_adapter(task._peft[0], load_stock_model(task.config, task.processor), task.config.name or "", folder)
        return
    model = task._peft[0].merge_and_unload() if task._peft else task.model
    dtype = torch.bfloat16 if task.config.export_dtype == "bf16" else torch.float32
    for name in model.config.sub_configs:
        if part := getattr(model.config, name, None):
            part.dtype = dtype
    model.to(dtype).save_pretrained(folder)


def read_export(task: "VLMTask", path: str) -> None:
    own = task.model.state_dict()
    weights = load_vlm(path)[0].state_dict()
    renamed = {name.replace(".base_layer.", "."): name for name in own}
    fresh = {name: tensor for name, tensor in own.items() if ".lora_" in name}
    load_exactly(task.model, fresh | {renamed.get(name, name): tensor for name, tensor in weights.items()}, path)
