"""Bytes to batches: source -> lane (shuffle, mix) -> recipe (decode, augment, tokenize) -> collate."""

from .errors import BadSample, DataError
from .loader import make_loader
from .mlm_recipe import MLMData, MLMRecipe, text_corpus
from .stream import Stream
from .tokenizer_recipe import TokenizerData, TokenizerRecipe
from .vlm.recipe import VLMRecipe
from .vlm.settings import VLMData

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
