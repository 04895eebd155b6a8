"""The choices of `model.architecture`. A new one is a subclass of `VisualTokenizer` and a line here."""

from ..task import ModelError
from .conv import ConvTokenizer
from .dar import DarTokenizer
from .network import VisualTokenizer
from .settings import TokenizerConfig

ARCHITECTURES: dict[str, type[VisualTokenizer]] = {"conv": ConvTokenizer, "dar": DarTokenizer}


def architecture_named(name: str) -> type[VisualTokenizer]:
    if name not in ARCHITECTURES:
        raise ModelError(f"model.architecture must be one of {', '.join(ARCHITECTURES)}, not {name!r}")
    return ARCHITECTURES[name]


def build_tokenizer(config: TokenizerConfig) -> VisualTokenizer:
    return architecture_named(config.architecture)(config)
