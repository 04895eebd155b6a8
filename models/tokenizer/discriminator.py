"""The PatchGAN, and the terms of both players from one forward pass."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

from ..task import Term
from .conv import group_norm
from .settings import GanLoss

_ANCHOR_DECAY = 0.99


class Discriminator(nn.Module):
    """Group norm stands where PatchGAN has batch norm, so a picture's score never depends on its batch or rank."""

    anchors: torch.Tensor

    def __init__(self, config: GanLoss) -> None:
        super().__init__()
        self.config = config
        widths = [config.width * min(2**level, 8) for level in range(config.layers + 1)]
        layers: list[nn.Module] = [nn.Conv2d(3, widths[0], 4, 2, 1), nn.LeakyReLU(0.2)]
        for level in range(1, config.layers + 1):
            conv = nn.Conv2d(widths[level - 1], widths[level], 4, 2 if level < config.layers else 1, 1, bias=False)
            layers += [conv, group_norm(widths[level]), nn.LeakyReLU(0.2)]
        self.network = nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 4, 1, 1))
        self.register_buffer("anchors", torch.zeros(2))  # LeCam: running mean scores of real and of made pictures
        self._scores: list[torch.Tensor] = []

    def terms(
        self, real: torch.Tensor, made: torch.Tensor, step: int, fidelity: torch.Tensor, last_layer: torch.Tensor | None
    ) -> dict[str, Term]:
        """`fidelity` is the summed reconstruction loss, which the adaptive weight compares with at `last_layer`."""
        config = self.config
        if step <= config.start_step:
            return {}
        # Each player's terms see the other as a constant, so one backward pass serves both optimizers.
        constants = {name: parameter.detach() for name, parameter in self.network.named_parameters()}
        generator_loss = functional_call(self.network, constants, (made,)).float().flatten(1)
        generator_loss = (-generator_loss if config.kind == "hinge" else F.softplus(-generator_loss)).mean(1)
        if config.adaptive and last_layer is not None and last_layer.requires_grad:
            boost = made[0].numel() ** 0.5  # a mean over so many pixels has gradients that fp16 would round to zero
            losses = (fidelity, generator_loss.sum())
            norms = [
                torch.autograd.grad(loss * boost, last_layer, retain_graph=True)[0].norm() / boost for loss in losses
            ]
            generator_loss = generator_loss * (norms[0] / (norms[1] + 1e-4)).nan_to_num(0, 0).clamp(0, 1e4)
        ramp = min(1.0, (step - config.start_step) / max(1, config.ramp_steps))

        scores = self.network(torch.cat([real, made.detach().float()])).float().view(2, len(real), -1)
        margins = torch.stack([-scores[0], scores[1]])
        discriminator_loss = (F.relu(1 + margins) if config.kind == "hinge" else F.softplus(margins)).mean((0, 2))
        terms = {
            "adversarial": Term.of_samples(generator_loss, config.weight * ramp),
            "discriminator": Term(discriminator_loss.sum(), in_total=False),
        }
        if config.lecam:
            self._scores.append(scores.detach().mean(2))
            drift = F.relu(scores[0] - self.anchors[1]).square() + F.relu(self.anchors[0] - scores[1]).square()
            terms["lecam"] = Term(drift.mean(1).sum(), weight=config.lecam, in_total=False)
        return terms

    def after_step(self) -> None:
        if self._scores:
            scores, self._scores = torch.cat(self._scores, dim=1), []
            sums = F.pad(scores.sum(1), (0, 1), value=scores.shape[1])
            if dist.is_initialized():
                dist.all_reduce(sums)
            means = sums[:2] / sums[2]
            self.anchors.lerp_(torch.where(means.isfinite(), means, self.anchors), 1 - _ANCHOR_DECAY)
