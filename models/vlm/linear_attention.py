"""Gated DeltaNet layers on a flat row.

Two of their operations run along the sequence: a short causal convolution, and a recurrence. Here the convolution
reads each token's own predecessors, and a segment's recurrence starts from its parent's final state.
"""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .attention import Segments
from .inputs import send
from .internals import delta_rule

_CHUNK = 64  # the recurrence pads every sequence to a multiple of this anyway


class Wave(NamedTuple):
    """Segments of about one length whose parents are done, which go through the recurrence as one batch."""

    segments: list[int]
    places: torch.Tensor  # (segments, longest), filled up with the place after the row's last


class Schedule(NamedTuple):
    windows: torch.Tensor  # (kernel, T): the places that the convolution reads for each token
    waves: list[Wave]
    order: torch.Tensor  # (T,): where each token stands in the waves' outputs, end to end


def use_segments_in(layer: Any) -> None:
    """The layer keeps its stock forward for calls without `segments`, such as those of generation."""
    stock = type(layer)

    def forward(self: Any, hidden_states: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        if "segments" in options:
            return _flat_forward(self, hidden_states[0], options["segments"])[None]
        return stock.forward(self, hidden_states, *arguments, **options)

    # A subclass, because transformers resets an instance's own forward whenever it swaps kernels.
    layer.__class__ = type(stock.__name__, (stock,), {"forward": forward, "__module__": stock.__module__})


@torch.compiler.disable
def _flat_forward(layer: Any, hidden: torch.Tensor, segments: Segments) -> torch.Tensor:
    """(T, width) to (T, width)."""
    from transformers.activations import ACT2FN

    schedule = _schedule(segments, layer.conv_kernel_size)
    projected = _with_zero_row(layer.in_proj_qkv(hidden))
    taps = layer.conv1d.weight[:, 0].T.to(projected.dtype)  # (kernel, channels)
    convolved = sum(projected.index_select(0, places) * tap for places, tap in zip(schedule.windows, taps, strict=True))
    query, key, value = ACT2FN[layer.activation](convolved).split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    repeats = layer.num_v_heads // layer.num_k_heads
    query, key = (tensor.unflatten(1, (-1, layer.head_k_dim)).repeat_interleave(repeats, 1) for tensor in (query, key))
    value = value.unflatten(1, (-1, layer.head_v_dim))
    decay = -layer.A_log.float().exp() * F.softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
    strength = layer.in_proj_b(hidden).sigmoid()

    # A token of zeros neither decays the state nor writes to it, so padding leaves the final state as it is.
    streams = [_with_zero_row(tensor) for tensor in (query, key, value, decay, strength)]
    states: dict[int, torch.Tensor] = {}
    outputs = []
    for wave in schedule.waves:
        q, k, v, g, beta = (
            stream.index_select(0, wave.places.flatten()).unflatten(0, wave.places.shape) for stream in streams
        )
        inherited = [states[parent] for segment in wave.segments if (parent := segments.parents[segment]) is not None]
        output, final = delta_rule(layer)(
            q, k, v, g=g, beta=beta, initial_state=torch.stack(inherited) if inherited else None,
            output_final_state=True, use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        states.update(zip(wave.segments, final, strict=True))
        outputs.append(output.flatten(0, 1))
    mixed = torch.cat(outputs).index_select(0, schedule.order)
    gate = layer.in_proj_z(hidden).reshape(-1, layer.head_v_dim)
    return layer.out_proj(layer.norm(mixed.flatten(0, 1), gate).reshape(len(hidden), -1))


def _with_zero_row(tensor: torch.Tensor) -> torch.Tensor:
    return torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:])])


@functools.lru_cache(maxsize=1)  # all layers of a forward pass share it
def _schedule(segments: Segments, kernel: int) -> Schedule:
    zero_row = segments.starts[-1]
    windows, groups = [], defaultdict(list)
    for segment, length in enumerate(segments.lengths):
        history = F.pad(segments.visible(segment), (kernel - 1, 0), value=zero_row)
        windows.append(history.unfold(0, kernel, 1)[-length:])
        depth, chunks = len(segments.paths[segment]), -(-length // _CHUNK)
        groups[depth, chunks].append(segment)
    waves = []
    for _, members in sorted(groups.items()):
        spans = [torch.arange(segments.starts[segment], segments.starts[segment + 1]) for segment in members]
        waves.append(Wave(members, torch.nn.utils.rnn.pad_sequence(spans, batch_first=True, padding_value=zero_row)))
    order = torch.cat([wave.places.flatten() for wave in waves]).argsort()[:zero_row]
    return Schedule(
        send(torch.cat(windows).T.contiguous(), segments.device),
        [Wave(wave.segments, send(wave.places, segments.device)) for wave in waves],
        send(order, segments.device),
    )
