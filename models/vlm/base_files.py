"""Puts the base model's own tokenizer, processor and config files into an export.

What this version of transformers writes, an older one may not read. The base's files load wherever the base does,
so they are copied, and only the values that training changed are written into them.
"""

import json
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file

log = logging.getLogger("triptych")
Values = dict[str, Any]

_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", *_TEMPLATE_FILES),
)
_PART_FILES = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}
_NOT_SETTINGS = ("transformers_version", "_name_or_path", "_from_model_config", "dtype", "torch_dtype", "architectures")


def keep_base_files(base: str, revision: str | None, processor: Any, folder: Path) -> None:
    """`folder` holds what `save_pretrained` wrote. A file stays as it is where the base's cannot say the same."""
    from transformers import AutoConfig, GenerationConfig

    with tempfile.TemporaryDirectory() as scratch:
        originals = Path(scratch)
        for name in (*_PROCESSOR_FILES, "config.json", "generation_config.json"):
            if path := _base_file(base, revision, name):
                shutil.copyfile(path, originals / name)
        _keep_processor(processor, originals, folder)
        _keep_config(AutoConfig, "config.json", originals, folder)
        _keep_config(GenerationConfig, "generation_config.json", originals, folder)
    _keep_weight_layout(base, revision, folder)


def _base_file(base: str, revision: str | None, name: str) -> str | None:
    """The local path of a file of a folder or a Hub model. No model has all that is asked for."""
    from transformers.utils import cached_file

    try:
        return cached_file(base, name, revision=revision)
    except OSError:
        return None


def _keep_weight_layout(base: str, revision: str | None, folder: Path) -> None:
    """Published MoE models store their experts transposed. transformers 5 reads both layouts, and writes its own."""
    index = _base_file(base, revision, "model.safetensors.index.json")
    names = set(_read(Path(index))["weight_map"].values()) if index else {"model.safetensors"}
    published: dict[str, list[int]] = {}
    for name in names:
        if path := _base_file(base, revision, name):
            published |= _shapes(path)
    for file in folder.glob("model*.safetensors"):
        turned = [
            key
            for key, shape in _shapes(file).items()
            if len(shape) == 3 and shape != published.get(key) == [shape[0], shape[2], shape[1]]
        ]
        if turned:
            weights = load_file(file)
            weights |= {key: weights[key].transpose(1, 2).contiguous() for key in turned}
            save_file(weights, file.with_suffix(".turned"), metadata={"format": "pt"})
            file.with_suffix(".turned").replace(file)


def _shapes(path: str | Path) -> dict[str, list[int]]:
    with safe_open(path, "pt") as file:
        return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118


def _keep_processor(processor: Any, originals: Path, folder: Path) -> None:
    before = _processor_values(type(processor).from_pretrained(originals))
    after = _processor_values(processor)
    for part in _PART_FILES:
        if changes := _changes(before[part], after[part]):
            _patch_processor_part(part, changes, originals)
    if before["template"] != after["template"] and isinstance(after["template"], str):
        (originals / "chat_template.json").unlink(missing_ok=True)
        (originals / "chat_template.jinja").write_text(after["template"], encoding="utf-8")
    if unsaid := _changes(_processor_values(type(processor).from_pretrained(originals)), after):
        _warn_of_own_files("tokenizer and processor files", unsaid)
        return
    for name in _PROCESSOR_FILES:
        (folder / name).unlink(missing_ok=True)
        if (originals / name).exists():
            shutil.copyfile(originals / name, folder / name)


def _patch_processor_part(part: str, changes: Values, originals: Path) -> None:
    """transformers 5 nests a part in `processor_config.json`. Earlier versions give it a file, or share the image's."""
    nested = _read(originals / "processor_config.json")
    if part in nested:
        _write(originals / "processor_config.json", nested | {part: _with_budget(nested[part], changes)})
        return
    image_file, video_file = (originals / name for name in _PART_FILES.values())
    if not video_file.exists() and _has_video_part(originals):
        shutil.copyfile(image_file, video_file)
    path = originals / _PART_FILES[part]
    _write(path, _with_budget(_read(path), changes))


def _has_video_part(originals: Path) -> bool:
    from transformers import AutoProcessor

    return hasattr(AutoProcessor.from_pretrained(originals, trust_remote_code=False), "video_processor")


def _with_budget(values: Values, changes: Values) -> Values:
    """Qwen2-VL's files state the pixel budget a second time, under names that win over `size`."""
    values = values | changes
    for older, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        if older in values and edge in changes.get("size", {}):
            values[older] = changes["size"][edge]
    return values


def _processor_values(processor: Any) -> Values:
    """What decides a model's inputs, as plain values."""
    tokenizer = processor.tokenizer
    values = {"template": processor.chat_template, "vocabulary": tokenizer.get_vocab(), "pad": tokenizer.pad_token}
    for part in _PART_FILES:
        settings = json.loads(getattr(processor, part).to_json_string()) if hasattr(processor, part) else {}
        values[part] = {key: value for key, value in settings.items() if key not in ("min_pixels", "max_pixels")}
    return values


def _keep_config(kind: Any, name: str, originals: Path, folder: Path) -> None:
    if not (originals / name).exists() or not (folder / name).exists():
        return

    def settings_in(place: Path) -> Values:
        return _settings(kind.from_pretrained(place).to_dict())

    wanted, original = settings_in(folder), _read(originals / name)
    patched = original | _changes(settings_in(originals), wanted)
    if dtype := _read(folder / name).get("dtype"):
        patched = _with_dtype(patched, dtype)
    if patched != original:
        _write(originals / name, patched)
    if unsaid := _changes(settings_in(originals), wanted):
        _warn_of_own_files(name, unsaid)
        return
    shutil.copyfile(originals / name, folder / name)


def _settings(values: Values) -> Values:
    return {
        key: _settings(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if key not in _NOT_SETTINGS
    }


def _with_dtype(values: Any, dtype: str) -> Any:
    if not isinstance(values, dict):
        return values
    return {
        key: dtype if key in ("dtype", "torch_dtype") else _with_dtype(value, dtype) for key, value in values.items()
    }


def _changes(before: Values, after: Values) -> Values:
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}


def _warn_of_own_files(what: str, unsaid: Values) -> None:
    log.warning(
        "the export has its own %s, which an older transformers may not read: the base model's cannot hold the new %s",
        what,
        ", ".join(unsaid),
    )


def _read(path: Path) -> Values:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write(path: Path, values: Values) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
