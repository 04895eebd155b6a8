"""SmolVLM and Idefics3: tiles through a SigLIP tower and a pixel-shuffle connector."""

from .base import Family


class SmolVLM(Family):
    decoders = ("llama", "qwen2", "qwen3")
