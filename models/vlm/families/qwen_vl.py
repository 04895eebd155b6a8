"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3-VL-MoE.

All that depends on the layout of a batch is worked out on the host, so there is no host-device synchronisation.
"""

import types
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from ..attention import VISION_ATTENTION, use_segments
from ..inputs import IMAGE, VIDEO, Inputs, normalised, places_of, send, token_kinds
from ..internals import index_deepstack_by_place
from .base import Family


class Medium(NamedTuple):
    kind: int
    pixels: str  # its key on the device
    grids: str  # its key on the host: (frames, rows, columns) of patches for each image or video


MEDIA = (Medium(IMAGE, "pixel_values", "image_grid_thw"), Medium(VIDEO, "pixel_values_videos", "video_grid_thw"))


class QwenVL(Family):
    generates_from_features = False  # the stock model works its positions out from the tokens

    def prepare(self, model: Any, flat: bool) -> None:
        super().prepare(model, flat)
        tower = model.model.visual
        tower.patch_embed.forward = types.MethodType(_embed_patches, tower.patch_embed)
        if flat:
            use_segments(tower.config, VISION_ATTENTION)
            index_deepstack_by_place(model.get_decoder())

    def normalised(self, model: Any, pixels: torch.Tensor, statistics: torch.Tensor) -> torch.Tensor:
        return normalised(pixels, statistics, model.config.vision_config.temporal_patch_size)

    def positions(self, model: Any, host: Inputs) -> torch.Tensor:
        """(4, 1, T): the place in the sample, then time, height and width."""
        rows = pad_sequence(host["input_ids"].split(host["lengths"]), batch_first=True, padding_value=-1)
        real = rows >= 0
        spatial, _ = model.model.get_rope_index(
            rows, mm_token_type_ids=token_kinds(model.config, rows), attention_mask=real, **host["media"]
        )
        return torch.cat([super().positions(model, host), spatial[:, real]])[:, None]

    def features(self, model: Any, host: Inputs, media: list[Inputs]) -> Any:
        """The tower's output. Images and videos share the tower, so one call serves both."""
        present = [medium for medium in MEDIA if medium.grids in host["media"]]
        if not present:
            return None
        pixels = [media[0][medium.pixels] for medium in present]
        grids = torch.cat([host["media"][medium.grids] for medium in present])
        tower, layout = model.model.visual, _tower_layout(model.model.visual, grids, pixels[0].device)
        return tower(torch.cat(pixels) if len(pixels) > 1 else pixels[0], grid_thw=grids, **layout)

    def flat_inputs(self, model: Any, host: Inputs, embeds: torch.Tensor, features: Any) -> Inputs:
        inputs = {"inputs_embeds": embeds, "position_ids": self.positions(model, host)}
        if features is None:
            return inputs
        places = torch.cat([places_of(model.config, host["input_ids"], medium.kind) for medium in MEDIA])
        places = send(places, embeds.device)
        inputs["inputs_embeds"] = embeds.index_copy(0, places, features.pooler_output.to(embeds.dtype))
        if hasattr(features, "deepstack_features"):
            inputs |= {"visual_pos_masks": places, "deepstack_visual_embeds": features.deepstack_features}
        return inputs

    def media_of(
        self, model: Any, host: Inputs, media: list[Inputs], examples: list[int]
    ) -> tuple[Inputs, list[Inputs]]:
        """A batch holds all its patches in one tensor, so each medium's example is found from its first token."""
        example_of_token = torch.repeat_interleave(torch.tensor(host["lengths"]))
        on_host, on_device = {}, {}
        for medium in MEDIA:
            if medium.grids not in host["media"]:
                continue
            patches = host["media"][medium.grids].prod(1)
            first_tokens = (patches.cumsum(0) - patches) // model.config.vision_config.spatial_merge_size**2
            owners = example_of_token[places_of(model.config, host["input_ids"], medium.kind)[first_tokens]].tolist()
            chosen = [index for example in examples for index, owner in enumerate(owners) if owner == example]
            if not chosen:
                continue
            pieces = media[0][medium.pixels].split(patches.tolist())
            on_device[medium.pixels] = torch.cat([pieces[index] for index in chosen])
            on_host[medium.grids] = host["media"][medium.grids][chosen]
            if medium.kind == VIDEO and "second_per_grid_ts" in host["media"]:
                on_host["second_per_grid_ts"] = host["media"]["second_per_grid_ts"][chosen]
        return on_host, [on_device] if on_device else []

    def patch_counts(self, model: Any, host: Inputs, media: list[Inputs]) -> list[int]:
        grids = [grid for medium in MEDIA if medium.grids in host["media"] for grid in host["media"][medium.grids]]
        return [rows * columns for frames, rows, columns in map(torch.Tensor.tolist, grids) for _ in range(frames)]


def _embed_patches(embedding: Any, patches: torch.Tensor) -> torch.Tensor:
    """The stock Conv3d has one position a patch, so it is a linear layer. cuDNN can be very slow on the former."""
    weight = embedding.proj.weight.flatten(1)
    return F.linear(patches.reshape(-1, weight.shape[1]).to(weight.dtype), weight, embedding.proj.bias)


def _tower_layout(tower: Any, grids: torch.Tensor, device: torch.device) -> Inputs:
    """The tower's index tensors. Its attention bounds stay on the host, with `grids`."""
    from transformers import vision_utils

    merge = tower.spatial_merge_size
    layout = {"position_ids": vision_utils.get_vision_position_ids(grids, merge)}
    if hasattr(tower, "pos_embed"):
        layout["interp_indices"], layout["interp_weights"] = vision_utils.get_vision_interpolation_indices_and_weights(
            grids,
            tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=merge,
        )
    layout = {name: send(tensor, device) for name, tensor in layout.items()}
    if hasattr(tower, "window_size"):
        order, bounds = vision_utils.get_vision_window_index(grids, merge, tower.window_size, tower.patch_size)
        layout |= {"window_index": send(order, device), "cu_window_seqlens": bounds}
    return layout
