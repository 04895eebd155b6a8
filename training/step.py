"""One optimizer step over a rank's micro-batches, and the state of it that a checkpoint holds."""

import logging
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch

from .ema import EMA
from .errors import RunError
from .memory import explaining_out_of_memory
from .optimizers import Optimizers, check_edits, freeze, schedule
from .optimizers.edits import idle_settings
from .optimizers.state import Load
from .parallel import Parallel
from .protocols import Batch, Model, Term, seed_torch, to_device
from .ranks import Ranks
from .run.launcher import Layout
from .settings import RunConfig
from .tally import Tally

log = logging.getLogger("triptych")


class Stepper:
    def __init__(self, model: Model, config: RunConfig, layout: Layout, ranks: Ranks, steps: int) -> None:
        self.model, self.config, self.layout, self.ranks, self.steps = model, config, layout, ranks, steps
        self._parts = freeze(model, config.optimizer)
        self._check_part_rates()
        model.train()
        with explaining_out_of_memory("while placing the weights", config, layout):
            self.parallel = Parallel(model, layout, ranks)
            self.optimizers = Optimizers(model, config.optimizer, ranks.device, layout.precision == "fp16")
            self.ema = EMA(model, config.train.ema)

    def step(self, step: int, batches: list[Batch]) -> tuple[Tally, dict[str, float]]:
        """Returns the loss terms, and the global batch's counts with its `flops`."""
        self.model.step = step
        batches = [self._before_step(batch) for batch in batches]
        # Counts are known on the host before any forward pass, so each term is divided by its
        # global count at once and the split into ranks and micro-batches leaves no trace.
        counts = self._global_counts(batches)
        tally = Tally()
        for position, batch in enumerate(batches, 1):
            seed_torch(self.config.seed, batch["index"])
            with (
                explaining_out_of_memory(f"in step {step}", self.config, self.layout, batch),
                self.parallel.accumulating(more_to_come=position < len(batches)),
            ):
                with self.parallel.autocast():
                    terms = self.parallel.forward(to_device(batch, self.ranks.device))
                tally.add(terms, batch)
                self._backward(terms, counts)
        with explaining_out_of_memory("in the optimizer's update", self.config, self.layout):
            self.optimizers.step(schedule(self.config.optimizer, step, self.steps))
            self.ema.update(step, self.model.after_step())
        return tally, counts

    def _before_step(self, batch: Batch) -> Batch:
        seed_torch(self.config.seed, batch["index"], "before_step")
        with explaining_out_of_memory("in before_step", self.config, self.layout, batch):
            return {"index": batch["index"], **self.parallel.before_step(batch)}

    def _global_counts(self, batches: list[Batch]) -> dict[str, float]:
        mine: Counter[str] = Counter()
        for batch in batches:
            mine.update({unit: sum(numbers) for unit, numbers in batch["counts"].items()})
            mine["flops"] += self.model.flops(batch) or 0
        everyone: Counter[str] = Counter()
        for share in self.ranks.gather(mine):
            everyone.update(share)
        return {unit: float(count) for unit, count in everyone.items()}

    def _backward(self, terms: dict[str, Term], counts: dict[str, float]) -> None:
        trained = [term for term in terms.values() if not term.is_metric]
        if not any(term.sum.requires_grad for term in trained):
            raise RunError(
                f"no loss term of {type(self.model).__name__} depends on a trained weight "
                f"(its forward returned {', '.join(terms) or 'none'})"
            )
        loss: Any = sum(term.sum * (term.weight / max(counts[term.per], 1)) for term in trained)
        # DDP and FSDP2 average the ranks' gradients, and a sum is wanted.
        (loss * self.optimizers.scale * self.ranks.size).backward()

    def stop_if_diverged(self) -> None:
        longest = int(self.optimizers.skipped.longest_row)
        if longest >= self.config.train.max_nonfinite_steps:
            raise RunError(
                f"{longest} steps in a row had non-finite gradients and were skipped: lower optimizer.lr, "
                "use bf16 instead of fp16, or look at the data with tools.check"
            )

    def _check_part_rates(self) -> None:
        config = self.config.optimizer
        idle = idle_settings(config, self._parts)
        for part, rate in config.part_lr.items():
            if part not in (*self.config.parts, *self._parts):
                known = ", ".join(sorted(self._parts))
                raise RunError(f"optimizer.part_lr.{part}: no such part; the parts are {known}")
            if rate and part not in self._parts:
                log.warning("optimizer.part_lr.%s has no effect: %s", part, idle[f"part_lr.{part}"])

    # Checkpoints. The model's weights are saved and loaded by training/run/.

    def check_edits(self, before: dict[str, Any]) -> None:
        """Refuse a resume whose edits, against the checkpoint's config, would be logged and have no effect."""
        check_edits(before["optimizer"], self.config.optimizer, self._parts)

    def state_tensors(self) -> dict[str, torch.Tensor]:
        """The optimizers' state, the loss scale and the EMA."""
        return self.optimizers.tensors() | self.ema.tensors()

    def restore_state(self, stored: Collection[str], load: Load) -> None:
        """Call it once the weights are loaded: what an edit added, such as an EMA, starts fresh from them."""
        self.optimizers.restore(stored, load)
        self.restart_ema()
        if averages := {name: tensor for name, tensor in self.ema.tensors().items() if name in stored}:
            load(averages)

    def restart_ema(self) -> None:
        self.ema.restart()
