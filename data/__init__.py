"""Bytes to batches: source -> lane (shuffle, mix) -> recipe (decode, augment, tokenize) -> collate."""

import importlib
import sys

from .errors import BadSample, DataError
from .loader import make_loader
from .recipes.base import Recipe
from .recipes.mlm import MLMData, MLMRecipe, text_corpus
from .recipes.tokenizer import TokenizerData, TokenizerRecipe
from .recipes.tokens import TokenData, TokenRecipe
from .recipes.vlm.recipe import VLMRecipe
from .recipes.vlm.settings import VLMData
from .sample import Sample
from .settings import DataConfig, SourceConfig
from .stream.stream import Stream

__all__ = [
    "BadSample",
    "DataConfig",
    "DataError",
    "MLMData",
    "MLMRecipe",
    "Recipe",
    "Sample",
    "SourceConfig",
    "Stream",
    "TokenData",
    "TokenRecipe",
    "TokenizerData",
    "TokenizerRecipe",
    "VLMData",
    "VLMRecipe",
    "make_loader",
    "text_corpus",
]

# Forks import these modules by the paths that they had before `data/` was sorted into folders.
for _old, _new in {"recipe": "recipes.base", "video": "media.video"}.items():
    globals()[_old] = sys.modules[f"{__name__}.{_old}"] = importlib.import_module(f".{_new}", __name__)
