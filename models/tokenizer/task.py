"""The tokenizer's losses and validation."""

import dataclasses
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from ..loading import load_exactly
from ..pictures import MOST_SHOWN
from ..task import Batch, ModelError, Record, Task, Term, shown
from .conv import Attention, Residual
from .discriminator import Adversary
from .network import Latents, VisualTokenizer
from .perceptual import Backbone, Inception, Judge, frechet_distance, perceptual_judge
from .settings import TokenizerConfig, TokenizerLoss, TokenizerMetrics
from .storage import load_visual_tokenizer, save_visual_tokenizer


class TokenizerTask(Task):
    adversaries = ("discriminator",)

    def __init__(self, config: TokenizerConfig, loss: TokenizerLoss, metrics: TokenizerMetrics) -> None:
        super().__init__()
        if loss.entropy_weight and config.quantizer == "fsq":
            raise ModelError("loss.entropy_weight does not apply to fsq, which has no soft choice")
        self.loss = loss
        self.tokenizer = VisualTokenizer(config)
        self.discriminator = Adversary(loss.gan) if loss.gan.weight else None
        self.perceptual = perceptual_judge(loss.perceptual) if loss.perceptual else None
        self.frechet: dict[str, Judge] = {"rfid": Inception(metrics.inception)} if metrics.inception else {}
        if metrics.frechet_backbone:
            judge = Backbone(metrics.frechet_backbone, "metrics.frechet_backbone")
            self.frechet[f"frechet_{judge.name}"] = judge
        if config.compile:
            torch._dynamo.config.recompile_limit = 64  # one graph for each width and resolution
            for block in self.blocks():
                block.compile()

    def forward(self, batch: Batch) -> dict[str, Term]:
        real = batch["images"] / 127.5 - 1
        made, latents = self.tokenizer(real)
        terms = self._fidelity(real, made.float())
        if self.discriminator:
            fidelity = torch.stack([term.sum * term.weight for term in terms.values()]).sum()
            terms |= self.discriminator.terms(real, made, self.step, fidelity, self.tokenizer.decoder.conv_out.weight)
        self.tokenizer.quantize.observe(latents.continuous.movedim(1, -1), latents.codes)
        return terms | self._quantization(latents)

    def part_of(self, parameter: str) -> str:
        name = parameter.removeprefix("tokenizer.").partition(".")[0]
        return {"quant_conv": "encoder", "post_quant_conv": "decoder", "quantize": "quantizer"}.get(name, name)

    def blocks(self) -> list[nn.Module]:
        return [module for module in self.tokenizer.modules() if isinstance(module, Residual | Attention)]

    def after_step(self) -> dict[str, torch.Tensor]:
        if self.discriminator:
            self.discriminator.after_step()
        revived = self.tokenizer.quantize.revive()
        return {} if revived is None else {"tokenizer.quantize.embedding.weight": revived}

    def _fidelity(self, real: torch.Tensor, made: torch.Tensor) -> dict[str, Term]:
        error = (made - real).abs() if self.loss.reconstruction == "l1" else (made - real).square()
        terms = {"reconstruction": Term.of_samples(error.mean((1, 2, 3)), self.loss.reconstruction_weight)}
        if self.perceptual and self.loss.perceptual_weight:
            terms[f"perceptual_{self.perceptual.name}"] = Term.of_samples(
                self.perceptual.distance(made, real), self.loss.perceptual_weight
            )
        return terms

    def _quantization(self, latents: Latents) -> dict[str, Term]:
        quantizer, continuous = self.tokenizer.quantize, latents.continuous.movedim(1, -1)
        with torch.autocast(continuous.device.type, enabled=False):
            errors = quantizer.distances(continuous, latents.codes)
            terms = {
                name: Term.of_samples(error.mean((1, 2, 3)), getattr(self.loss, f"{name}_weight"))
                for name, error in errors.items()
            }
            if self.loss.entropy_weight:
                terms["entropy"] = Term(
                    quantizer.entropy(continuous.flatten(0, 2)) * len(continuous), weight=self.loss.entropy_weight
                )
        return terms

    def evaluate(self, batch: Batch, generate: bool) -> tuple[dict[str, Term], Record]:
        real = batch["images"] / 127.5 - 1
        made, latents = self.tokenizer(real)
        terms = self._fidelity(real, made.float()) | self._quantization(latents)
        made = made.float().clamp(-1, 1)
        with torch.autocast(real.device.type, enabled=False):
            figures = {"psnr": psnr(made, real), "ssim": ssim(made, real)}
            if self.perceptual:
                figures[f"perceptual_{self.perceptual.name}"] = self.perceptual.distance(made, real)
            features = {
                name: torch.stack([judge.features(made), judge.features(real)]).cpu()
                for name, judge in self.frechet.items()
            }
        record = {
            "figures": {name: values.cpu() for name, values in figures.items()},
            "features": features,
            "codes": latents.codes.cpu(),
        }
        if generate:
            record["pictures"] = ((torch.cat([real, made], dim=3)[:MOST_SHOWN] + 1) * 127.5).round().byte().cpu()
        return terms, record

    def summarize(self, records: list[Record]) -> dict[str, float]:
        figures = {
            name: torch.cat([r["figures"][name] for r in records]).double().mean().item()
            for name in records[0]["figures"]
        }
        shares = self._code_shares(records)
        figures["codebook_usage"] = (shares > 0).float().mean().item()
        figures["codebook_perplexity"] = torch.special.entr(shares).sum().exp().item()
        for name in self.frechet:
            made, real = torch.cat([record["features"][name] for record in records], dim=1)
            figures[name] = frechet_distance(made, real) if len(made) > 1 else math.nan
        return figures

    def draw(self, records: list[Record], path: Path) -> None:
        from matplotlib.figure import Figure
        from torchvision.utils import make_grid

        pairs = torch.stack(shown(records, "pictures")[:MOST_SHOWN])
        figure = Figure(figsize=(10, 7.5), layout="constrained")
        top, bottom = figure.subplots(2, 1, height_ratios=(3, 1))
        top.imshow(make_grid(pairs, nrow=4, padding=3, pad_value=255).permute(1, 2, 0).numpy())
        top.set_title("originals (left) beside reconstructions")
        top.set_axis_off()
        bottom.plot(self._code_shares(records).sort(descending=True).values.numpy())
        bottom.set(xlabel="codes, most used first", ylabel="share of tokens", ylim=(0, None))
        figure.savefig(path, dpi=90)

    def _code_shares(self, records: list[Record]) -> torch.Tensor:
        codes = torch.cat([record["codes"].flatten() for record in records])
        return codes.bincount(minlength=self.tokenizer.codebook_size).double() / len(codes)

    def export(self, folder: Path) -> None:
        save_visual_tokenizer(self.tokenizer, folder)

    def load_export(self, path: str) -> None:
        config = self.tokenizer.config
        loaded = load_visual_tokenizer(path, dataclasses.asdict(config))
        for name in (
            "shortcuts",
            "quantizer",
            *(["levels"] if config.quantizer == "fsq" else []),
        ):  # shapes cannot show these
            if getattr(loaded.config, name) != getattr(config, name):
                raise ModelError(f"{path} needs model.{name}={getattr(loaded.config, name)}")
        load_exactly(self.tokenizer, loaded.state_dict(), path)

    def usage(self) -> str:
        return (
            "from triptych.models import load_visual_tokenizer\n\nmodel = load_visual_tokenizer(FOLDER)\n"
            "images = model.decode(model.encode(images))"
        )


def psnr(made: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """(B,), for pictures in [-1, 1]."""
    return 10 * torch.log10(4 / (made - real).square().mean((1, 2, 3)).clamp(min=1e-10))


def ssim(made: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """(B,), as scikit-image computes it by default: 7 x 7 windows that lie inside the picture, and sample
    covariances.
    """
    x, y, xx, yy, xy = (F.avg_pool2d(t, 7, stride=1) for t in (made, real, made * made, real * real, made * real))
    unbiased, c1, c2 = 49 / 48, (0.01 * 2) ** 2, (0.03 * 2) ** 2
    brightness = (2 * x * y + c1) / (x * x + y * y + c1)
    structure = (2 * unbiased * (xy - x * y) + c2) / (unbiased * (xx - x * x + yy - y * y) + c2)
    return (brightness * structure).mean((1, 2, 3))
