"""Attention that stays inside each sample of a flat row, at no cost across samples.

It is registered with transformers, so the stock layers call it in place of their own.
"""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F

_TEXT = "triptych_segments"
_VISION = "triptych_segments_flash"  # Qwen's vision tower hands over all images at once to a name with "flash" in it


class Segments:
    """The samples of a flat row."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self.device = lengths, device

    @functools.cached_property
    def bounds(self) -> torch.Tensor:
        return torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32).to(
            self.device, non_blocking=True
        )


@torch.compiler.disable
def attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: None = None,
    dropout: float = 0.0, scaling: float | None = None, **options: Any,
) -> tuple[torch.Tensor, None]:  # fmt: skip
    """(1, heads, T, size) each, to (1, T, heads, size)."""
    causal = "cu_seq_lens_q" not in options
    segments = options["segments"] if causal else Segments(options["cu_seq_lens_q"].diff().tolist(), query.device)
    query, key, value = (
        tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value)
    )  # (T, heads, size)
    if not dropout and _has_varlen_kernel(query):
        return _varlen(query, key, value, segments, causal, scaling)[None], None
    # Neighbours of equal length, such as the frames of a video, go through as one batch.
    runs = [(length, len(list(same))) for length, same in itertools.groupby(segments.lengths)]
    outputs = []
    for (length, _), *parts in zip(
        runs, *(t.split([size * count for size, count in runs]) for t in (query, key, value)), strict=True
    ):
        q, k, v = (part.unflatten(0, (-1, length)).transpose(1, 2) for part in parts)
        if q.is_cuda:  # the memory-efficient kernel has no grouped-query form, and the fallback is quadratic in memory
            k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
        output = F.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout, is_causal=causal, scale=scaling, enable_gqa=k.shape[1] != q.shape[1]
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None], None


def _has_varlen_kernel(query: torch.Tensor) -> bool:
    """PyTorch's own FlashAttention needs an Ampere or later GPU, 16-bit inputs and a head size that it was
    built for.
    """
    half, size = query.dtype in (torch.bfloat16, torch.float16), query.shape[-1]
    return (
        query.is_cuda
        and half
        and size % 8 == 0
        and size <= 192
        and not torch.version.hip
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _varlen(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, causal: bool, scale: float | None
) -> torch.Tensor:
    from torch.nn.attention.varlen import varlen_attn

    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
    bounds, longest = segments.bounds, max(segments.lengths)
    output: Any = varlen_attn(
        query.contiguous(),
        key,
        value,
        bounds,
        bounds,
        longest,
        longest,
        scale=scale,
        window_size=(-1, 0 if causal else -1),
    )
    return output


def use_segments(text_config: Any, vision_config: Any | None) -> None:
    """With no mask function registered under these names, transformers builds no mask either."""
    from transformers import AttentionInterface

    for name, config in ((_TEXT, text_config), (_VISION, vision_config)):
        AttentionInterface.register(name, attend)
        if config is not None:
            config._attn_implementation = name


@contextmanager
def stock_attention(*configs: Any) -> Iterator[None]:
    """For generation, which pads and caches."""
    ours = [
        (config, config._attn_implementation) for config in configs if config._attn_implementation in (_TEXT, _VISION)
    ]
    for config, _ in ours:
        config._attn_implementation = "sdpa"
    try:
        yield
    finally:
        for config, name in ours:
            config._attn_implementation = name
