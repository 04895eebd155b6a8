"""The training loop of all three scripts: fetch, step, log, validate and save, until the end or a halt."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

from .config import config_values
from .errors import RunError
from .protocols import Batch, Model, Stream
from .ranks import explaining_lost_contact
from .run.best import Best
from .run.checkpoints import model_tensors
from .run.folder import Run
from .run.metrics import MetricsLog
from .run.records import writing
from .speed import profiled
from .start import start
from .stopping import Halt, Halts
from .tally import Tally
from .throughput import Throughput, peak_memory
from .validation import validate

log = logging.getLogger("triptych")


def fit(run: Run, model: Model, stream: Stream) -> None:
    """Train to the configured length and leave a checkpoint. After a signal or a data error it saves first."""
    if run.is_finished:
        return
    loop = _Loop(run, model, stream)
    with explaining_lost_contact(), ExitStack() as stack:
        stack.enter_context(run.logging_skips())
        run.ranks.on_main(lambda: loop.open_metrics(stack))
        stack.enter_context(loop.halts)
        stack.callback(run.checkpoints.close)
        halt = loop.train(stack.enter_context(closing(stream.batches(run.ranks.device.type == "cuda"))))
    if halt:
        run.ranks.close()
        halt.end_process(loop.step)


def count_steps(run: Run, stream: Stream, step: int) -> int:
    """The run's length, as it looks after `step`. With packing, that of `train.epochs` is an estimate until the end."""
    train = run.config.train
    if train.steps is not None:
        return train.steps
    micro_batches = stream.batches_left(train.epochs or 0, run.ranks.gather)
    return step + math.ceil(micro_batches / (train.global_batch_size // train.micro_batch_size))


class _Loop:
    metrics: MetricsLog  # on the main rank only

    def __init__(self, run: Run, model: Model, stream: Stream) -> None:
        self.run, self.config, self.ranks, self.model, self.stream = run, run.config, run.ranks, model, stream
        self.step: int = run.checkpoint.state["step"] if run.checkpoint else 0
        self.samples: int = run.checkpoint.state["samples"] if run.checkpoint else 0
        self.steps = count_steps(run, stream, self.step)
        self.saved_step = self.step if run.checkpoint else None
        self.figures: dict[str, float] = {}  # of this step's validation, if it had one
        self.position = stream.state()  # after the last whole step

        if self.config.checkpoint.best and not stream.validates:
            raise RunError("checkpoint.best needs validation: set data.val, or checkpoint.best=null")
        if len(set(self.ranks.gather(str(self.position["sources"])))) > 1:
            raise RunError("the processes see different data files or revisions under the same paths")
        log.info(stream.describe(self.steps * self.config.train.global_batch_size))
        if run.checkpoint:
            model.check_resume(run.checkpoint.state.get("facts", {}))
        self.facts = model.fixed_facts()
        self.stepper, self.left_out = start(run, model, self.steps)
        self.best = Best(run.checkpoints.folder, self.config, model, self.ranks)
        self.halts, self.throughput = Halts(run, stream), Throughput(run)
        run.begin(model, self.steps)
        self._announce()

    def open_metrics(self, stack: ExitStack) -> None:
        self.metrics = stack.enter_context(closing(MetricsLog(self.run, self.step, self.steps)))

    def train(self, batches: Iterator[Batch]) -> Halt | None:
        """Returns what ended it early, if anything did."""
        halt = None
        try:
            self._validate_at_launch()
            while self.step < self.steps:
                self._take_step(batches)
                if self._due(self.config.eval.every):
                    self._validate()
                if self.best.is_beaten_by(self.figures) or self._due(self.config.checkpoint.every):
                    self._save(blocking=self.step == self.steps)
            self.halts.meet()
        except Halt as caught:
            halt = caught
        # With nothing trained, a checkpoint would only forbid the edit that mends the data.
        if self.step or not (halt and halt.error):
            self._save(blocking=True)
        self._wait_for_save()
        self.ranks.on_main(lambda: self.metrics.draw_curves())
        return halt

    def _take_step(self, batches: Iterator[Batch]) -> None:
        train, started = self.config.train, time.perf_counter()
        per_rank = train.global_batch_size // train.micro_batch_size // self.ranks.size
        mine = self.halts.fetch(batches, per_rank, f"the data of step {self.step + 1}, {self.stream.waiting_for()}")
        self.step += 1
        self.halts.watchdog.now(f"runs step {self.step}")
        with profiled(self.step, self.config.log.profile, self.run.folder, self.ranks):
            tally, counts = self.stepper.step(self.step, mine)
        self.samples += train.global_batch_size
        self.position, self.figures = self.stream.state(), {}
        self.steps = self.stepper.steps = count_steps(self.run, self.stream, self.step)
        self.halts.watchdog.warming_up = False
        if self.ranks.is_main:
            self.metrics.bar.total = self.steps
            self.metrics.bar.update()
        is_logged = self._due(self.config.log.every)
        if is_logged:
            self.stepper.stop_if_diverged()  # waits for the device, so the clock below is true
        self.throughput.add(mine, counts, time.perf_counter() - started, self.halts.waited)
        if is_logged:
            self._log(tally)

    def _due(self, every: int) -> bool:
        return self.step in (0, self.steps) or (every > 0 and self.step % every == 0)

    def _log(self, tally: Tally) -> None:
        values = tally.means(self.ranks) | self.stepper.optimizers.metrics()
        values |= sum(map(Counter, self.ranks.gather(self.stream.tallies())), Counter())
        values |= self.throughput.figures(peak_memory(self.ranks.device))
        self.ranks.on_main(lambda: self.metrics.write(self.step, values))

    def _validate_at_launch(self) -> None:
        """Step 0 is validated, and so is a step whose validation was cut short."""
        if not self._due(self.config.eval.every) or self.ranks.on_main(lambda: self.metrics.validated(self.step)):
            return
        self._validate()
        if self.figures and self.run.checkpoint:
            self.run.checkpoints.add_metrics(self.run.checkpoint, self.figures, config_values(self.config))
        elif self.best.is_beaten_by(self.figures):
            self._save(blocking=True)  # the data workers are about to be forked

    def _validate(self) -> None:
        if not self.stream.validates:
            return
        self._wait_for_save()  # validation forks its workers, and its figures are compared with the checkpoints'
        with self.stepper.ema.applied():
            self.figures, records = validate(self.stepper.parallel, self.stream, self.config, self._validation_batch)
        self.ranks.on_main(lambda: self._log_validation(records))

    def _validation_batch(self, batches: Iterator[Batch]) -> Batch | None:
        fetched = self.halts.fetch(batches, 1, f"the validation data of step {self.step}")
        self.halts.watchdog.now(f"validates step {self.step}")
        return fetched[0] if fetched else None

    def _log_validation(self, records: list[Any]) -> None:
        picture = None
        if any(record["shown"] for record in records):
            picture = self.run.folder / "samples" / f"step_{self.step:08d}.png"
            with writing(picture):
                picture.parent.mkdir(exist_ok=True)
                self.model.draw(records, picture)
        self.metrics.write(self.step, self.figures, picture if picture and picture.exists() else None)
        if 0 < self.step < self.steps:
            self.metrics.draw_curves()

    def _save(self, blocking: bool) -> None:
        if self.saved_step == self.step:
            return
        self.halts.watchdog.now(f"saves step {self.step}")
        self.stepper.stop_if_diverged()
        self.stepper.parallel.share_buffers()
        weights, base = self.left_out.remove_from(model_tensors(self.model))
        state = {
            "step": self.step,
            "samples": self.samples,
            "config": config_values(self.config),
            "stream": self.stream.merge(self.ranks.gather(self.position)),
            "metrics": self.figures,
            "base": base,
            "facts": self.facts,
        }
        self.run.checkpoints.save(weights | self.stepper.state_tensors(), state, self.best.paths, blocking)
        self.saved_step = self.step

    def _wait_for_save(self) -> None:
        self.halts.watchdog.now("waits until a checkpoint is written")
        self.run.checkpoints.wait()

    def _announce(self) -> None:
        layout, parameters = self.run.layout, list(self.model.parameters())
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        log.info(
            "training %.2fM of %.2fM parameters for %d steps in %s on %d x %s (%s)",
            trained / 1e6, sum(parameter.numel() for parameter in parameters) / 1e6, self.steps, layout.precision,
            self.ranks.size, self.ranks.device.type, layout.parallel if self.ranks.size > 1 else "one process",
        )  # fmt: skip
