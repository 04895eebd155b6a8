"""Tokenizers on disk: our exports, run folders, and `.pt` files such as LlamaGen's and D-AR's."""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

import torch
import yaml
from omegaconf import OmegaConf
from safetensors.torch import save_file

from ..checkpoints import read_checkpoint
from ..loading import load_exactly, read_safetensors, read_versioned
from ..pickles import Inert, load_inertly
from ..task import ModelError
from .architectures import architecture_named
from .foreign import DAR_ALIGNMENT_HEAD, dar_settings, is_dar_config, settings_from_shapes
from .network import VisualTokenizer
from .settings import TokenizerConfig

FORMAT = 2  # 1 had no `architecture`, `image_size` or `dar`
log = logging.getLogger("triptych")
_ONLY_FOR_TRAINING: dict[str, Any] = {"compile": False, "activation_checkpointing": False}
_MOST_BASES = 20  # ends a chain of `base` files that leads back to itself

Weights = dict[str, torch.Tensor]
Settings = dict[str, Any]  # the fields of a TokenizerConfig, as plain values


def stored_config(config: TokenizerConfig) -> str:
    """An export's `config.json`. It holds what the architecture reads, and no key that a fork's job added."""
    known = _field_names(config.architecture)
    settings = {name: value for name, value in dataclasses.asdict(config).items() if name in known}
    try:
        return json.dumps({"format": FORMAT} | settings | _ONLY_FOR_TRAINING, indent=1)
    except TypeError as error:
        raise ModelError(f"the tokenizer's settings could not be exported: {error}") from None


def save_visual_tokenizer(model: VisualTokenizer, folder: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(stored_config(model.config))


def load_visual_tokenizer(
    path: str | Path, config: str | Path | Mapping[str, Any] | None = None, device: str | torch.device = "cpu"
) -> VisualTokenizer:
    """A tokenizer in eval mode, from an export, a run or checkpoint folder, or a `.pt` or `.safetensors` file.

    A file's `ema` is preferred to its `model`, and that to a bare state dict. A config stored with the weights
    wins over `config` (a YAML file or a mapping, ours or D-AR's). With neither, the shapes are read as LlamaGen's.
    """
    model, _ = read_tokenizer(Path(path).expanduser(), config)
    return model.to(device).eval()


def read_tokenizer(path: Path, config: str | Path | Mapping[str, Any] | None) -> tuple[VisualTokenizer, Weights]:
    """The tokenizer in fp32, and the weights of the alignment head that a D-AR checkpoint holds beside it."""
    weights, stored = _read(path)
    weights = {re.sub(r"^(module\.)+|_orig_mod\.", "", name): tensor for name, tensor in weights.items()}
    weights.pop("quantize.codebook_used", None)
    head_names = [name for name in weights if name.startswith(DAR_ALIGNMENT_HEAD)]
    head = {name.removeprefix(DAR_ALIGNMENT_HEAD): weights.pop(name) for name in head_names}

    settings = stored or (_settings(config) if config is not None else settings_from_shapes(weights, path))
    # Only other projects' files have codes with no idle counts, and shapes would not betray shortcuts.
    foreign = "quantize.embedding.weight" in weights and "quantize.idle" not in weights
    if foreign and not stored and "encoder.conv_in.weight" in weights and settings.setdefault("shortcuts", False):
        raise ModelError(f"{path} has LlamaGen's design, which needs model.shortcuts=false")
    architecture = architecture_named(settings.get("architecture", "conv"))
    try:
        built_from = architecture.config_class(**(settings | _ONLY_FOR_TRAINING))
    except (ModelError, TypeError) as error:
        raise ModelError(f"the config of {path} cannot be used: {error}") from None
    with torch.random.fork_rng(devices=[]):
        model = architecture(built_from)
    if model.config.quantizer == "vq" and (foreign or not model.config.revive_after):
        # These codes are trained, so fine-tuning must not start them from data.
        weights["quantize.idle"] = torch.zeros(model.codebook_size, dtype=torch.long)
    load_exactly(model, weights, path)
    return model.float(), head


def shapes_of(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}


def overrides_to_fit(ours: VisualTokenizer, stored: VisualTokenizer) -> list[str]:
    """The `model.KEY=VALUE` without which `ours` could not take the weights of `stored`, or would misread them."""
    have, need = ours.unshaped_settings(), stored.unshaped_settings()
    if shapes_of(ours.state_dict()) != shapes_of(stored.state_dict()):
        have, need = _flat_settings(ours.config), _flat_settings(stored.config)
    return [f"model.{key}={value}".replace(" ", "") for key, value in need.items() if have.get(key) != value]


def _flat_settings(config: TokenizerConfig) -> Settings:
    """Those that shape the network, with keys such as `dar.tokens`."""
    flat: Settings = {}
    for name, value in dataclasses.asdict(config).items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}": inner for key, inner in value.items()}
        elif name not in (*_ONLY_FOR_TRAINING, "revive_after", "image_size"):
            flat[name] = value
    return flat


def _read(path: Path) -> tuple[Weights, Settings | None]:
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
            if _is_state_dict(weights):
                return dict(weights), _pickled_settings(content.get("config"), path)
    raise ModelError(f"{path} has no `ema`, no `model`, and is not a state dict")


def _is_state_dict(value: object) -> TypeGuard[Weights]:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(v, torch.Tensor) for v in value.values())


def _read_run(folder: Path) -> tuple[Weights, Settings | None]:
    """A run's newest checkpoint, or its export once the checkpoints are gone."""
    if found := read_checkpoint(folder, "tokenizer."):
        weights, config = found
        known = _field_names(config["model"].get("architecture", "conv"))
        settings = {name: value for name, value in config["model"].items() if name in known}
        return weights, settings | {"image_size": settings.get("image_size") or config["data"]["image_size"]}
    if (folder / "export").is_dir():
        return _read(folder / "export")
    raise ModelError(f"{folder} is not an export, and has no checkpoint")


def _pickled_settings(stored: Any, path: Path) -> Settings | None:
    if stored is None:
        return None
    plain = stored.state if isinstance(stored, Inert) else stored
    for wrapper in ("_data", "model"):  # D-AR's Config class keeps its values in `_data`
        plain = plain.get(wrapper, plain) if isinstance(plain, Mapping) else {}
    if isinstance(plain, Mapping) and is_dar_config(plain):
        return dar_settings(plain, path)
    if isinstance(plain, Mapping) and plain and set(plain) <= _field_names("conv"):
        return _settings(plain)
    log.warning("%s: its stored config is neither ours nor D-AR's, and is passed over", path)
    return None


def _settings(config: str | Path | Mapping[str, Any]) -> Settings:
    """From a training config, ours or D-AR's, or from its `model` section alone."""
    values: Any = config if isinstance(config, Mapping) else _read_yaml(config)
    if OmegaConf.is_config(values):
        values = OmegaConf.to_container(values, resolve=True)
    section = dict(values.get("model", values))
    if is_dar_config(section):
        return dar_settings(section, "the given config" if isinstance(config, Mapping) else config)
    known = _field_names(section.get("architecture", "conv"))
    if unknown := sorted(set(section) - known):
        raise ModelError(
            f"unknown tokenizer settings {', '.join(unknown)}; the known ones are {', '.join(sorted(known))}"
        )
    if not section.get("image_size") and "image_size" in values.get("data", {}):
        section["image_size"] = values["data"]["image_size"]
    return {name: list(value) if isinstance(value, tuple) else value for name, value in section.items()}


def _read_yaml(path: str | Path, depth: int = 0) -> Any:
    """The file's values over those of its `base`. A relative path may also name a shipped config."""
    file, shipped = Path(path).expanduser(), Path(__file__).parents[2] / path
    if not file.exists() and shipped.exists():
        file = shipped
    try:
        values: Any = OmegaConf.to_container(OmegaConf.load(file))
        base = values.pop("base", None)
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise ModelError(f"cannot read the config {path}: {error}") from None
    if not base or depth >= _MOST_BASES:
        return values
    below = _read_yaml(file.parent / base if (file.parent / base).exists() else base, depth + 1)
    return OmegaConf.to_container(OmegaConf.merge(below, values))


def _field_names(architecture: str) -> set[str]:
    return {item.name for item in dataclasses.fields(architecture_named(architecture).config_class)}
