"""The reference model, from which DPO and GRPO's KL term measure the trained one.

It is never saved: every launch of a run builds the same one from the config.
"""

import hashlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch

from ..checkpoints import find_weights
from ..loading import load_exactly
from ..task import ModelError
from .build import loads_weights
from .network import VLMNetwork
from .settings import VLMConfig


def adapters_off_is_exact(config: VLMConfig, trained_parts: Collection[str]) -> bool:
    """Switching the adapters off gives the starting model only if nothing else trains."""
    return config.lora is not None and set(trained_parts) <= {"lora", *config.lora.parts}


def load_reference(task: VLMNetwork, origin: str | None) -> VLMNetwork:
    """A second network with the weights of `origin`: a Hub name, export, run or checkpoint. None: as at step 0."""
    config = replace(task.config, activation_checkpointing=False, lora=None)
    stored = None
    if origin and loads_weights():
        folder = Path(origin).expanduser()
        stored = find_weights(folder, "model.")
        if not stored:
            name = str(folder / "export") if (folder / "export").is_dir() else origin
            config = replace(config, name=name, vision_encoder=None, language_model=None)
        elif any(".lora_" in name for name in stored.weights):
            config = replace(config, lora=task.config.lora)
    with torch.random.fork_rng(devices=[]):  # weights that start at random come out as the task's did
        torch.set_rng_state(task.initial_random_state)
        reference = VLMNetwork(config, task.processor, task.stop_id, task.chunk_tokens)
    if stored:  # a checkpoint may leave out the frozen weights, which the base model has supplied
        stored.check_base(reference.model.state_dict())
        names = {name.replace(".base_layer.", "."): name for name in reference.model.state_dict()}
        weights = {names.get(name, name): tensor for name, tensor in stored.weights.items()}
        rest = {name: tensor for name, tensor in reference.model.state_dict().items() if name not in weights}
        load_exactly(reference.model, rest | weights, origin)  # in this order, a stored weight wins over its tied twin
    ours, theirs = ((each.model.config.model_type, each.text_config.vocab_size) for each in (task, reference))
    if ours != theirs:
        raise ModelError(
            f"the reference {origin} is a {theirs[0]} with {theirs[1]} tokens, "
            f"and the model a {ours[0]} with {ours[1]}: they must read the same inputs"
        )
    return reference


def fingerprint(network: VLMNetwork) -> str:
    """A digest of a few values of every weight, which reads little of a memory-mapped model.

    A stock model and the same one with fresh adapters give the same. Call it before weights are cast or sharded.
    """
    digest = hashlib.sha256()
    for name, weight in network.model.named_parameters():
        if ".lora_" not in name or (".lora_B." in name and weight.any()):
            first_row = weight.detach()[(0,) * (weight.ndim - 1)].flatten()
            digest.update(first_row.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:12]
