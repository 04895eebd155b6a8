"""The losses and the validation of a tokenizer of any architecture."""

import dataclasses
import logging
from pathlib import Path

import torch
from torch import nn

from ..loading import load_exactly
from ..pictures import MOST_SHOWN
from ..task import Batch, ModelError, Record, Task, Term, frozen, shown
from .alignment import AlignmentHead, load_teacher
from .architectures import build_tokenizer
from .discriminator import Discriminator
from .metrics import FrechetDistances, psnr, ssim, to_bytes
from .network import Latents, Reconstruction
from .perceptual import perceptual_network
from .perturbation import perturb
from .settings import TokenizerConfig, TokenizerLoss, TokenizerMetrics
from .storage import overrides_to_fit, read_tokenizer, save_visual_tokenizer, shapes_of, stored_config

log = logging.getLogger("triptych")


class TokenizerTask(Task):
    adversaries = ("discriminator",)
    training_only = ("discriminator", "alignment")  # an edit of their weight may add or remove them on a resume

    def __init__(self, config: TokenizerConfig, loss: TokenizerLoss, metrics: TokenizerMetrics) -> None:
        super().__init__()
        if loss.entropy_weight and config.quantizer == "fsq":
            raise ModelError("loss.entropy_weight does not apply to fsq, which has no soft choice")
        self.loss = loss
        self.tokenizer = build_tokenizer(config)
        self.discriminator = Discriminator(loss.gan) if loss.gan.weight else None
        self.teacher = frozen(load_teacher(loss.alignment)) if loss.alignment.weight else None
        self.alignment = AlignmentHead(loss.alignment, self.tokenizer, self.teacher) if self.teacher else None
        self.perceptual = frozen(perceptual_network(loss.perceptual)) if loss.perceptual else None
        self.frechet = frozen(FrechetDistances(metrics, fid_name="rfid"))
        if self.discriminator and loss.gan.adaptive and self.tokenizer.last_layer() is None:
            raise ModelError(f"loss.gan.adaptive needs a last_layer, which the {config.architecture} tokenizer lacks")
        if config.compile:
            torch._dynamo.config.recompile_limit = 64  # one graph for each width and resolution
            for block in self.blocks():
                block.compile()

    # Training

    def forward(self, batch: Batch) -> dict[str, Term]:
        real = batch["images"] / 127.5 - 1
        latents = self.tokenizer.latents(real)
        made = self._reconstruct(self._perturbed(latents), real)
        terms = self._fidelity(made, real)
        if self.discriminator:
            fidelity = torch.stack([term.sum * term.weight for term in terms.values()]).sum()
            terms |= self.discriminator.terms(real, made.images, self.step, fidelity, self.tokenizer.last_layer())
        self.tokenizer.quantize.observe(latents.continuous.movedim(1, -1), latents.codes)
        return terms | self._alignment(made, real) | self._quantization(latents, made.token_weights)

    def part_of(self, parameter: str) -> str:
        module, _, rest = parameter.partition(".")
        if module == "tokenizer":
            return self.tokenizer.part_of(rest)
        return module

    def blocks(self) -> list[nn.Module]:
        return self.tokenizer.blocks()

    def after_step(self) -> dict[str, torch.Tensor]:
        if self.discriminator:
            self.discriminator.after_step()
        revived = self.tokenizer.quantize.revive()
        return {} if revived is None else {"tokenizer.quantize.embedding.weight": revived}

    def _perturbed(self, latents: Latents) -> torch.Tensor:
        rate, neighbours = self.loss.perturbation.rate, self.loss.perturbation.neighbours_at(self.step)
        if rate and neighbours > 1:
            return perturb(latents, self.tokenizer.quantize, rate, neighbours)
        return latents.quantized

    def _reconstruct(self, quantized: torch.Tensor, real: torch.Tensor) -> Reconstruction:
        return self.tokenizer.reconstruct(quantized, real, self.alignment.stage if self.alignment else None)

    def _fidelity(self, made: Reconstruction, real: torch.Tensor) -> dict[str, Term]:
        error = made.error.abs() if self.loss.reconstruction == "l1" else made.error.square()
        terms = {self.tokenizer.error_name: Term.of_samples(error.flatten(1).mean(1), self.loss.reconstruction_weight)}
        if self.perceptual and self.loss.perceptual_weight:
            distance = self.perceptual.distance(made.images, real)
            terms[f"perceptual_{self.perceptual.name}"] = Term.of_samples(distance, self.loss.perceptual_weight)
        return terms

    def _alignment(self, made: Reconstruction, real: torch.Tensor) -> dict[str, Term]:
        if not self.alignment or not self.teacher:
            return {}
        targets = self.teacher.patch_tokens(real, self.loss.alignment.image_size)
        return {"alignment": Term.of_samples(self.alignment(made.features, targets), self.loss.alignment.weight)}

    def _quantization(self, latents: Latents, token_weights: torch.Tensor | None) -> dict[str, Term]:
        quantizer, continuous = self.tokenizer.quantize, latents.continuous.movedim(1, -1)
        terms = {}
        with torch.autocast(continuous.device.type, enabled=False):
            for name, error in quantizer.distances(continuous, latents.codes).items():
                weighted = error if token_weights is None else error * token_weights[..., None]
                terms[name] = Term.of_samples(weighted.mean((1, 2, 3)), getattr(self.loss, f"{name}_weight"))
            if self.loss.entropy_weight:
                entropy = quantizer.entropy(continuous.flatten(0, 2))
                terms["entropy"] = Term(entropy * len(continuous), weight=self.loss.entropy_weight)
        return terms

    # Validation. The loop seeds torch for each batch, so a diffusion decoder gets the same noise every time.

    def evaluate(self, batch: Batch, generate: bool) -> tuple[dict[str, Term], Record]:
        real = batch["images"] / 127.5 - 1
        latents = self.tokenizer.latents(real)
        previews = [
            images.float().clamp(-1, 1) for images in self.tokenizer.previews(latents.quantized, real.shape[2:])
        ]
        made = self._reconstruct(latents.quantized, real)
        terms = self._fidelity(made, real) | self._alignment(made, real)
        terms |= self._quantization(latents, made.token_weights)
        record: Record = {
            "figures": {name: values.cpu() for name, values in self._figures(previews, real).items()},
            "features": self.frechet.features(previews[-1], real),
            "codes": latents.codes.cpu(),
        }
        if generate:
            record["pictures"] = to_bytes(torch.cat([real, *previews], dim=3)[:MOST_SHOWN]).cpu()
        return terms, record

    def _figures(self, previews: list[torch.Tensor], real: torch.Tensor) -> dict[str, torch.Tensor]:
        with torch.autocast(real.device.type, enabled=False):
            figures = {"psnr": psnr(previews[-1], real), "ssim": ssim(previews[-1], real)}
            if len(previews) > 1:
                figures |= {f"psnr_groups_{count}": psnr(images, real) for count, images in enumerate(previews, 1)}
            if self.perceptual:
                figures[f"perceptual_{self.perceptual.name}"] = self.perceptual.distance(previews[-1], real)
        return figures

    def summarize(self, records: list[Record]) -> dict[str, float]:
        figures = {
            name: torch.cat([record["figures"][name] for record in records]).double().mean().item()
            for name in records[0]["figures"]
        }
        shares = self._code_shares(records)
        figures["codebook_usage"] = (shares > 0).float().mean().item()
        figures["codebook_perplexity"] = torch.special.entr(shares).sum().exp().item()
        return figures | self.frechet.summarize([record["features"] for record in records])

    def draw(self, records: list[Record], path: Path) -> None:
        from matplotlib.figure import Figure
        from torchvision.utils import make_grid

        strips = torch.stack(shown(records, "pictures")[:MOST_SHOWN])  # an original, then what was made of it
        previews = strips.shape[3] // strips.shape[2] - 1
        figure = Figure(figsize=(10, 7.5 if previews == 1 else 10), layout="constrained")
        top, bottom = figure.subplots(2, 1, height_ratios=(3 if previews == 1 else 5, 1))
        grid = make_grid(strips, nrow=4 if previews == 1 else 2, padding=3, pad_value=255)
        top.imshow(grid.permute(1, 2, 0).numpy())
        beside = "reconstructions" if previews == 1 else f"the picture after each of {previews} groups of tokens"
        top.set_title(f"originals (left) beside {beside}")
        top.set_axis_off()
        bottom.plot(self._code_shares(records).sort(descending=True).values.numpy())
        bottom.set(xlabel="codes, most used first", ylabel="share of tokens", ylim=(0, None))
        figure.savefig(path, dpi=90)

    def _code_shares(self, records: list[Record]) -> torch.Tensor:
        codes = torch.cat([record["codes"].flatten() for record in records])
        return codes.bincount(minlength=self.tokenizer.codebook_size).double() / len(codes)

    # Files

    def check_export(self) -> None:
        stored_config(self.tokenizer.config)

    def export(self, folder: Path) -> None:
        save_visual_tokenizer(self.tokenizer, folder)

    def load_export(self, path: str) -> None:
        loaded, head = read_tokenizer(Path(path).expanduser(), dataclasses.asdict(self.tokenizer.config))
        if needed := overrides_to_fit(self.tokenizer, loaded):
            raise ModelError(f"{path} needs {' '.join(needed)}")
        load_exactly(self.tokenizer, loaded.state_dict(), path)
        if self.alignment:
            if shapes_of(self.alignment.layers.state_dict()) == shapes_of(head):
                self.alignment.layers.load_state_dict(head)
            else:
                log.info("%s has no alignment head of this shape, so a new one is trained", path)

    def usage(self) -> str:
        return (
            "from triptych.models import load_visual_tokenizer\n\nmodel = load_visual_tokenizer(FOLDER)\n"
            "images = model.decode(model.encode(images))"
        )
