"""Runs a stock model on a batch: as one flat row where that is exact, and as padded rows otherwise.

To give a family flat rows, add it to `FLAT_FAMILIES`, with a function that returns its language model's inputs.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from ..task import Batch
from .attention import Segments, use_segments

Inputs = dict[str, Any]
_PLAIN_DECODERS = ("llama", "qwen2", "qwen3")


def is_qwen(model: Any) -> bool:
    return model.config.model_type.startswith("qwen")


def why_not_flat(config: Any) -> str | None:
    text = config.get_text_config()
    if other := set(getattr(text, "layer_types", None) or ()) - {"full_attention"}:
        return f"its {', '.join(sorted(other))} layers would not stop at a sample's end"
    if config.model_type not in FLAT_FAMILIES or not (
        config.model_type.startswith("qwen") or text.model_type in _PLAIN_DECODERS
    ):
        return f"flat rows have not been shown exact for {config.model_type} with {text.model_type}"
    return None


def prepare_flat(model: Any) -> None:
    use_segments(model.get_decoder().config, model.model.visual.config if is_qwen(model) else None)
    decoder = model.get_decoder()
    if hasattr(decoder, "_deepstack_process"):  # the stock method indexes with a mask, which waits for the GPU
        stock = decoder._deepstack_process
        decoder._deepstack_process = lambda hidden, places, extra: (
            stock(hidden, places, extra)
            if places.dtype == torch.bool
            else hidden.index_add(1, places, extra[None].to(hidden.dtype))
        )


def run_flat(model: Any, batch: Batch, media: list[Inputs], **options: Any) -> Any:
    """The decoder's output for one row, (1, T, width)."""
    host, embed = batch["host"], model.get_input_embeddings()
    device = embed.weight.device
    inputs = FLAT_FAMILIES[model.config.model_type](model, host, embed(send(host["input_ids"], device)), media)
    inputs["inputs_embeds"], inputs["position_ids"] = (
        inputs["inputs_embeds"][None],
        send(inputs["position_ids"], device),
    )
    return model.get_decoder()(**inputs, use_cache=False, segments=Segments(host["lengths"], device), **options)


def padded_inputs(
    model: Any, rows: list[torch.Tensor], host: Inputs, media: list[Inputs], pad_id: int, side: str
) -> Inputs:
    """What the stock processor would give for these token rows."""
    ids = pad_sequence(rows, batch_first=True, padding_value=pad_id, padding_side=side)
    inputs = {
        "input_ids": ids,
        "attention_mask": pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side),
    }
    accepted = inspect.signature(model.base_model.forward).parameters
    inputs |= {
        name: _token_kinds(model.config, ids) for name in ("mm_token_type_ids", "token_type_ids") if name in accepted
    }
    inputs |= {name: value for name, value in host["media"].items() if name in accepted}
    inputs = {name: send(value, model.get_input_embeddings().weight.device) for name, value in inputs.items()}
    if (
        host.get("features")
        or len({each["pixel_values_videos"].shape for each in media if "pixel_values_videos" in each}) > 1
    ):
        # The features are at hand already, or clips of different lengths cannot be stacked.
        embeds = model.get_input_embeddings()(inputs.pop("input_ids")).flatten(0, 1)
        embeds = _with_features(model, ids.flatten(), embeds, host.get("features") or _features(model, media))
        return inputs | {"inputs_embeds": embeds.unflatten(0, ids.shape)}
    return inputs | _merged(media)


def normalised(pixels: torch.Tensor, statistics: torch.Tensor, depth: int | None) -> torch.Tensor:
    """uint8 with colours third from last, to floats. With Qwen-VL's temporal `depth`, to its flat patches."""
    floats = pixels.to(torch.float32, memory_format=torch.contiguous_format)
    if depth:  # an image fills the depth by repeating
        floats = floats.expand(-1, -1, depth, -1)
    out = floats if floats.is_contiguous() else floats.new_empty(floats.shape)
    torch.addcmul(-statistics[0] / statistics[1], floats, 1 / statistics[1], out=out)
    return out.flatten(1) if depth else out


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """To the device without waiting for it."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _token_kinds(config: Any, ids: torch.Tensor) -> torch.Tensor:
    """0 for text, 1 for an image's tokens and 2 for a video's."""
    return (ids == config.image_token_id).long() + 2 * (ids == getattr(config, "video_token_id", -1))


def _places(config: Any, ids: torch.Tensor, kind: int) -> torch.Tensor:
    return (_token_kinds(config, ids) == kind).nonzero()[:, 0]


def _merged(media: list[Inputs]) -> Inputs:
    """Join the samples' inputs. Processors pad tiles and images with zeros, after normalising."""
    merged = {}
    for name in dict.fromkeys(name for each in media for name in each):
        tensors = [each[name] for each in media if name in each]
        most = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
        pads = [
            [gap for size, full in zip(t.shape[:0:-1], most[::-1], strict=True) for gap in (0, full - size)]
            for t in tensors
        ]
        merged[name] = torch.cat(
            [F.pad(tensor, pad) if any(pad) else tensor for tensor, pad in zip(tensors, pads, strict=True)]
        )
    return merged


def _features(model: Any, media: list[Inputs]) -> dict[int, torch.Tensor]:
    """The connector's output for each kind of token, (tokens, width)."""
    images = _merged([each for each in media if "pixel_values" in each])
    clips = [each["pixel_values_videos"] for each in media if "pixel_values_videos" in each]
    parts = {
        1: list(model.base_model.get_image_features(**images).pooler_output) if images else [],
        2: [part for clip in clips for part in _clip_features(model.base_model, clip)],
    }
    return {kind: torch.cat([part.flatten(0, -2) for part in found]) for kind, found in parts.items() if found}


def _clip_features(base: Any, clip: torch.Tensor) -> list[torch.Tensor]:
    """LLaVA-OneVision ends a clip with a newline, which transformers 5.17 leaves to the caller."""
    parts = list(base.get_video_features(clip).pooler_output)
    if base.config.model_type == "llava_onevision":
        vision = base.config.vision_config
        pooled = math.ceil(vision.image_size // vision.patch_size / 2) ** 2
        if len(parts[0]) == clip.shape[1] * pooled:
            parts.append(base.image_newline[None].to(parts[0].dtype))
    return parts


def _with_features(
    model: Any, ids: torch.Tensor, embeds: torch.Tensor, features: dict[int, torch.Tensor]
) -> torch.Tensor:
    for kind, values in features.items():
        embeds = embeds.index_copy(0, send(_places(model.config, ids, kind), embeds.device), values.to(embeds.dtype))
    return embeds


def _plain_inputs(model: Any, host: Inputs, embeds: torch.Tensor, media: list[Inputs]) -> Inputs:
    features = _features(model, media)
    if "features" in host:
        host["features"] = features
    positions = torch.cat([torch.arange(length) for length in host["lengths"]])
    return {
        "inputs_embeds": _with_features(model, host["input_ids"], embeds, features),
        "position_ids": positions[None],
    }


def _qwen_inputs(model: Any, host: Inputs, embeds: torch.Tensor, media: list[Inputs]) -> Inputs:
    """Everything that depends on the layout is worked out on the host, so nothing waits for the device."""
    ids, grids = host["input_ids"], host["media"]
    rows = pad_sequence(ids.split(host["lengths"]), batch_first=True, padding_value=-1)
    real = rows >= 0
    spatial, _ = model.model.get_rope_index(
        rows, mm_token_type_ids=_token_kinds(model.config, rows), attention_mask=real, **grids
    )
    in_sample = torch.arange(rows.shape[1]).expand_as(rows)
    inputs = {"inputs_embeds": embeds, "position_ids": torch.cat([in_sample[None], spatial])[:, real][:, None]}
    if not media:
        return inputs
    # Images and videos share the tower, so one call serves both.
    kinds = [(1, "pixel_values", "image_grid_thw"), (2, "pixel_values_videos", "video_grid_thw")]
    present = [
        (_places(model.config, ids, kind), media[0][pixels], grids[grid])
        for kind, pixels, grid in kinds
        if grid in grids
    ]
    places, pixels, grid = (torch.cat(side) if len(side) > 1 else side[0] for side in zip(*present, strict=True))
    output = model.model.visual(pixels, grid_thw=grid, **_tower_layout(model.model.visual, grid, embeds.device))
    places = send(places, embeds.device)
    inputs["inputs_embeds"] = embeds.index_copy(0, places, output.pooler_output.to(embeds.dtype))
    if hasattr(output, "deepstack_features"):
        inputs |= {"visual_pos_masks": places, "deepstack_visual_embeds": output.deepstack_features}
    return inputs


def _tower_layout(tower: Any, grid: torch.Tensor, device: torch.device) -> Inputs:
    """The tower's index tensors. Its attention bounds stay on the host, with `grid`."""
    from transformers import vision_utils

    merge = tower.spatial_merge_size
    layout = {"position_ids": vision_utils.get_vision_position_ids(grid, merge)}
    if hasattr(tower, "pos_embed"):
        layout["interp_indices"], layout["interp_weights"] = vision_utils.get_vision_interpolation_indices_and_weights(
            grid,
            tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=merge,
        )
    layout = {name: send(tensor, device) for name, tensor in layout.items()}
    if hasattr(tower, "window_size"):
        order, bounds = vision_utils.get_vision_window_index(grid, merge, tower.window_size, tower.patch_size)
        layout |= {"window_index": send(order, device), "cu_window_seqlens": bounds}
    return layout


FLAT_FAMILIES: dict[str, Callable[[Any, Inputs, torch.Tensor, list[Inputs]], Inputs]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), _qwen_inputs),
    **dict.fromkeys(("idefics3", "smolvlm", "llava", "llava_onevision"), _plain_inputs),
}
