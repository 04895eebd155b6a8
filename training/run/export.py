"""A checkpoint to a plain model folder with a model card. One process does this, from the files alone."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from ..errors import RunError
from ..protocols import Model
from .checkpoints import Checkpoint
from .records import read_metrics, unused_path, writing

FORMAT = 1
log = logging.getLogger("triptych")


def export(model: Model, checkpoint: Checkpoint, folder: str | Path | None = None) -> Path:
    """Load a checkpoint's weights into a fresh, unsharded `model` and write `folder` (default: `export/`)."""
    run = checkpoint.path.resolve().parent.parent
    folder = Path(folder or run / "export").expanduser().resolve()
    check_destination(folder)
    if folder.name == "export" and folder.parent != run and (folder.parent / "launches.jsonl").exists():
        raise RunError(f"{folder} belongs to another run: choose another folder")
    checkpoint.load_weights(model.float())
    with writing(folder), _replacing_folder(folder) as partial:
        model.eval().export(partial)
        about = {"format": FORMAT, "step": checkpoint.state["step"], "config": checkpoint.state["config"]}
        about["holdout_version"] = checkpoint.state["stream"].get("holdout_version", 1)
        (partial / "README.md").write_text(_model_card(checkpoint, run, model.usage()), encoding="utf-8")
        about["files"] = _files_in(partial)
        (partial / "triptych.json").write_text(json.dumps(about, indent=1))
        _give_ordinary_permissions(partial)
    log.info("exported step %d to %s", checkpoint.state["step"], folder)
    return folder


@contextmanager
def _replacing_folder(folder: Path) -> Iterator[Path]:
    """Gives an empty folder, which takes the place of `folder` once it is whole."""
    partial, old = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "old"))
    if old.exists() and not folder.exists():  # a kill fell between the two renames below
        old.rename(folder)
    shutil.rmtree(partial, ignore_errors=True)
    _clear_earlier_export(old, folder)
    try:
        partial.mkdir(parents=True)
        yield partial
        if folder.exists():
            folder.rename(old)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    _clear_earlier_export(old, folder)


def _clear_earlier_export(old: Path, folder: Path) -> None:
    """Deletes what the export in `old` wrote. Files that the user added describe its weights, so they go aside."""
    if not old.exists():
        return
    listed = (export_record(old) or {}).get("files") or _files_in(folder)  # not every export lists its files
    written, present = {*listed, "triptych.json"}, _files_in(old)
    added = [name for name in present if name not in written]
    if not added:
        shutil.rmtree(old, ignore_errors=True)
        return
    for name in present:
        if name in written:
            (old / name).unlink()
    aside = unused_path(folder.parent, f"{folder.name}.old")
    old.rename(aside)
    log.warning("other files in the earlier export, such as %s, have moved to %s", added[0], aside)


def _files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or path.is_file())


def check_destination(folder: Path) -> None:
    if folder.exists() and not (folder / "triptych.json").exists() and (folder.is_file() or any(folder.iterdir())):
        raise RunError(f"{folder} is not empty and is not an earlier export: move it, or choose another folder")


def _give_ordinary_permissions(folder: Path) -> None:
    """safetensors, and copies from a private cache, leave files that only their owner can read."""
    for path in folder.rglob("*"):
        if not path.is_symlink():
            shutil.copymode(folder if path.is_dir() else folder / "triptych.json", path)


def exported_config(folder: Path) -> dict[str, Any] | None:
    """The config that trained an export, or None for a folder from elsewhere."""
    about = export_record(folder)
    return about["config"] if about else None


def export_record(folder: Path) -> dict[str, Any] | None:
    """An export's `format`, `step`, `config` and `holdout_version` (how its run split off validation data)."""
    path = folder / "triptych.json"
    if not path.is_file():
        return None
    try:
        about = json.loads(path.read_bytes())
        if about["format"] > FORMAT:
            raise RunError(
                f"{folder} has format {about['format']}, and this release reads up to {FORMAT}: upgrade Triptych"
            )
        return {"holdout_version": 1, **about, "step": about["step"], "config": about["config"]}
    except RunError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise RunError(f"{path} is damaged ({error!r}): restore it, or move {folder} away") from None


def _model_card(checkpoint: Checkpoint, run: Path, usage: str) -> str:
    config, step = checkpoint.state["config"], checkpoint.state["step"]
    validated = [row for row in read_metrics(run / "metrics.jsonl", step) if "val/loss" in row]
    figures = validated[-1] if validated else {"step": step, **checkpoint.state["metrics"]}
    table = [
        f"| {name} | {value:.4g} |"
        for name, value in figures.items()
        if name != "step" and "val/" in name and value is not None
    ]
    sources = [
        f"- {split}: `{source['path']}`" + (f" (weight {source['weight']})" if source.get("weight") else "")
        for split in ("train", "val")
        for source in config.get("data", {}).get(split, [])
    ]
    job = config.get("job") or f"train_{config['task']}"
    sections = [
        f"---\ntags: [triptych, {config['task']}]\n---",
        f"# {Path(config['output_dir']).name}",
        f"Trained for {step} steps with Triptych's job `{job}`.",
        *([f"## Use\n\n```python\n{usage}\n```"] if usage else []),
        "## Data\n\n" + "\n".join(sources),
        "## Metrics",
        "\n".join([f"At step {figures['step']}:\n", "| Metric | Value |", "|---|---|", *table])
        if table
        else "Not validated.",
        f"## Config\n\n```yaml\n{yaml.safe_dump(config, sort_keys=False, allow_unicode=True)}```",
    ]
    return "\n\n".join(sections) + "\n"
