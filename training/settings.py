"""The settings that all three scripts share. `Annotated[T, (low, high)]` is an inclusive range."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from .errors import RunError
from .run.settings import CheckpointConfig, LogConfig

Positive = Annotated[int, (1, None)]
Count = Annotated[int, (0, None)]
Rate = Annotated[float, (0, None)]
Fraction = Annotated[float, (0, 1)]
Decay = Annotated[float, (0, 0.999999)]


@dataclass
class TrainConfig:
    steps: Count | None = None  # Length in optimizer steps. Setting it clears a base file's `epochs`, and the reverse.
    epochs: Rate | None = None  # Length in passes over the data; needs known sizes.
    global_batch_size: Positive = 64  # Samples (rows when packing) a step, over all processes.
    micro_batch_size: Positive = 8  # Samples (rows when packing) a forward pass.
    parallel: Literal["ddp", "fsdp"] | None = None  # Null: the launcher's choice, else `ddp`.
    shard_size: Positive | None = None  # FSDP: shard over this many processes, replicate over the groups.
    precision: Literal["fp32", "bf16", "fp16"] | None = None  # Null: the launcher's choice, else `fp32`.
    ema: Decay = 0.0  # Decay of the weight average that is validated and exported; 0 is off.
    max_nonfinite_steps: Positive = 20  # Stop after this many skipped steps in a row.
    stall_seconds: Count = 540  # Exit with a report after this long without progress; 0 is off.

    def __post_init__(self) -> None:
        if self.steps is not None and self.epochs is not None:
            raise RunError("set train.steps or train.epochs, not both")
        if self.global_batch_size % self.micro_batch_size:
            raise RunError(
                f"train.global_batch_size ({self.global_batch_size}) must be a multiple of "
                f"train.micro_batch_size ({self.micro_batch_size})"
            )


@dataclass
class OptimizerConfig:
    lr: Rate = 1e-4  # Peak learning rate.
    part_lr: dict[str, Rate | None] = field(default_factory=dict)  # Peak rate of a model part; 0 freezes it.
    betas: list[Decay] = field(default_factory=lambda: [0.9, 0.95])  # AdamW's two betas.
    eps: Rate = 1e-8  # AdamW's epsilon.
    weight_decay: Rate = 0.0  # Never applied to norms and biases.
    clip: Rate = 1.0  # Largest gradient norm; 0 is off.
    # The decay after the warm-up. `wsd` stays at the peak, then decays linearly.
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    warmup_steps: Count = 0  # Steps of linear warm-up.
    final_lr_ratio: Fraction = 0.0  # Where the decay ends, as a share of the peak.
    warmup_ratio: Fraction | None = None  # The warm-up as a share of the run. It takes the place of `warmup_steps`.
    decay_ratio: Fraction = 0.2  # `wsd`: the share of the run, at its end, in which the rate decays.
    kind: str = "adamw"  # `adamw`, `muon` (with AdamW for embeddings, heads and vectors), or a fork's own.
    momentum: Decay = 0.95  # Muon's momentum.

    def __post_init__(self) -> None:
        if len(self.betas) != 2:
            raise RunError(f"optimizer.betas needs two numbers, not {self.betas}")

    def rate(self, part: str) -> float:
        """The peak learning rate of a model part."""
        own = self.part_lr.get(part)
        return self.lr if own is None else own


@dataclass
class EvalConfig:
    every: Count = 1000  # Steps between validations; 0 validates only at the start and the end.
    max_samples: Positive | None = None  # Read at most this many rows, shared equally among the sources.
    batch_size: Positive | None = None  # Samples a validation batch. Null: `train.micro_batch_size`.
    generate_samples: Count = 16  # How many samples get generated answers (VLM) and a place in `samples/`.


@dataclass
class RunConfig:
    """A script's config extends this with `data`, `model` and `loss`."""

    task: ClassVar[str] = ""
    parts: ClassVar[tuple[str, ...]] = ()  # without them, `part_lr` is checked once the model is built

    output_dir: str = ""  # The run folder. Empty: `runs/` plus the config's name.
    seed: Count = 0  # Seeds the data order, augmentation and new weights.
    resume: bool = True  # False moves an earlier run in `output_dir` aside.
    init_from: str | None = None  # Start from the weights of a run, a checkpoint or an export.
    train: TrainConfig = field(default_factory=TrainConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    log: LogConfig = field(default_factory=LogConfig)

    def __post_init__(self) -> None:
        for part in self.optimizer.part_lr:
            if self.parts and part not in self.parts:
                raise RunError(f"optimizer.part_lr.{part}: no such part; the parts are {', '.join(self.parts)}")
