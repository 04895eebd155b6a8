"""What to change when a step does not fit in memory. Training and tools.plan give the same advice."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .errors import RunError
from .protocols import Batch
from .run.launcher import Layout


@contextmanager
def explaining_out_of_memory(
    when: str, config: Any, layout: Layout | None, batch: Batch | None = None
) -> Iterator[None]:
    """`layout` is None in validation. Without a `batch`, it was the weights and their state that did not fit."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        if layout is None:
            ways = ["lower eval.batch_size", *_smaller_samples(config)]
        else:
            ways = (fewer_activations(config, layout) if batch else []) + smaller_state(config, layout)
        size = f", on a micro-batch of {describe_size(batch)}" if batch else ""
        raise RunError(
            f"out of memory {when}{size}. These need less:\n  " + "\n  ".join(ways) + "\n"
            f"tools.plan estimates the memory of a config. PyTorch says: {error}"
        ) from None


def describe_size(batch: Batch) -> str:
    counts = batch["counts"]
    samples = len(batch["keys"])
    size = "1 sample" if samples == 1 else f"{samples} samples"
    if tokens := counts.get("tokens"):
        longest = tokens.index(max(tokens))
        size += (
            f" and {sum(tokens):,} tokens (the longest, {batch['keys'][longest]!r} of source "
            f"{batch['sources'][longest]}, has {tokens[longest]:,})"
        )
    return size


def fewer_activations(config: Any, layout: Layout) -> list[str]:
    ways = []
    if _setting(config, "model.activation_checkpointing") is False:
        ways.append("model.activation_checkpointing=true")
    if config.train.micro_batch_size > 1:
        ways.append(f"lower train.micro_batch_size (now {config.train.micro_batch_size}), which keeps the global batch")
    if budget := _setting(config, "data.pack_tokens"):
        ways.append(f"lower data.pack_tokens (now {budget}), in a new run")
    if layout.precision == "fp32":
        ways.append("train.precision=bf16")
    return ways + _smaller_samples(config)


def smaller_state(config: Any, layout: Layout) -> list[str]:
    """The ways to shrink weights, gradients and optimizer state."""
    if layout.parallel != "fsdp":
        ways = ["train.parallel=fsdp, on several GPUs"]
    else:
        ways = ["a larger train.shard_size" if layout.shard_size else "more GPUs"]
    if not layout.reshard_after_forward:
        ways.append("fsdp_reshard_after_forward: true, in the launcher's config")
    if config.train.ema:
        ways.append("train.ema=0")
    if _setting(config, "model.lora", missing=False) is None:
        ways.append("model.lora={}, in a new run")
    return [*ways, "freeze a part with optimizer.part_lr.PART=0"]


def _smaller_samples(config: Any) -> list[str]:
    keys = ("data.max_length", "data.max_pixels", "data.video_max_pixels", "data.image_size")
    present = [key for key in keys if _setting(config, key)]
    return [f"lower {' or '.join(present)}, in a new run"] if present else []


def _setting(config: Any, key: str, missing: Any = None) -> Any:
    """Each script has its own `data` and `model` sections, so a key may not exist."""
    section, name = key.split(".")
    return getattr(getattr(config, section, None), name, missing)
