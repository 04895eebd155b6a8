"""A stock `BertForMaskedLM` with cross-attention blocks between its layers.

BERT's own cross-attention exists only in decoder mode, which would make self-attention causal.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .vision import VisionEncoder


class CrossAttention(nn.Module):
    """Adds what each token reads in the picture. It starts at zero, so a pretrained BERT is unchanged at step 0."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key_value, self.out = (
            nn.Linear(width, width),
            nn.Linear(width, 2 * width),
            nn.Linear(width, width),
        )
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, text: torch.Tensor, picture: torch.Tensor) -> torch.Tensor:
        parts = (self.query(text), *self.key_value(picture).chunk(2, dim=-1))
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        return text + self.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


class ImageBert(nn.Module):
    """With `vision=None` it is plain BERT. `image_size` is the square that training resized pictures to."""

    def __init__(self, bert: Any, vision: VisionEncoder | None, cross_layers: int | None, image_size: int) -> None:
        super().__init__()
        self.bert, self.vision, self.image_size = bert, vision, image_size
        depth, width, heads = (
            getattr(bert.config, name) for name in ("num_hidden_layers", "hidden_size", "num_attention_heads")
        )
        reading = range(max(0, depth - (cross_layers or depth)), depth) if vision else ()
        self.cross = nn.ModuleDict({str(layer): CrossAttention(width, heads) for layer in reading})

    def read(self, ids: torch.Tensor, attention_mask: torch.Tensor, picture: torch.Tensor | None) -> torch.Tensor:
        """Hidden states, (B, T, width), given the vision encoder's features or none."""
        hidden, visible = self.bert.bert.embeddings(input_ids=ids), attention_mask[:, None, None, :].bool()
        for index, layer in enumerate(self.bert.bert.encoder.layer):
            if picture is not None and str(index) in self.cross:
                hidden = self.cross[str(index)](hidden, picture)
            hidden = layer(hidden, visible)
        return hidden

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, images: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Logits at every position, (B, T, vocabulary). `images` is (B, 3, S, S) uint8."""
        picture = self.vision(self.vision.prepare(images)) if self.vision and images is not None else None
        return self.bert.cls(
            self.read(input_ids, torch.ones_like(input_ids) if attention_mask is None else attention_mask, picture)
        )
