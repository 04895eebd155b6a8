"""Builds the model and its tokenizer from settings, and saves and loads exports."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..loading import enable_recomputation, from_pretrained, load_exactly, read_safetensors, read_versioned
from ..task import ModelError
from .network import ImageBert
from .settings import MLMConfig
from .vision import PRESETS, VisionEncoder

FORMAT = 1
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def load_text_tokenizer(config: MLMConfig, corpus: Callable[[], Iterable[str]]) -> Any:
    """The named tokenizer, with its own casing; or a WordPiece vocabulary of the corpus's characters and
    commonest words.
    """
    from transformers import AutoTokenizer, BertTokenizer

    if name := config.tokenizer or config.text:
        return from_pretrained(AutoTokenizer, name, "model.tokenizer" if config.tokenizer else "model.text")
    # The `tokenizers` trainer breaks ties at random, and every rank and launch must get the same vocabulary.
    splitter = BertTokenizer(vocab={token: index for index, token in enumerate(_SPECIAL)}).backend_tokenizer
    words = Counter(
        word
        for text in corpus()
        for word, _ in splitter.pre_tokenizer.pre_tokenize_str(splitter.normalizer.normalize_str(text))
    )
    letters: Counter[str] = Counter()
    for word, count in words.items():
        letters.update({prefix + letter: count for letter in word for prefix in ("", "##")})

    def commonest(counts: Counter[str]) -> list[str]:
        return sorted(counts, key=lambda token: (-counts[token], token))

    tokens = list(dict.fromkeys([*_SPECIAL, *commonest(letters)[: config.vocab_size // 2], *commonest(words)]))
    return BertTokenizer(vocab={token: index for index, token in enumerate(tokens[: config.vocab_size])})


def build_image_bert(config: MLMConfig, tokenizer: Any, image_size: int, max_length: int) -> ImageBert:
    from transformers import AutoConfig, BertConfig, BertForMaskedLM

    fresh = BertConfig(vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id)
    shape = _changed(
        from_pretrained(AutoConfig, config.text, "model.text") if config.text else fresh, config.text_config, "text"
    )
    if shape.model_type != "bert" or shape.is_decoder:
        mode = " in decoder mode" if getattr(shape, "is_decoder", False) else ""
        raise ModelError(f"model.text must be a BERT encoder, not {shape.model_type}{mode}")
    if max_length > shape.max_position_embeddings or len(tokenizer) > shape.vocab_size:
        raise ModelError(
            f"this BERT has {shape.max_position_embeddings} positions and {shape.vocab_size} tokens, "
            f"but data.max_length is {max_length} and the tokenizer has {len(tokenizer)}"
        )
    vision = _build_vision(config, shape.hidden_size, image_size) if config.vision else None
    shape._attn_implementation = "sdpa"  # it takes the boolean mask that ImageBert gives
    bert = (
        from_pretrained(BertForMaskedLM, config.text, "model.text", config=shape, dtype=torch.float32)
        if config.text
        else BertForMaskedLM(shape)
    )
    if config.activation_checkpointing:
        for part in (bert, vision.backbone) if vision and not vision.is_resnet else (bert,):
            enable_recomputation(part)
    if config.compile:
        for layer in bert.bert.encoder.layer:
            layer.compile(dynamic=True)
    return ImageBert(bert, vision, config.cross_layers, image_size)


def save_image_bert(model: ImageBert, tokenizer: Any, folder: Path) -> None:
    """Text-only: a stock BERT folder. Otherwise stock `text/` and `vision_backbone/` folders, and what joins them."""
    text = folder / "text" if model.vision else folder
    model.bert.save_pretrained(text)
    tokenizer.save_pretrained(text)
    if model.vision:
        model.vision.backbone.save_pretrained(folder / "vision_backbone")
        save_file(
            {k: v.contiguous() for k, v in model.state_dict().items() if not _is_stock(k)},
            folder / "fusion.safetensors",
        )
        mean, std = model.vision.statistics
        about = {
            "format": FORMAT,
            "cross_layers": len(model.cross),
            "image_size": model.image_size,
            "mean": mean,
            "std": std,
        }
        (folder / "image_bert.json").write_text(json.dumps(about, indent=1))


def load_mlm(path: str | Path, device: str | torch.device = "cpu") -> tuple[ImageBert, Any]:
    """An export of train_mlm.py: the model, in eval mode, and its tokenizer."""
    from transformers import AutoConfig, AutoTokenizer, BertForMaskedLM

    folder = Path(path).expanduser()
    folder = folder / "export" if (folder / "export").is_dir() else folder
    conditioned = (folder / "image_bert.json").exists()
    about = read_versioned(folder / "image_bert.json", FORMAT) if conditioned else {}
    text = str(folder / "text" if conditioned else folder)
    bert = from_pretrained(BertForMaskedLM, text, "the export", attn_implementation="sdpa")
    vision = None
    if conditioned:
        name = str(folder / "vision_backbone")
        backbone = _load_backbone(name, from_pretrained(AutoConfig, name, "the export"))
        vision = VisionEncoder(backbone, bert.config.hidden_size, about["mean"], about["std"])
    model = ImageBert(bert, vision, about.get("cross_layers"), about.get("image_size", 0))
    if conditioned:
        stock = {name: tensor for name, tensor in model.state_dict().items() if _is_stock(name)}
        load_exactly(model, stock | read_safetensors(folder / "fusion.safetensors"), folder)
    return model.to(device).eval(), from_pretrained(AutoTokenizer, text, "the export")


def _is_stock(name: str) -> bool:
    return name.startswith(("bert.", "vision.backbone."))


def _changed(shape: Any, changes: dict[str, Any], side: str) -> Any:
    for name in changes:
        if not hasattr(shape, name):
            raise ModelError(f"model.{side}_config.{name} is not a setting of {type(shape).__name__}")
    if not changes:
        return shape
    derived = ("out_features", "out_indices", "_out_features", "_out_indices", "stage_names")  # from a ResNet's depths
    return type(shape)(**{name: value for name, value in shape.to_dict().items() if name not in derived} | changes)


def _build_vision(config: MLMConfig, width: int, image_size: int) -> VisionEncoder:
    from transformers import AutoConfig, AutoImageProcessor

    name = None if config.vision in ("resnet", "vit") else config.vision
    shape = from_pretrained(AutoConfig, name, "model.vision") if name else AutoConfig.for_model(config.vision or "")
    if shape.model_type not in ("resnet", "vit", "dinov2"):
        raise ModelError(f"model.vision must be a ResNet, ViT or DINOv2, not {shape.model_type}")
    own_size = {"image_size": image_size} if config.vision == "vit" else {}
    backbone = _load_backbone(name, _changed(shape, own_size | config.vision_config, "vision"))
    mean, std = PRESETS[config.normalization or "imagenet"]
    if (
        name
        and not config.normalization
        and (not Path(name).exists() or (Path(name) / "preprocessor_config.json").exists())
    ):
        processor = from_pretrained(AutoImageProcessor, name, "model.vision")
        mean, std = list(processor.image_mean), list(processor.image_std)
    return VisionEncoder(backbone, width, mean, std)


def _load_backbone(name: str | None, shape: Any) -> Any:
    from transformers import AutoModel

    options = {"add_pooling_layer": False} if shape.model_type == "vit" else {}
    if name is None:
        return AutoModel.from_config(shape, **options)
    return from_pretrained(AutoModel, name, "model.vision", config=shape, dtype=torch.float32, **options)
