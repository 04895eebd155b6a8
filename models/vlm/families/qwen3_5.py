"""Qwen3.5 and Qwen3.5-MoE: Qwen3-VL's tower and positions, with linear attention in most layers."""

from typing import Any

from ..linear_attention import use_segments_in
from .qwen_vl import QwenVL


class Qwen35(QwenVL):
    layer_types = ("full_attention", "linear_attention")

    def prepare(self, model: Any, flat: bool) -> None:
        super().prepare(model, flat)
        for block in model.get_decoder().layers:
            if flat and hasattr(block, "linear_attn"):
                use_segments_in(block.linear_attn)
