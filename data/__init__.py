"""Bytes to batches: source -> lane (shuffle, mix) -> recipe (decode, augment, tokenize) -> collate."""

from .errors import BadSample, DataError
from .loader import make_loader
from .recipes.mlm import MLMData, MLMRecipe, text_corpus
from .recipes.tokenizer import TokenizerData, TokenizerRecipe
from .recipes.vlm.recipe import VLMRecipe
from .recipes.vlm.settings import VLMData
from .stream.stream import Stream

__all__ = [
    "BadSample",
    "DataError",
    "MLMData",
    "MLMRecipe",
    "Stream",
    "TokenizerData",
    "TokenizerRecipe",
    "VLMData",
    "VLMRecipe",
    "make_loader",
    "text_corpus",
]
