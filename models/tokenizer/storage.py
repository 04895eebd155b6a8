"""Tokenizers on disk: our exports, run folders, and `.pt` files such as LlamaGen's."""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from omegaconf import OmegaConf
from safetensors.torch import save_file

from ..checkpoints import read_checkpoint
from ..loading import load_exactly, read_safetensors, read_versioned
from ..pickles import Inert, load_inertly
from ..task import ModelError
from .network import VisualTokenizer
from .settings import TokenizerConfig

FORMAT = 1
log = logging.getLogger("triptych")
_FIELDS = {item.name for item in dataclasses.fields(TokenizerConfig)}
_ONLY_FOR_TRAINING: dict[str, Any] = {"compile": False, "activation_checkpointing": False}


def save_visual_tokenizer(model: VisualTokenizer, folder: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, folder / "model.safetensors")
    config = {"format": FORMAT, **dataclasses.asdict(model.config), **_ONLY_FOR_TRAINING}
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def load_visual_tokenizer(
    path: str | Path, config: str | Path | Mapping[str, Any] | None = None, device: str | torch.device = "cpu"
) -> VisualTokenizer:
    """A tokenizer in eval mode, from an export, a run or checkpoint folder, or a `.pt` or `.safetensors` file.

    A file's `ema` is preferred to its `model`, and that to a bare state dict. A config stored with the weights
    wins over `config` (a YAML file or a mapping). With neither, the shapes are read as LlamaGen's design.
    """
    path = Path(path).expanduser()
    weights, stored = _read(path)
    weights = {re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor for name, tensor in weights.items()}
    weights.pop("quantize.codebook_used", None)
    settings = stored or (_settings(config) if config is not None else _settings_from_shapes(weights, path))
    # Only LlamaGen's files have codes with no idle counts, and shapes would not betray shortcuts.
    from_llamagen = not stored and "quantize.embedding.weight" in weights and "quantize.idle" not in weights
    if from_llamagen and settings.setdefault("shortcuts", False):
        raise ModelError(f"{path} has LlamaGen's design, which needs model.shortcuts=false")
    with torch.random.fork_rng(devices=[]):
        model = VisualTokenizer(TokenizerConfig(**(settings | _ONLY_FOR_TRAINING)))
    if model.config.quantizer == "vq":  # codes trained elsewhere need no start from data
        weights.setdefault("quantize.idle", torch.zeros(model.codebook_size, dtype=torch.long))
    load_exactly(model, weights, path)
    return model.to(device, torch.float32).eval()


def _read(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any] | None]:
    if path.name == "model.safetensors" and (path.parent / "config.json").is_file():
        path = path.parent
    if (path / "model.safetensors").is_file():
        return read_safetensors(path / "model.safetensors"), _settings(read_versioned(path / "config.json", FORMAT))
    if path.is_dir():
        return _read_run(path)
    if not path.exists():
        raise ModelError(f"{path} does not exist")
    content = read_safetensors(path) if path.suffix == ".safetensors" else load_inertly(path)
    if isinstance(content, Mapping):
        for weights in (content.get("ema"), content.get("model"), content):
            if (
                isinstance(weights, Mapping)
                and weights
                and all(isinstance(value, torch.Tensor) for value in weights.values())
            ):
                return dict(weights), _stored_settings(content.get("config"), path)
    raise ModelError(f"{path} has no `ema`, no `model`, and is not a state dict")


def _read_run(folder: Path) -> tuple[dict[str, torch.Tensor], dict[str, Any] | None]:
    """A run's newest checkpoint, or its export once the checkpoints are gone."""
    found = read_checkpoint(folder, "tokenizer.")
    if found:
        return found[0], _settings(found[1])
    if (folder / "export").is_dir():
        return _read(folder / "export")
    raise ModelError(f"{folder} is not an export, and has no checkpoint")


def _stored_settings(stored: Any, path: Path) -> dict[str, Any] | None:
    if stored is None:
        return None
    plain = getattr(stored, "state", None) if isinstance(stored, Inert) else stored
    section = plain.get("model", plain) if isinstance(plain, Mapping) else None
    if isinstance(section, Mapping) and section and set(section) <= _FIELDS:
        return _settings(section)
    log.warning("%s: its stored config is not one of ours, and is passed over", path)
    return None


def _settings(config: str | Path | Mapping[str, Any], children: int = 0) -> dict[str, Any]:
    """The `model` section of a training config, or such a section alone."""
    base: dict[str, Any] = {}
    if not isinstance(config, Mapping):
        shipped = Path(__file__).parents[2] / config
        file = shipped if shipped.exists() and not Path(config).expanduser().exists() else Path(config).expanduser()
        try:
            values: Any = OmegaConf.to_container(OmegaConf.load(file))
            parent = values.pop("base", None)
        except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
            raise ModelError(f"cannot read the config {config}: {error}") from None
        if parent and children < 20:
            base = _settings(file.parent / parent if (file.parent / parent).exists() else parent, children + 1)
            values.setdefault("model", {})
        config = values
    section = dict(config.get("model", config))  # type: ignore[union-attr]
    if unknown := sorted(set(section) - _FIELDS):
        raise ModelError(
            f"unknown tokenizer settings {', '.join(unknown)}; the known ones are {', '.join(sorted(_FIELDS))}"
        )
    return base | {name: list(value) if name in ("multipliers", "levels") else value for name, value in section.items()}


def _settings_from_shapes(weights: dict[str, torch.Tensor], path: Path) -> dict[str, Any]:
    blocks = [
        match.groups()
        for name in weights
        if (match := re.match(r"encoder\.conv_blocks\.(\d+)\.res\.(\d+)\.conv1\.weight", name))
    ]
    needed = ["encoder.conv_in.weight", "encoder.conv_out.weight", "quantize.embedding.weight"]
    if missing := [name for name in needed if name not in weights] + ["encoder.conv_blocks.*"] * (not blocks):
        raise ModelError(
            f"{path} stores no config, and its shapes do not give one (missing keys: {', '.join(missing)}): "
            "pass `config`"
        )
    if "quantize.idle" in weights:
        raise ModelError(
            f"{path} holds our weights with no config, and shapes cannot show model.shortcuts: pass `config`"
        )
    width, pixels = weights["encoder.conv_in.weight"].shape[:2]
    widths = {
        int(level): len(weights[f"encoder.conv_blocks.{level}.res.{block}.conv1.weight"]) for level, block in blocks
    }
    return {
        "width": width,
        "multipliers": [widths[level] // width for level in sorted(widths)],
        "blocks": 1 + max(int(block) for _, block in blocks),
        "latent_channels": len(weights["encoder.conv_out.weight"]),
        "patch_size": round((pixels / 3) ** 0.5),
        "attention": any(".attn." in name for name in weights),
        "shortcuts": False,
        "codebook_size": weights["quantize.embedding.weight"].shape[0],
        "code_dim": weights["quantize.embedding.weight"].shape[1],
    }
