"""The tokenizer's settings."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

from ..task import Count, ModelError, Positive, Weight


@dataclass
class TokenizerConfig:
    width: Positive = 128  # Channels of the first level.
    # Width of each level; each further level halves the resolution.
    multipliers: list[Positive] = field(default_factory=lambda: [1, 1, 2, 2, 4])
    blocks: Positive = 2  # Residual blocks a level in the encoder; the decoder has one more.
    latent_channels: Positive = 256  # Channels between the networks and the quantizer's projections.
    patch_size: Positive = 1  # Fold this many pixels a side into channels first, which saves most of the compute.
    attention: bool = True  # Attention at the lowest level.
    shortcuts: bool = True  # Parameter-free paths around every change of shape. False is LlamaGen's design.
    quantizer: Literal["vq", "fsq", "lfq"] = "vq"  # Normalised VQ, finite scalar, or lookup-free.
    codebook_size: Annotated[int, (2, None)] = 16384  # VQ and LFQ: how many codes. LFQ needs a power of two.
    code_dim: Positive = 8  # VQ: the size of a code vector.
    # FSQ: levels of each channel.
    levels: list[Annotated[int, (2, None)]] = field(default_factory=lambda: [8, 8, 8, 5, 5])
    revive_after: Count = 100  # VQ: start codes from data, and restart those unused for this many steps; 0 is off.
    compile: bool = field(default=False, metadata={"editable": True})  # `torch.compile` on the residual blocks.
    # Recompute blocks in the backward pass.
    activation_checkpointing: bool = field(default=False, metadata={"editable": True})

    def __post_init__(self) -> None:
        if not self.multipliers or not self.levels:
            raise ModelError("model.multipliers and model.levels need at least one number")
        if self.quantizer == "lfq" and not math.log2(self.codebook_size).is_integer():
            raise ModelError(f"model.codebook_size must be a power of two for lfq, not {self.codebook_size}")

    @property
    def downsampling(self) -> int:
        return self.patch_size * 2 ** (len(self.multipliers) - 1)


@dataclass
class GanLoss:
    weight: Weight = 0.0  # Weight of the generator's adversarial term; 0 builds no discriminator.
    kind: Literal["hinge", "non_saturating"] = "hinge"  # The adversarial objective.
    start_step: Count = 0  # The discriminator joins after this step.
    ramp_steps: Count = 0  # Steps over which the generator's term grows to its weight.
    adaptive: bool = False  # Scale the term to the reconstruction's gradient at the last layer.
    lecam: Weight = 0.0  # Weight of LeCam regularisation on the discriminator.
    width: Positive = 64  # Channels of the PatchGAN's first layer.
    layers: Positive = 3  # Its strided layers.


@dataclass
class TokenizerLoss:
    reconstruction: Literal["l1", "l2"] = "l2"  # The pixel loss.
    reconstruction_weight: Weight = 1.0  # Its weight.
    codebook_weight: Weight = 1.0  # VQ: pulls codes to the latents.
    commitment_weight: Weight = 0.25  # VQ and LFQ: pulls latents to their codes.
    entropy_weight: Weight = 0.0  # VQ and LFQ: sure choices, spread evenly over a micro-batch.
    # `lpips_vgg`, `lpips_alex`, `lpips_squeeze`, or a Hub backbone whose features are compared.
    perceptual: str | None = None
    perceptual_weight: Weight = 1.0  # Its weight; 0 keeps it as a validation figure only.
    gan: GanLoss = field(default_factory=GanLoss)


@dataclass
class TokenizerMetrics:
    inception: str | None = None  # For `val/rfid`: `download`, or a file with the standard FID Inception weights.
    frechet_backbone: str | None = None  # A Hub backbone such as DINOv2, for `val/frechet_NAME`.
