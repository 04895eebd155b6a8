"""What the command line gives, as a sample and a batch of the run's own recipe."""

import copy
import dataclasses
import json
import random
from pathlib import Path
from typing import Any

import torch

from data.recipes.base import make_batch
from data.sample import Sample
from data.settings import SourceConfig
from training import RunError
from training.protocols import to_device


def source_like_training(data: Any) -> SourceConfig:
    """A run with one source may have put its recipe's settings there, such as a pixel budget. They apply here too."""
    source = copy.copy(data.train[0]) if len(data.train) == 1 else SourceConfig("")
    blank = SourceConfig("", allow_urls=True)
    for item in dataclasses.fields(SourceConfig):
        setattr(source, item.name, getattr(blank, item.name))
    return source


def sample_of(data: Any, fields: dict[str, Any]) -> Sample:
    return Sample("input", fields, "the command line", config=source_like_training(data))


def batch_of(recipe: Any, sample: Sample, device: torch.device) -> dict[str, Any]:
    example = recipe.examples(sample, random.Random(0), train=False)[0]
    return to_device(make_batch(recipe, [example | {"key": sample.key, "source": ""}]), device)


def model_settings(folder: Path) -> dict[str, Any]:
    """A model folder's `config.json`; empty if there is none."""
    path = folder / "config.json"
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise RunError(f"{path} is not valid JSON ({error})") from None
