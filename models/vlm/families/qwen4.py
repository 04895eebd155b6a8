"""Qwen4: Qwen's tower and positions, on padded rows."""

from typing import Any

from .qwen_vl import QwenVL


class Qwen4(QwenVL):
    def why_not_flat(self, config: Any) -> str | None:
        return "its sparse attention picks keys from groups of neighbouring tokens, which would span two samples"
