"""Attention on a flat row. A segment attends to itself and to the segments that it continues; the rest costs nothing.

It is registered with transformers, so the stock layers call it in place of their own.
"""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F

from ..task import ModelError
from .inputs import send
from .internals import attention_name, set_attention

TEXT_ATTENTION = "triptych_segments"
VISION_ATTENTION = "triptych_segments_flash"  # Qwen's tower hands over all images at once to a name with "flash" in it
_UNSUPPORTED = ("sliding_window", "softcap", "s_aux")  # options of some layers that change what attention computes


class Segments:
    """The pieces of a flat row: samples, prompts and answers. `parents` names the earlier piece that each continues."""

    def __init__(self, lengths: list[int], device: torch.device, parents: list[int | None] | None = None) -> None:
        self.lengths, self.device = lengths, device
        self.parents = parents or [None] * len(lengths)
        self.starts = [0, *itertools.accumulate(lengths)]
        self.paths: list[list[int]] = []  # each segment's ancestors, then itself
        for segment, parent in enumerate(self.parents):
            self.paths.append([segment] if parent is None else [*self.paths[parent], segment])
        self.key_lengths = [sum(lengths[segment] for segment in path) for path in self.paths]

    def visible(self, segment: int) -> torch.Tensor:
        """The places of the tokens that a segment's last token sees, in order."""
        return torch.cat([torch.arange(self.starts[part], self.starts[part + 1]) for part in self.paths[segment]])

    @functools.cached_property
    def key_places(self) -> torch.Tensor | None:
        """What each segment sees, end to end. None if each sees only itself."""
        if self.key_lengths == self.lengths:
            return None
        return send(torch.cat([self.visible(segment) for segment in range(len(self.lengths))]), self.device)

    @functools.cached_property
    def bounds(self) -> tuple[torch.Tensor, ...]:
        """The cumulative lengths of queries and of keys."""
        both = [self.starts, [0, *itertools.accumulate(self.key_lengths)]]
        return tuple(send(torch.tensor(bounds, dtype=torch.int32), self.device) for bounds in both)


@torch.compiler.disable
def attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: None = None,
    dropout: float = 0.0, scaling: float | None = None, **options: Any,
) -> tuple[torch.Tensor, None]:  # fmt: skip
    """(1, heads, T, size) each, to (1, T, heads, size)."""
    for name in _UNSUPPORTED:
        if options.get(name) is not None:
            raise ModelError(f"flat rows cannot compute attention with {name}: set model.flat_rows=false")
    causal = "cu_seq_lens_q" not in options  # the vision tower gives the bounds of its images, on the host
    segments = options["segments"] if causal else Segments(options["cu_seq_lens_q"].diff().tolist(), query.device)
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    if segments.key_places is not None:
        key, value = key.index_select(0, segments.key_places), value.index_select(0, segments.key_places)
    if not dropout and _has_varlen_kernel(query):
        return _varlen(query, key, value, segments, causal, scaling)[None], None
    return _one_by_one(query, key, value, segments, causal, dropout_p=dropout, scale=scaling)[None], None


def _one_by_one(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, causal: bool, **options: Any
) -> torch.Tensor:
    """(T, heads, size). Neighbours of one shape, such as the frames of a video, go through as one batch."""
    shapes = zip(segments.lengths, segments.key_lengths, strict=True)
    runs = [(len(list(same)), *shape) for shape, same in itertools.groupby(shapes)]
    queries = query.split([count * length for count, length, _ in runs])
    keys, values = (tensor.split([count * length for count, _, length in runs]) for tensor in (key, value))
    outputs = []
    for (count, _, _), *parts in zip(runs, queries, keys, values, strict=True):
        q, k, v = (part.unflatten(0, (count, -1)).transpose(1, 2) for part in parts)
        outputs.append(_attention(q, k, v, causal, **options).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, causal: bool, **options: Any) -> Any:
    """(B, heads, length, size). Where there are more keys than queries, the queries are the last tokens."""
    if query.is_cuda:  # the memory-efficient kernel has no grouped-query form, and the fallback is quadratic in memory
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    options["enable_gqa"] = key.shape[1] != query.shape[1]
    own, before = query.shape[2], key.shape[2] - query.shape[2]
    if not before:
        return F.scaled_dot_product_attention(query, key, value, is_causal=causal, **options)
    if before < own:  # a few idle queries cost less than a mask of the whole square
        padded = F.pad(query, (0, 0, before, 0))
        return F.scaled_dot_product_attention(padded, key, value, is_causal=True, **options)[:, :, before:]
    mask = torch.ones(own, before + own, dtype=torch.bool, device=query.device).tril(before)
    return F.scaled_dot_product_attention(query, key, value, mask, **options)


def _has_varlen_kernel(query: torch.Tensor) -> bool:
    """PyTorch's FlashAttention needs an Ampere or later GPU, 16-bit inputs and a head size that it was built for."""
    if not query.is_cuda or torch.version.hip or query.dtype not in (torch.bfloat16, torch.float16):
        return False
    size, capability = query.shape[-1], torch.cuda.get_device_capability(query.device)
    largest = 256 if capability in ((8, 0), (9, 0)) else 192
    return capability >= (8, 0) and size % 8 == 0 and size <= largest


def _varlen(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, causal: bool, scale: float | None
) -> torch.Tensor:
    """The kernel lines a segment's last query up with its last key, so an answer sees all of its prompt."""
    from torch.nn.attention.varlen import varlen_attn

    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    longest, most_keys = max(segments.lengths), max(segments.key_lengths)
    # A window of (-1, -1) would go to cuDNN, which builds a plan for every new shape. This one is as wide.
    window = (-1, 0) if causal else (most_keys, most_keys)
    query_bounds, key_bounds = segments.bounds
    output: Any = varlen_attn(
        query.contiguous(), key, value, query_bounds, key_bounds, longest, most_keys, scale=scale, window_size=window
    )
    return output


def avoid_cudnn_attention() -> None:
    """cuDNN builds a plan for every new shape, and has given NaN gradients with a mask.

    This holds for the whole process, since activation checkpointing runs attention again outside any `with` block.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


def use_segments(config: Any, name: str = TEXT_ATTENTION) -> None:
    """With no mask function registered under the name, transformers builds no mask either."""
    from transformers import AttentionInterface

    AttentionInterface.register(name, attend)
    set_attention(config, name)


@contextmanager
def stock_attention(*configs: Any) -> Iterator[None]:
    """For generation, which pads and caches."""
    names = [attention_name(config) for config in configs]
    for config, name in zip(configs, names, strict=True):
        if name in (TEXT_ATTENTION, VISION_ATTENTION):
            set_attention(config, "sdpa")
    try:
        yield
    finally:
        for config, name in zip(configs, names, strict=True):
            if name in (TEXT_ATTENTION, VISION_ATTENTION):
                set_attention(config, name)
