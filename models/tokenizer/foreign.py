"""Other projects' checkpoints as our settings: LlamaGen's from their shapes, and D-AR's from their config."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..task import ModelError

DAR_ALIGNMENT_HEAD = "diff_decoder.net.repa_out."

# D-AR's keys, and ours under `model.dar`
_DAR_SIZES = {
    "num_all_queries": "tokens",
    "num_query_groups": "groups",
    "num_denoising_steps": "steps",
    "encoder_patch_size": "encoder_patch_size",
    "encoder_dim": "encoder_width",
    "num_encoder_layers": "encoder_layers",
    "decoder_dim": "decoder_width",
    "num_decoder_layers": "decoder_layers",
    "diff_decoder.patch_size": "denoiser_patch_size",
    "diff_decoder.dim": "denoiser_width",
    "diff_decoder.depth": "denoiser_layers",
    "diff_decoder.data_std": "data_std",
    "diff_decoder.time_shift": "time_shift",
}
_DAR_SHARED = {"vq_codebook_size": "codebook_size", "vq_dim": "code_dim", "sampling_resolution": "image_size"}
_DAR_DEFAULTS = {"diff_decoder.data_std": 1.0, "diff_decoder.time_shift": 1.0, "sampling_resolution": 256}
_DAR_TRAINING_ONLY = ("diff_decoder.repa_layer", "diff_decoder.grad_checkpointing")
_DAR_BUILT = {  # the one value of each that we build
    "vq_enable": True,
    "query_low_rank": True,
    "rope_base_len": 10000,
    "output_resolution": 0,
    "diff_decoder.in_dim": 3,
    "diff_decoder.out_dim": 3,
    "diff_decoder.mlp_head": False,
    "diff_decoder.share_time_encoding": False,
    "diff_decoder.rope_base_len": 10000,
    "diff_decoder.cfg": 1.0,
}


def is_dar_config(section: Mapping[str, Any]) -> bool:
    return isinstance(section.get("diff_decoder"), Mapping)


def dar_settings(section: Mapping[str, Any], origin: object) -> dict[str, Any]:
    """From the `model` section of a D-AR config. Whatever would make another network than ours is refused."""
    given = _DAR_DEFAULTS | {key: value for key, value in section.items() if key != "diff_decoder"}
    given |= {f"diff_decoder.{key}": value for key, value in section["diff_decoder"].items()}
    for key in (*_DAR_SIZES, *_DAR_SHARED):
        if not isinstance(given.get(key), int | float):
            raise ModelError(f"{origin}: a D-AR config needs a number for {key}, and this has {given.get(key)!r}")
    built = _DAR_BUILT | {
        "queries_per_step": given["num_all_queries"] / max(1, given["num_query_groups"]),
        "diff_decoder.cond_dim": given["decoder_dim"],
    }
    for key, value in given.items():
        if key in built and value != built[key]:
            raise ModelError(
                f"{origin} is a variant of D-AR that is not built here: {key} is {value}, not {built[key]}"
            )
        if key not in (*built, *_DAR_SIZES, *_DAR_SHARED, *_DAR_TRAINING_ONLY):
            raise ModelError(f"{origin} is a variant of D-AR that is not built here: it sets {key}")
    sizes = {ours: given[theirs] for theirs, ours in _DAR_SIZES.items()}
    return {"architecture": "dar", "dar": sizes} | {ours: given[theirs] for theirs, ours in _DAR_SHARED.items()}


def settings_from_shapes(weights: dict[str, torch.Tensor], path: Path) -> dict[str, Any]:
    """LlamaGen's files store no architecture."""
    if any(name.startswith("diff_decoder.") for name in weights):
        raise ModelError(
            f"{path} is a D-AR tokenizer that stores no config, and shapes cannot show its groups or its schedule: "
            "pass its YAML as `config`"
        )
    widths, blocks = {}, 0
    for name, tensor in weights.items():
        if match := re.match(r"encoder\.conv_blocks\.(\d+)\.res\.(\d+)\.conv1\.weight", name):
            widths[int(match[1])] = len(tensor)
            blocks = max(blocks, 1 + int(match[2]))
    needed = ["encoder.conv_in.weight", "encoder.conv_out.weight", "quantize.embedding.weight"]
    missing = [name for name in needed if name not in weights]
    if not widths:
        missing.append("encoder.conv_blocks.*")
    if missing:
        raise ModelError(
            f"{path} stores no config, and its shapes do not give one (missing keys: {', '.join(missing)}): "
            "pass `config`"
        )
    if "quantize.idle" in weights:
        raise ModelError(
            f"{path} holds our weights with no config, and shapes cannot show model.shortcuts: pass `config`"
        )
    width, pixels = weights["encoder.conv_in.weight"].shape[:2]
    return {
        "width": width,
        "multipliers": [widths[level] // width for level in sorted(widths)],
        "blocks": blocks,
        "latent_channels": len(weights["encoder.conv_out.weight"]),
        "patch_size": round((pixels / 3) ** 0.5),
        "attention": any(".attn." in name for name in weights),
        "shortcuts": False,
        "codebook_size": weights["quantize.embedding.weight"].shape[0],
        "code_dim": weights["quantize.embedding.weight"].shape[1],
    }
