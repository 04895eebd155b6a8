"""The masked language model's settings."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from ..task import EDITABLE, Positive, Weight


@dataclass
class MLMConfig:
    text: str | None = "google-bert/bert-base-uncased"  # A pretrained BERT, by Hub name or folder. Null: from scratch.
    text_config: dict[str, Any] = field(default_factory=dict)  # Changes to its `BertConfig`.
    tokenizer: str | None = None  # Null: that of `text`, or else a vocabulary made from `data.train`.
    vocab_size: Annotated[int, (16, None)] = 30522  # The most entries of such a vocabulary.
    # A pretrained ResNet or ViT; `resnet` or `vit` from scratch; null for text only.
    vision: str | None = "microsoft/resnet-50"
    vision_config: dict[str, Any] = field(default_factory=dict)  # Changes to the backbone's config.
    # Pixel mean and deviation. Null: the backbone's own.
    normalization: Literal["imagenet", "clip", "half"] | None = None
    cross_layers: Positive | None = None  # How many of the last layers read the picture. Null: all.
    compile: bool = field(default=False, metadata=EDITABLE)  # `torch.compile` on the text layers.
    # Recompute the transformer layers.
    activation_checkpointing: bool = field(default=False, metadata=EDITABLE)


@dataclass
class MLMLoss:
    # Image-text contrastive loss, with negatives from all ranks.
    contrastive_weight: Weight = field(default=0.0, metadata=EDITABLE)
    # Tell each word of the text from its neighbours, by the picture alone.
    word_in_image_weight: Weight = field(default=0.0, metadata=EDITABLE)
    word_neighbours: Positive = 63  # How many nearest vocabulary entries compete with each word.
