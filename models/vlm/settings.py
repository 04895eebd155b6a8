"""The VLM's settings."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from ..task import ModelError, Positive, Weight

_EDITABLE = {"editable": True}


@dataclass
class LoraSettings:
    rank: Positive = 16  # The adapters' rank.
    alpha: Weight = 32.0  # Their output is scaled by `alpha / rank`.
    dropout: Annotated[float, (0, 1)] = 0.0  # On their input.
    # These get adapters and are frozen; the other parts train by their rates.
    parts: list[Literal["vision", "connector", "language"]] = field(default_factory=lambda: ["language"])
    modules: list[str] | None = None  # Ends of layer names, such as `q_proj`. Null: every linear layer but the head.
    # A whole model, or a peft adapter with the fully trained parts.
    export: Literal["merged", "adapter"] = field(default="merged", metadata=_EDITABLE)


@dataclass
class PlainTemplate:
    roles: list[str] = field(default_factory=lambda: ["Human", "Assistant"])  # The names of the user and the assistant.
    turn_start: str = "###"  # Before each turn.
    turn_end: str = " "  # After each turn. The assistant's also gets the end-of-text token.
    media_start: str = ""  # Before each image or video.
    media_end: str = ""  # After it.

    def __post_init__(self) -> None:
        if len(self.roles) != 2:
            raise ModelError(f"model.template.roles needs two names, not {self.roles}")


@dataclass
class TinySettings:
    words: list[str] = field(default_factory=list)  # More words that become one token each.
    text: dict[str, int] = field(default_factory=dict)  # Sizes of the language model, by their names in its config.
    vision: dict[str, int] = field(default_factory=dict)  # Sizes of the vision tower, likewise.


@dataclass
class VLMConfig:
    name: str | None = None  # A Hub name or folder; or `tiny://FAMILY` for a small random Qwen-VL.
    vision_encoder: str | None = None  # Instead of `name`: assemble this SigLIP or CLIP with...
    language_model: str | None = None  # ...this causal language model and a new connector.
    max_tiles: Positive = 4  # When assembling: the most tiles an image, beside its thumbnail.
    template: PlainTemplate | None = None  # A plain chat template, for a language model without one.
    lora: LoraSettings | None = None  # Train adapters; `{}` takes the defaults.
    flat_rows: bool = field(default=True, metadata=_EDITABLE)  # One row with no padding, where the family allows it.
    activation_checkpointing: bool = field(default=False, metadata=_EDITABLE)  # Recompute blocks in the backward pass.
    compile: bool = field(default=False, metadata=_EDITABLE)  # `torch.compile` on the repeated blocks.
    export_dtype: Literal["fp32", "bf16"] = field(default="fp32", metadata=_EDITABLE)  # Of the exported weights.
    tiny: TinySettings = field(default_factory=TinySettings)  # Changes to a `tiny://` model.

    def __post_init__(self) -> None:
        parts = [self.vision_encoder, self.language_model]
        if any(parts) if self.name else not all(parts):
            raise ModelError("set model.name, or else both model.vision_encoder and model.language_model")
        if self.lora and self.lora.export == "adapter" and not self.name:
            raise ModelError("model.lora.export=adapter needs a base model to apply it to: use merged when assembling")


@dataclass
class VLMLoss:
    chunk_tokens: Positive = field(default=512, metadata=_EDITABLE)  # Targets whose logits exist at once.
    router_weight: Weight | None = None  # MoE models: the weight of the balance loss. Null: the model's own.
