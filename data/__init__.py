"""Bytes to batches: source -> lane (shuffle, mix) -> recipe (decode, augment, tokenize) -> collate."""

from .errors import BadSample, DataError
from .loader import make_loader
from .mlm_recipe import MLMData, MLMRecipe, text_corpus
from .stream import Stream
from .tokenizer_recipe import TokenizerData, TokenizerRecipe
