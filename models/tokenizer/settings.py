"""The tokenizer's settings."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from ..task import EDITABLE, Count, ModelError, Positive, Weight

CONV_ONLY = ("width", "multipliers", "blocks", "latent_channels", "patch_size", "attention", "shortcuts")


@dataclass
class DarConfig:
    """The defaults are the published tokenizer's."""

    tokens: Annotated[int, (1, 1024)] = 256  # Tokens a picture.
    groups: Positive = 8  # Equal groups of tokens. Each conditions one stretch of the denoising.
    steps: Positive | None = None  # Denoising steps of a full decode. Null: one for each group.
    encoder_patch_size: Positive = 16  # Pixels a side of the encoder's patches.
    encoder_width: Positive = 768  # Channels of the encoder.
    encoder_layers: Positive = 8  # Its transformer blocks.
    decoder_width: Positive = 768  # Channels of the causal decoder, which turns codes into conditions.
    decoder_layers: Count = 8  # Its transformer blocks.
    denoiser_patch_size: Positive = 8  # Pixels a side of the denoiser's patches.
    denoiser_width: Positive = 768  # Channels of the denoiser.
    denoiser_layers: Positive = 12  # Its transformer blocks.
    head_dim: Positive = 64  # Channels of an attention head.
    data_std: Annotated[float, (0.01, None)] = 0.6  # Pictures are multiplied by this before unit noise is mixed in.
    time_shift: Annotated[float, (0.01, None)] = 2.0  # Above 1, more of the groups work at high noise.
    shortcuts: bool = False  # Parameter-free paths that let a small network learn in minutes. False is D-AR's.
    # With shortcuts: the mean of the pixels in [-1, 1], where the denoiser starts. Very dark or light data needs it.
    data_mean: Annotated[float, (-1, 1)] = 0.0

    def __post_init__(self) -> None:
        if self.data_mean and not self.shortcuts:
            raise ModelError("model.dar.data_mean needs model.dar.shortcuts=true")
        if self.tokens % self.groups:
            raise ModelError(f"model.dar.tokens ({self.tokens}) must be a multiple of model.dar.groups ({self.groups})")
        if self.head_dim % 4:
            raise ModelError(f"model.dar.head_dim must be a multiple of 4 for 2D rotary positions, not {self.head_dim}")
        for name in ("encoder_width", "decoder_width", "denoiser_width"):
            if getattr(self, name) % self.head_dim:
                raise ModelError(
                    f"model.dar.{name} ({getattr(self, name)}) must be a multiple of "
                    f"model.dar.head_dim ({self.head_dim})"
                )


@dataclass
class TokenizerConfig:
    width: Positive = 128  # Conv: channels of the first level.
    # Conv: width of each level; each further level halves the resolution.
    multipliers: list[Positive] = field(default_factory=lambda: [1, 1, 2, 2, 4])
    blocks: Positive = 2  # Conv: residual blocks a level in the encoder; the decoder has one more.
    latent_channels: Positive = 256  # Conv: channels between the networks and the quantizer's projections.
    patch_size: Positive = 1  # Conv: fold this many pixels a side into channels first, which saves most of the compute.
    attention: bool = True  # Conv: attention at the lowest level.
    shortcuts: bool = True  # Conv: parameter-free paths around every change of shape. False is LlamaGen's design.
    quantizer: Literal["vq", "fsq", "lfq"] = "vq"  # Normalised VQ, finite scalar, or lookup-free.
    codebook_size: Annotated[int, (2, None)] = 16384  # VQ and LFQ: how many codes. LFQ needs a power of two.
    code_dim: Positive = 8  # VQ: the size of a code vector.
    # FSQ: levels of each channel.
    levels: list[Annotated[int, (2, None)]] = field(default_factory=lambda: [8, 8, 8, 5, 5])
    revive_after: Count = 100  # VQ: start codes from data, and restart those unused for this many steps; 0 is off.
    compile: bool = field(default=False, metadata=EDITABLE)  # `torch.compile` on the blocks.
    # Recompute blocks in the backward pass.
    activation_checkpointing: bool = field(default=False, metadata=EDITABLE)
    architecture: str = "conv"  # `conv` gives a grid of tokens; `dar` a sequence that runs from coarse to fine.
    image_size: Positive | None = None  # The side of the pictures that it is made for. Null: `data.image_size`.
    dar: DarConfig = field(default_factory=DarConfig)

    def __post_init__(self) -> None:
        if isinstance(self.dar, dict):  # as a stored config has it
            self.dar = DarConfig(**self.dar)
        if not self.multipliers or not self.levels:
            raise ModelError("model.multipliers and model.levels need at least one number")
        if self.quantizer == "lfq" and not math.log2(self.codebook_size).is_integer():
            raise ModelError(f"model.codebook_size must be a power of two for lfq, not {self.codebook_size}")
        if self.architecture == "conv" and self.dar != DarConfig():
            raise ModelError("the settings under model.dar need model.architecture=dar")
        if self.architecture == "dar":
            defaults = dataclasses.asdict(TokenizerConfig())
            if changed := [f"model.{name}" for name in CONV_ONLY if getattr(self, name) != defaults[name]]:
                raise ModelError(
                    f"model.architecture=dar has no use for {', '.join(changed)}: its sizes are under model.dar, "
                    "as in configs/tokenizer/dar_demo.yaml"
                )

    @property
    def downsampling(self) -> int:
        """The sides of a picture must be multiples of this."""
        from .architectures import architecture_named  # it imports this module

        return architecture_named(self.architecture).side_multiple(self)

    def grid(self, side: int) -> tuple[int, int]:
        """The rows and columns of codes for a square picture."""
        from .architectures import architecture_named

        return architecture_named(self.architecture).grid(self, side)


@dataclass
class GanLoss:
    # Weight of the generator's adversarial term; 0 builds no discriminator.
    weight: Weight = field(default=0.0, metadata=EDITABLE)
    kind: Literal["hinge", "non_saturating"] = "hinge"  # The adversarial objective.
    start_step: Count = field(default=0, metadata=EDITABLE)  # The discriminator joins after this step.
    # Steps over which the generator's term grows to its weight.
    ramp_steps: Count = field(default=0, metadata=EDITABLE)
    # Scale the term to the reconstruction's gradient at the last layer.
    adaptive: bool = field(default=False, metadata=EDITABLE)
    lecam: Weight = field(default=0.0, metadata=EDITABLE)  # Weight of LeCam regularisation on the discriminator.
    width: Positive = 64  # Channels of the PatchGAN's first layer.
    layers: Positive = 3  # Its strided layers.


@dataclass
class AlignmentLoss:
    # Weight of 1 - cosine between decoder features and the teacher's patch tokens; 0 loads no teacher.
    weight: Weight = field(default=0.0, metadata=EDITABLE)
    teacher: str = "facebook/dinov2-base"  # A frozen vision transformer, as a Hub name or a folder.
    image_size: Positive = 224  # The side at which the teacher sees the picture.
    layer: Count | None = None  # Align the input of this decoder stage, from 0. Null: 1 (conv), 2/3 of the way (dar).
    width: Positive = 2048  # Hidden channels of the head that projects the features.


@dataclass
class Perturbation:
    # The share of training pictures whose codes are replaced by near ones; 0 is off.
    rate: Annotated[float, (0, 1)] = field(default=0.0, metadata=EDITABLE)
    neighbours: Positive = field(default=100, metadata=EDITABLE)  # A code is drawn from this many nearest ones.
    anneal_start: Count = field(default=0, metadata=EDITABLE)  # The step from which that number falls linearly.
    anneal_steps: Count = field(default=0, metadata=EDITABLE)  # For how many steps it falls; 0 keeps it.
    final_neighbours: Positive = field(default=1, metadata=EDITABLE)  # Where it ends; 1 perturbs nothing.

    def neighbours_at(self, step: int) -> int:
        progress = min(1.0, max(0, step - self.anneal_start) / self.anneal_steps) if self.anneal_steps else 0.0
        return round(self.neighbours + progress * (self.final_neighbours - self.neighbours))


@dataclass
class TokenizerLoss:
    reconstruction: Literal["l1", "l2"] = "l2"  # The error of the pixels (conv) or of the velocity (dar).
    reconstruction_weight: Weight = field(default=1.0, metadata=EDITABLE)  # Its weight.
    codebook_weight: Weight = field(default=1.0, metadata=EDITABLE)  # VQ: pulls codes to the latents.
    commitment_weight: Weight = field(default=0.25, metadata=EDITABLE)  # VQ and LFQ: pulls latents to their codes.
    # VQ and LFQ: sure choices, spread evenly over a micro-batch.
    entropy_weight: Weight = field(default=0.0, metadata=EDITABLE)
    # `lpips_vgg`, `lpips_alex`, `lpips_squeeze`, or a Hub backbone whose features are compared.
    perceptual: str | None = None
    # Its weight; 0 keeps it as a validation figure only.
    perceptual_weight: Weight = field(default=1.0, metadata=EDITABLE)
    gan: GanLoss = field(default_factory=GanLoss)
    alignment: AlignmentLoss = field(default_factory=AlignmentLoss)
    perturbation: Perturbation = field(default_factory=Perturbation)

    def unused_keys(self, quantizer: str) -> dict[str, str]:
        """The editable settings that have no effect as the others stand, each with the reason."""
        unused = {}
        if not self.perceptual:
            unused["loss.perceptual_weight"] = "loss.perceptual names no network"
        if quantizer in ("fsq", "lfq"):
            unused["loss.codebook_weight"] = f"{quantizer} has no codebook"
        if quantizer == "fsq":
            unused["loss.commitment_weight"] = "fsq has no commitment term"
        if not self.gan.weight:
            for name in ("start_step", "ramp_steps", "adaptive", "lecam"):
                unused[f"loss.gan.{name}"] = "loss.gan.weight is 0"
        if not self.perturbation.anneal_steps:
            for name in ("anneal_start", "final_neighbours"):
                unused[f"loss.perturbation.{name}"] = "loss.perturbation.anneal_steps is 0"
        if not self.perturbation.rate:
            for name in ("neighbours", "anneal_start", "anneal_steps", "final_neighbours"):
                unused[f"loss.perturbation.{name}"] = "loss.perturbation.rate is 0"
        return unused


@dataclass
class TokenizerMetrics:
    inception: str | None = None  # For FID: `download`, or a file with the standard FID Inception weights.
    frechet_backbone: str | None = None  # A Hub backbone such as DINOv2, for `val/frechet_NAME`.
    frechet_image_size: Positive = 224  # The side at which that backbone sees the pictures.
