"""Runs a stock model on padded rows, through its own forward: one row for each answer."""

import inspect
import math
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

from .families import Family, family_of
from .inputs import Inputs, device_of, merged, send, token_kinds
from .rows import States
from .trees import separate_rows

_SPARE = 1.1  # the room for padding where repeated prompts have already taken the rows past their budget


def padded_inputs(
    model: Any, rows: list[torch.Tensor], host: Inputs, media: list[Inputs], pad_id: int, side: str,
    features: Any = None,
) -> Inputs:  # fmt: skip
    """What the stock processor would give for these token rows. `features` of the media spare the tower's work."""
    device, family = device_of(model), family_of(model.config)
    ids = pad_sequence(rows, batch_first=True, padding_value=pad_id, padding_side=side)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
    kinds = token_kinds(model.config, ids)
    optional = {"mm_token_type_ids": kinds, "token_type_ids": kinds, **host["media"]}
    accepted = inspect.signature(model.base_model.forward).parameters
    inputs = {"input_ids": ids, "attention_mask": mask} | {
        name: optional[name] for name in optional if name in accepted
    }
    inputs = {name: send(value, device) for name, value in inputs.items()}

    clip_shapes = {each["pixel_values_videos"].shape for each in media if "pixel_values_videos" in each}
    if not features and len(clip_shapes) > 1:  # clips of different lengths cannot be stacked
        features = family.features(model, host, media)
    if not features:
        return inputs | merged(media)
    embeds = model.get_input_embeddings()(inputs.pop("input_ids")).flatten(0, 1)
    embeds = family.with_features(model, ids.flatten(), embeds, features)
    return inputs | {"inputs_embeds": embeds.unflatten(0, ids.shape)}


def run_padded(
    model: Any, family: Family, host: Inputs, media: list[Inputs], pad_id: int, sharded: bool, **options: Any
) -> States:
    """Packed rows go through in groups of like length, so that their padding stays within the budget."""
    rows = separate_rows(host)
    sequences = host["input_ids"][rows.tokens].split(rows.lengths)
    budget = _budget(host, sum(rows.lengths))
    groups = group_rows(rows.lengths, budget)
    calls = _most_on_any_rank(len(groups), model) if sharded and budget < math.inf else len(groups)
    starts: dict[int, int] = {}  # of each row, in the outputs end to end
    outputs, used = [], 0
    for group in groups:
        examples = [rows.examples[row] for row in group]
        is_whole_batch = examples == list(range(len(host["lengths"])))
        on_host, own = (host["media"], media) if is_whole_batch else family.media_of(model, host, media, examples)
        inputs = padded_inputs(model, [sequences[row] for row in group], {"media": on_host}, own, pad_id, "right")
        outputs.append(model.base_model(**inputs, use_cache=False, **options))
        longest = max(rows.lengths[row] for row in group)
        starts |= {row: used + index * longest for index, row in enumerate(group)}
        used += len(group) * longest
    for _ in range(calls - len(groups)):
        idle = padded_inputs(model, [torch.tensor([pad_id])], {"media": {}}, [], pad_id, "right")
        outputs.append(model.base_model(**idle, use_cache=False, **options))

    hidden = torch.cat([output.last_hidden_state.flatten(0, 1) for output in outputs])
    layers = zip(*(getattr(output, "router_logits", None) or () for output in outputs), strict=True)
    real = torch.cat([torch.arange(starts[row], starts[row] + length) for row, length in enumerate(rows.lengths)])
    return States(hidden, tuple(torch.cat(logits) for logits in layers)).at(real[rows.places], real)


def _most_on_any_rank(calls: int, model: Any) -> int:
    """Under FSDP every rank must gather each block's weights equally often, and agree on that before the first time."""
    most = torch.tensor(calls, device=device_of(model))
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)


def group_rows(lengths: list[int], budget: float) -> list[list[int]]:
    """The rows' numbers in groups whose padded sizes add up to at most `budget`. Each cut saves all that it can."""
    groups = [sorted(range(len(lengths)), key=lengths.__getitem__)]
    while sum(len(group) * lengths[group[-1]] for group in groups) > max(budget, sum(lengths)):
        _, index, cut = max(
            (cut * (lengths[group[-1]] - lengths[group[cut - 1]]), index, cut)
            for index, group in enumerate(groups)
            for cut in range(1, len(group))
        )
        groups[index : index + 1] = groups[index][:cut], groups[index][cut:]
    return [sorted(group) for group in groups]


def _budget(host: Inputs, tokens: int) -> float:
    """The tokens that this micro-batch may have with padding: `data.pack_tokens` for each row that it fills."""
    if not host.get("pack_tokens"):
        return math.inf
    budget = host["pack_tokens"] * math.ceil(sum(host["lengths"]) / host["pack_tokens"])
    return budget if tokens <= budget else _SPARE * tokens
