"""The VLM's settings."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from ..task import EDITABLE, Count, ModelError, Positive, Weight
from .objectives import OBJECTIVES
from .objectives.base import Reads

Above0 = Annotated[float, (1e-6, None)]


@dataclass
class LoraSettings:
    rank: Positive = 16  # The adapters' rank.
    alpha: Weight = 32.0  # Their output is scaled by `alpha / rank`.
    dropout: Annotated[float, (0, 1)] = 0.0  # On their input.
    # These get adapters and are frozen; the other parts train by their rates.
    parts: list[Literal["vision", "connector", "language"]] = field(default_factory=lambda: ["language"])
    modules: list[str] | None = None  # Ends of layer names, such as `q_proj`. Null: every linear layer but the head.
    # A whole model, or a peft adapter with the fully trained parts.
    export: Literal["merged", "adapter"] = field(default="merged", metadata=EDITABLE)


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
    flat_rows: bool = field(default=True, metadata=EDITABLE)  # One row with no padding, where the family allows it.
    activation_checkpointing: bool = field(default=False, metadata=EDITABLE)  # Recompute blocks in the backward pass.
    compile: bool = field(default=False, metadata=EDITABLE)  # `torch.compile` on the repeated blocks.
    export_dtype: Literal["fp32", "bf16"] = field(default="fp32", metadata=EDITABLE)  # Of the exported weights.
    # On flat rows, compute a prompt once for all its answers.
    share_prompts: bool = field(default=True, metadata=EDITABLE)
    tiny: TinySettings = field(default_factory=TinySettings)  # Changes to a `tiny://` model.

    def __post_init__(self) -> None:
        parts = [self.vision_encoder, self.language_model]
        if any(parts) if self.name else not all(parts):
            raise ModelError("set model.name, or else both model.vision_encoder and model.language_model")
        if self.lora and self.lora.export == "adapter" and not self.name:
            raise ModelError("model.lora.export=adapter needs a base model to apply it to: use merged when assembling")


@dataclass
class VLMLoss:
    chunk_tokens: Positive = field(default=512, metadata=EDITABLE)  # Targets whose logits exist at once.
    # MoE models: the weight of the balance loss. Null: the model's own.
    router_weight: Weight | None = field(default=None, metadata=EDITABLE)
    objective: str = "sft"  # `sft`, `dpo`, `simpo` or `grpo`.
    # DPO and SimPO: the scale of the rewards. Null: 0.1 and 2.0.
    beta: Above0 | None = field(default=None, metadata=EDITABLE)
    margin: Weight = field(default=0.5, metadata=EDITABLE)  # SimPO: the reward by which a chosen answer should lead.
    # DPO and SimPO: the weight of a supervised term on the chosen answer.
    sft_weight: Weight = field(default=0.0, metadata=EDITABLE)
    reference: str | None = None  # DPO and GRPO: the reference's Hub name, export or run. Null: the starting model.
    # GRPO: the weight of each score or reward function.
    rewards: dict[str, float] = field(default_factory=dict, metadata=EDITABLE)
    # GRPO: the answers sampled for each prompt.
    group_size: Annotated[int, (2, None)] = field(default=8, metadata=EDITABLE)
    max_new_tokens: Positive = field(default=256, metadata=EDITABLE)  # GRPO: the longest sampled answer.
    temperature: Above0 = field(default=1.0, metadata=EDITABLE)  # GRPO: of the policy that is sampled and trained.
    # GRPO: the weight of the KL divergence from the reference.
    kl_weight: Weight = field(default=0.0, metadata=EDITABLE)
    # GRPO: the weight of a bonus for entropy, which keeps the policy exploring.
    entropy_weight: Weight = field(default=0.0, metadata=EDITABLE)
    # GRPO: what becomes of answers that reach the limit.
    cut_off: Literal["score", "ignore"] = field(default="score", metadata=EDITABLE)
    supervised_steps: Count = 0  # GRPO: train on the reference answers for this many steps first.
    # GRPO: steps between logged groups of answers; 0 logs none.
    show_every: Count = field(default=50, metadata=EDITABLE)

    def __post_init__(self) -> None:
        if self.objective not in OBJECTIVES:
            raise ModelError(f"loss.objective must be one of {', '.join(OBJECTIVES)}, not {self.objective!r}")

    @property
    def reads(self) -> Reads:
        """What the recipe must take from each row."""
        return OBJECTIVES[self.objective].reads

    def unused_keys(self) -> dict[str, str]:
        """The settings that have no effect as the others stand, each with the reason."""
        others = {name for kind in OBJECTIVES.values() for name in kind.settings}
        others -= set(OBJECTIVES[self.objective].settings)
        return {f"loss.{name}": f"loss.objective={self.objective} does not use it" for name in sorted(others)}

    def idle_settings(self) -> dict[str, str]:
        """Those of `unused_keys` that are set."""
        defaults = VLMLoss()
        changed = {f"loss.{name}" for name, default in vars(defaults).items() if getattr(self, name) != default}
        return {key: reason for key, reason in self.unused_keys().items() if key in changed}
