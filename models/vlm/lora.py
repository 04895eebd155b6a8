"""LoRA through peft. Adapters go into the stock model in place, so its own forward and names keep working."""

import copy
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor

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


def modules_to_save(model: Any, base: Any) -> list[str]:
    """The modules whose own weights train or are no longer those of `base`. An adapter must carry them whole."""
    before, owners = base.state_dict(), set()
    for name, weight in _without_adapters(model).items():
        if weight.requires_grad or not _is_unchanged(weight, before[name]):
            owners.add(name.rpartition(".")[0])
    if awkward := sorted(owner for owner in owners if any(model.get_submodule(owner).children())):
        raise ModelError(
            f"an adapter cannot hold the weights of {', '.join(awkward[:3])}, which train or differ from the base "
            "model's: set model.lora.export=merged"
        )
    return sorted(owners)


def save_adapter(wrapper: Any, base: Any, base_name: str, folder: Path) -> None:
    """The adapters, and as `modules_to_save` every module whose weights are no longer those of `base`."""
    from peft import get_peft_model_state_dict

    model = wrapper.get_base_model().requires_grad_(False)  # training is over, so only the values count
    owners = modules_to_save(model, base)
    weights = get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    for name, weight in _without_adapters(model).items():
        if name.rpartition(".")[0] in owners:
            weights[f"base_model.model.{name}"] = weight.detach().clone()
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = copy.copy(wrapper.peft_config["default"])
    config.modules_to_save, config.inference_mode = owners or None, True
    config.base_model_name_or_path = str(Path(base_name).resolve()) if Path(base_name).exists() else base_name
    config.save_pretrained(folder)


def same_adapters(model: Any, other: Any) -> bool:
    """Whether two models have adapters of the same ranks and scales on the same layers."""

    def layout(network: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        shapes = {name: weight.shape for name, weight in network.named_parameters() if ".lora_" in name}
        scales = {name: module.scaling for name, module in network.named_modules() if hasattr(module, "lora_A")}
        return shapes, scales

    return layout(model) == layout(other)


def weights_with_adapters(loaded: Any) -> dict[str, torch.Tensor]:
    """The state of a model that peft has loaded, with each saved module in the place of the base model's."""
    state = loaded.state_dict()
    return {
        name.replace(".modules_to_save.default.", "."): weight
        for name, weight in state.items()
        if ".original_module." not in name
    }


def _without_adapters(model: Any) -> dict[str, torch.Tensor]:
    """The stock model's weights under their stock names."""
    state = model.state_dict(keep_vars=True)
    return {name.replace(".base_layer.", "."): weight for name, weight in state.items() if ".lora_" not in name}


def _is_unchanged(weight: torch.Tensor, original: torch.Tensor) -> bool:
    """At launch a weight may be sharded. Each rank then compares its own rows, and nothing is gathered."""
    if not isinstance(weight, DTensor):
        return any(_equal_by_precision(weight, original))
    shard_group, mine = weight.device_mesh.get_group(weight.device_mesh.ndim - 1), weight.to_local()
    start = shard_group.rank() * math.ceil(len(weight) / shard_group.size())
    answers = list(_equal_by_precision(mine, original[start : start + len(mine)]))
    equal = torch.tensor(answers, dtype=torch.int32, device=weight.device)
    dist.all_reduce(equal, dist.ReduceOp.MIN)
    return bool(equal.any())


def _equal_by_precision(weight: torch.Tensor, original: torch.Tensor) -> Iterator[bool]:
    """One answer for each precision in which a frozen weight may have been held."""
    now = weight.cpu()
    for kind in (torch.float32, torch.bfloat16, torch.float16):
        yield torch.equal(now, original.to(kind).to(now.dtype))
