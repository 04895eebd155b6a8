"""Finds the training script behind a config or a trained model, so that the tools run the very same code."""

import argparse
import dataclasses
import importlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from data import MLMRecipe
from models import MLMTask, TokenizerConfig, load_mlm, load_visual_tokenizer
from training import RunError, load_config
from training.config import build_config, read_config
from training.run.checkpoints import find_checkpoint
from training.run.export import exported_config

TASKS = ("vlm", "tokenizer", "mlm")


class Trained(NamedTuple):
    config: Any
    recipe: Any
    model: Any  # a models.Task in eval mode, on the CPU


def script_of(task: str) -> Any:
    if task not in TASKS:
        raise RunError(f"task must be one of {', '.join(TASKS)}, not {task!r}")
    return importlib.import_module(f"train_{task}")


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    program = f"triptych {name}" if "triptych" in sys.modules else f"python -m tools.{name}"
    return argparse.ArgumentParser(
        program, description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def split_overrides(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Paths, and `key=value` overrides."""
    is_override = [("=" in word and "/" not in word.partition("=")[0] and not Path(word).exists()) for word in words]
    return tuple(
        [word for word, flag in zip(words, is_override, strict=True) if flag == wanted] for wanted in (False, True)
    )  # type: ignore[return-value]


def open_config(path: str, overrides: Sequence[str]) -> tuple[Any, Any]:
    """The script and its config. A file with no `task` key goes to the one script whose keys it fits."""
    task = read_config(path).get("task")
    fitting, problems = [], []
    for script in map(script_of, [task] if task else TASKS):
        try:
            fitting.append((script, load_config(script.Config, [path, *overrides])))
        except ValueError as error:
            if task:
                raise
            problems.append(f"\n  as {script.Config.task}: {error}")
    if len(fitting) != 1:
        raise RunError(
            f"{path} does not say which script it is for: add `task:` with one of {', '.join(TASKS)}{''.join(problems)}"
        )
    return fitting[0]


def open_trained(path: str, overrides: Sequence[str]) -> Trained:
    """An export, a run or checkpoint folder, or a model from elsewhere, with the settings that it was trained with."""
    folder = Path(path).expanduser()
    if checkpoint := find_checkpoint(folder):
        script = script_of(checkpoint.state["config"]["task"])
        config = build_config(script.Config, checkpoint.state["config"], overrides)
        recipe = script.build_recipe(config)
        model = script.build_model(config, recipe).float()
        checkpoint.load_weights(model)
        return Trained(config, recipe, model.eval())

    folder = folder / "export" if (folder / "export").is_dir() else folder
    values = exported_config(folder) or {"task": _foreign_task(folder)}
    script = script_of(values["task"])
    if values["task"] == "vlm":
        loaded = {
            "name": str(folder) if folder.exists() else path,
            "vision_encoder": None,
            "language_model": None,
            "lora": None,
        }
        values["model"] = values.get("model", {}) | loaded | {"compile": False}
    elif values["task"] == "tokenizer":
        settings: TokenizerConfig = load_visual_tokenizer(folder).config
        values["model"] = dataclasses.asdict(settings)
    config = build_config(script.Config, values, overrides)
    if values["task"] == "mlm":
        bert, tokenizer = load_mlm(folder)
        model = MLMTask(bert, tokenizer, config.loss)
        model.load_heads(folder)
        return Trained(config, MLMRecipe(config.data, tokenizer, bert.vision is not None), model.eval())
    recipe = script.build_recipe(config)
    model = script.build_model(config, recipe)
    if values["task"] == "tokenizer":
        model.load_export(str(folder))
    return Trained(config, recipe, model.eval())


def _foreign_task(path: Path) -> str:
    if path.is_file():
        return "tokenizer"
    if not path.is_dir():  # a name on the Hub
        if not str(path).startswith((".", "/", "runs/")) and str(path).count("/") == 1 and not path.parent.exists():
            return "vlm"
        raise RunError(f"{path} does not exist")
    if not (path / "config.json").is_file():
        raise RunError(f"{path} is not an export, a model folder, or a run with a checkpoint")
    about = json.loads((path / "config.json").read_bytes())
    return "tokenizer" if "quantizer" in about else "mlm" if about.get("model_type") == "bert" else "vlm"
