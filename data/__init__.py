"""Bytes to batches: source -> lane (shuffle, mix) -> recipe (decode, augment, tokenize) -> collate."""

from .errors import BadSample, DataError
from .loader import make_loader
from .recipes.base import Recipe
from .recipes.mlm import MLMData, MLMRecipe, text_corpus
from .recipes.tokenizer import TokenizerData, TokenizerRecipe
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
    "TokenizerData",
    "TokenizerRecipe",
    "VLMData",
    "VLMRecipe",
    "make_loader",
    "text_corpus",
]
