"""One optimizer step over a rank's micro-batches, and the tensors that a checkpoint holds."""

import hashlib
from collections.abc import Collection

import torch

from .ema import EMA
from .errors import RunError
from .optimizers import Optimizers, freeze, schedule
from .parallel import Parallel
from .protocols import Batch, Model, to_device
from .ranks import Ranks
from .run.checkpoints import Checkpoint, model_tensors
from .run.launcher import Layout
from .run.tensors import load_tensors, stored_shapes
from .settings import RunConfig
from .tally import Tally


class Stepper:
    def __init__(self, model: Model, config: RunConfig, layout: Layout, ranks: Ranks, steps: int) -> None:
        freeze(model, config.optimizer)
        model.train()
        self.model, self.config, self.ranks, self.steps = model, config, ranks, steps
        self.parallel = Parallel(model, layout, ranks)
        self.optimizers = Optimizers(model, config.optimizer, ranks.device, layout.precision == "fp16")
        self.ema = EMA(model, config.train.ema)

    @property
    def average(self) -> EMA:
        return self.ema

    def step(self, step: int, batches: list[Batch]) -> tuple[Tally, dict[str, float]]:
        """Returns the loss terms and the global batch's counts."""
        # Counts are known on the host before any forward pass, so each term is divided by its
        # global count at once and the split into ranks and micro-batches leaves no trace.
        units = sorted(batches[0]["counts"])
        mine = [float(sum(sum(batch["counts"][unit]) for batch in batches)) for unit in units]
        counts = dict(zip(units, self.ranks.sum(mine), strict=True))
        tally = Tally()
        self.model.step = step
        for batch in batches:
            torch.manual_seed(_seed(self.config.seed, batch["index"]))
            with self.parallel.accumulating(batch is not batches[-1]):
                with self.parallel.autocast():
                    terms = self.parallel.forward(to_device(batch, self.ranks.device))
                loss = sum(term.sum * (term.weight / max(counts[term.per], 1)) for term in terms.values())
                # DDP and FSDP2 average the ranks' gradients, and a sum is wanted.
                (loss * self.optimizers.scale * self.ranks.size).backward()
            tally.add(terms, batch)
        self.optimizers.step(schedule(self.config.optimizer, step, self.steps))
        self.ema.update(step, self.model.after_step())
        return tally, counts

    def stop_if_diverged(self) -> None:
        longest = int(self.optimizers.skipped[2])
        if longest >= self.config.train.max_nonfinite_steps:
            raise RunError(
                f"{longest} steps in a row had non-finite gradients and were skipped: lower optimizer.lr, "
                "use bf16 instead of fp16, or look at the data with tools.check"
            )

    def tensors(self, stored: Collection[str] = ()) -> dict[str, torch.Tensor]:
        return model_tensors(self.model) | self.optimizers.tensors(stored) | self.ema.tensors()

    def start_from(self, checkpoint: Checkpoint) -> None:
        """Earlier weights, and nothing else."""
        checkpoint.load_weights(self.model, strict=False)
        self.ema = EMA(self.model, self.config.train.ema)

    def restore(self, checkpoint: Checkpoint) -> None:
        stored = stored_shapes(checkpoint.path)
        weights = model_tensors(self.model)
        misfits = [key for key, tensor in weights.items() if stored.get(key) != tensor.shape]
        if misfits:
            raise RunError(f"{checkpoint.path} does not fit this model: {', '.join(misfits[:8])}")
        load_tensors(weights, checkpoint.path, self.ranks.host)
        # What an edit added (an average, a thawed part, a loss scale) starts fresh from these weights.
        self.ema = EMA(self.model, self.config.train.ema)
        rest = {key: tensor for key, tensor in self.tensors(stored).items() if key in stored and key not in weights}
        load_tensors(rest, checkpoint.path, self.ranks.host)


def _seed(seed: int, index: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=7).digest(), "big")
