"""LoRA through peft. Adapters go into the stock model in place, so its own forward and names keep working."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from ..task import ModelError
from .settings import LoraSettings


def add_adapters(model: Any, settings: LoraSettings, part_of: Callable[[str], str]) -> Any:
    """Returns peft's wrapper, which only the export needs."""
    from peft import LoraConfig, get_peft_model

    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and part_of(name) in settings.parts
        and module is not model.get_output_embeddings()
    ]
    for wanted in settings.modules or ():
        if not any(name.endswith(f".{wanted}") for name in layers):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise ModelError(f"model.lora.modules: no {wanted} in the parts {settings.parts}; they have {known}")
    targets = [
        name for name in layers if not settings.modules or name.endswith(tuple(f".{end}" for end in settings.modules))
    ]
    if not targets:
        raise ModelError("model.lora.parts names no part with linear layers")
    wrapper = get_peft_model(
        model,
        LoraConfig(r=settings.rank, lora_alpha=settings.alpha, lora_dropout=settings.dropout, target_modules=targets),
    )
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(part_of(name) not in settings.parts)
    return wrapper


def save_adapter(wrapper: Any, base: Any, base_name: str, folder: Path) -> None:
    """The adapters, and as `modules_to_save` every module whose weights are no longer those of `base`."""
    from peft import get_peft_model_state_dict

    model, before = wrapper.get_base_model(), base.state_dict()
    now = {
        name.replace(".base_layer.", "."): value for name, value in model.state_dict().items() if ".lora_" not in name
    }
    # A frozen weight may have been held in 16 bits.
    kinds = (torch.float32, torch.bfloat16, torch.float16)
    changed = [
        name
        for name, value in now.items()
        if not any(torch.equal(value, before[name].to(kind).to(value.dtype)) for kind in kinds)
    ]
    owners = sorted({name.rpartition(".")[0] for name in changed})
    if awkward := [owner for owner in owners if any(model.get_submodule(owner).children())]:
        raise ModelError(
            f"an adapter cannot hold the trained weights of {', '.join(awkward[:3])}: "
            "export with model.lora.export=merged"
        )
    weights = get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    weights |= {
        f"base_model.model.{name}": value.clone() for name, value in now.items() if name.rpartition(".")[0] in owners
    }
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = copy.copy(wrapper.peft_config["default"])
    config.modules_to_save, config.inference_mode = owners or None, True
    config.base_model_name_or_path = str(Path(base_name).resolve()) if Path(base_name).exists() else base_name
    config.save_pretrained(folder)
