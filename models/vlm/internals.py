"""Every use of a private part of transformers or peft by the VLM. tests/test_vlm_internals.py holds each in place."""

import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


def attention_name(config: Any) -> str:
    return config._attn_implementation


def set_attention(config: Any, name: str) -> None:
    """The public setter takes a name with "flash" in it for a kernel to download."""
    config._attn_implementation = name


def repeated_blocks(model: Any) -> list[nn.Module]:
    """The transformer layers of the language model and of the vision tower."""
    return [module for module in model.modules() if type(module).__name__ in model._no_split_modules]


def balance_loss(model: Any) -> Callable[..., torch.Tensor] | None:
    """A mixture of experts' load-balancing loss, from the file that defines its decoder."""
    return getattr(sys.modules[type(model.get_decoder()).__module__], "load_balancing_loss_func", None)


def delta_rule(layer: nn.Module) -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
    """A linear-attention layer's recurrence: the kernel of `fla` where that is installed, else plain PyTorch."""
    return sys.modules[type(layer).__module__].torch_chunk_gated_delta_rule


def cache_name(model: Any) -> str:
    """The argument and output that hold the key-value cache, which transformers renamed."""
    return "cache" if "cache" in inspect.signature(model.base_model.forward).parameters else "past_key_values"


def index_deepstack_by_place(decoder: Any) -> None:
    """Let Qwen3-VL's `visual_pos_masks` be a list of places. Indexing with its mask synchronises with the host."""

    def add_features(self: Any, hidden: torch.Tensor, places: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        if places.dtype == torch.bool:
            return type(self)._deepstack_process(self, hidden, places, features)
        return hidden.index_add(1, places, features[None].to(hidden.dtype))

    if hasattr(decoder, "_deepstack_process"):
        decoder._deepstack_process = types.MethodType(add_features, decoder)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """peft's own switch also rewrites `requires_grad`, which would thaw frozen adapters and upset FSDP2."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


@contextmanager
def transposing_without_copies() -> Iterator[None]:
    """While a model loads, keep weights that are stored transposed as views of the memory-mapped file.

    The experts of published Qwen3-VL-MoE checkpoints are, and transformers would copy all of them in every process.
    """
    from transformers.core_model_loading import Transpose

    class KeepViews(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
            return arguments[0] if function is torch.Tensor.contiguous else function(*arguments, **(options or {}))

    stock = Transpose.convert

    def convert(self: Any, *arguments: Any, **options: Any) -> Any:
        with KeepViews():
            return stock(self, *arguments, **options)

    Transpose.convert = convert  # type: ignore[method-assign]
    try:
        yield
    finally:
        Transpose.convert = stock  # type: ignore[method-assign]
