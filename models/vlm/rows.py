"""Runs a stock model on a batch as one flat row, with no padding. padded.py is for families where that is not exact."""

from typing import Any, NamedTuple

import torch

from .attention import Segments
from .families import FAMILIES, Family
from .inputs import TEXT, Inputs, device_of, normalised, send, token_kinds
from .trees import SharedRow, common_openings, separate_rows, shared_row

FLAT_FAMILIES = FAMILIES  # the same table, by its first name

__all__ = ["FLAT_FAMILIES", "Inputs", "States", "normalised", "plan_row", "run_flat", "run_separately", "send"]


class States(NamedTuple):
    hidden: torch.Tensor  # (T, width): the last layer's state for each of the batch's `input_ids`
    router_logits: tuple[torch.Tensor, ...]  # for each layer with experts, as separate rows would give them

    def at(self, places: torch.Tensor, routed: torch.Tensor) -> "States":
        """The hidden states at `places` and the router logits at `routed`. Both are on the host."""
        hidden = self.hidden.index_select(0, send(places, self.hidden.device))
        if not self.router_logits:
            return States(hidden, ())
        routed = send(routed, hidden.device)
        return States(hidden, tuple(logits.index_select(0, routed) for logits in self.router_logits))


def plan_row(model: Any, host: Inputs, share_openings: bool) -> SharedRow:
    if not share_openings:
        return shared_row(host, [()] * len(host["lengths"]))
    return shared_row(host, common_openings(host, token_kinds(model.config, host["input_ids"]) != TEXT))


def run_flat(model: Any, family: Family, host: Inputs, features: Any, share_openings: bool, **options: Any) -> States:
    """`features` is what the family made of the batch's media."""
    device, row = device_of(model), plan_row(model, host, share_openings)
    ids = host["input_ids"][row.tokens]
    embeds = model.get_input_embeddings()(send(ids, device))
    inputs = family.flat_inputs(model, {**host, "input_ids": ids, "lengths": row.lengths}, embeds, features)
    positions = inputs["position_ids"]
    inputs["position_ids"] = send(positions + send(row.shifts, positions.device), device)
    inputs["inputs_embeds"] = inputs["inputs_embeds"][None]
    segments = Segments(row.segments, device, row.parents)
    output = model.get_decoder()(**inputs, use_cache=False, segments=segments, **options)
    states = States(output.last_hidden_state[0], getattr(output, "router_logits", None) or ())
    return states.at(row.places, row.places[separate_rows(host).tokens] if states.router_logits else row.places)


def run_separately(model: Any, family: Family, host: Inputs, media: list[Inputs], **options: Any) -> States:
    """A flat row that holds a prompt, and its media, once for each answer."""
    rows = separate_rows(host)
    on_host = host["media"]
    if len(rows.examples) > len(host["lengths"]):
        on_host, media = family.media_of(model, host, media, rows.examples)
    plain = {"input_ids": host["input_ids"][rows.tokens], "lengths": rows.lengths, "media": on_host}
    states = run_flat(model, family, plain, family.features(model, plain, media), share_openings=False, **options)
    return states.at(rows.places, torch.arange(len(rows.tokens)))
