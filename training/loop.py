"""The training loop of all three scripts."""

import logging
import math
import resource
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from .config import config_values
from .errors import RunError
from .protocols import Batch, Model, Stream
from .ranks import StopRequest
from .run.checkpoints import find_checkpoint
from .run.folder import Run
from .run.metrics import MetricsLog
from .step import Stepper
from .tally import Tally
from .validation import validate

log = logging.getLogger("triptych")


def fit(run: Run, model: Model, stream: Stream) -> None:
    """Train to the configured length and leave a checkpoint. After a signal it saves and exits."""
    if run.is_finished:
        return
    loop = _Loop(run, model, stream)
    with ExitStack() as stack:
        stack.enter_context(loop.stop)
        stack.enter_context(run.logging_skips())
        if run.ranks.is_main:
            loop.metrics = stack.enter_context(closing(MetricsLog(run, loop.step, loop.steps)))
        stopped_by = loop.train(stack.enter_context(closing(stream.batches(run.ranks.device.type == "cuda"))))
        if loop.metrics:
            loop.metrics.draw_curves()
    if stopped_by:
        log.info("stopped by %s at step %d; the same command continues", signal.Signals(stopped_by).name, loop.step)
        run.ranks.close()
        sys.exit(128 + stopped_by)


def count_steps(run: Run, stream: Stream) -> int:
    train = run.config.train
    if train.steps is not None:
        return train.steps
    state = (
        run.checkpoint.state if run.checkpoint else {"step": 0, "samples": 0}
    )  # the batch size may have been another
    return state["step"] + math.ceil(
        ((train.epochs or 0) * stream.epoch_size() - state["samples"]) / train.global_batch_size
    )


def peak_memory(device: torch.device) -> int:
    """Bytes allocated on a GPU, or resident in this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would count the process that this one was forked from
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class _Loop:
    def __init__(self, run: Run, model: Model, stream: Stream) -> None:
        self.run, self.config, self.ranks, self.stream = run, run.config, run.ranks, stream
        self.steps = count_steps(run, stream)
        self.step = self.saved = -1
        self.stop = StopRequest()
        self.metrics: MetricsLog | None = None
        self.window: Counter[str] = Counter()  # seconds, samples and tokens since the last log line
        if self.config.checkpoint.best and not stream.validates:
            raise RunError("checkpoint.best needs validation: set data.val, or checkpoint.best=null")
        if len({str(state["sources"]) for state in self.ranks.gather(stream.state())}) > 1:
            raise RunError("the processes see different data files or revisions under the same paths")
        log.info(stream.describe(self.steps * self.config.train.global_batch_size))

        earlier = None if run.checkpoint else self.config.init_from
        start = self.ranks.on_main(lambda: find_checkpoint(earlier)) if earlier else None
        if earlier and not start:
            model.load_export(earlier)
        self.stepper = Stepper(model, self.config, run.layout, self.ranks, self.steps)
        if run.checkpoint:
            self.stepper.restore(run.checkpoint)
            self.saved = run.checkpoint.state["step"]
            log.info("resuming from %s", run.checkpoint.path)
        elif start:
            self.stepper.start_from(start)
        self.step = max(self.saved, 0)
        run.begin(model, self.steps)
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        log.info(
            "training %.2fM of %.2fM parameters for %d steps in %s on %d x %s (%s)",
            trained / 1e6, sum(parameter.numel() for parameter in model.parameters()) / 1e6, self.steps,
            run.layout.precision, self.ranks.size, self.ranks.device.type,
            run.layout.parallel if self.ranks.size > 1 else "one process",
        )  # fmt: skip

    def train(self, batches: Iterator[Batch]) -> int:
        """Returns the signal that stopped it, or 0."""
        config = self.config
        per_rank = config.train.global_batch_size // config.train.micro_batch_size // self.ranks.size
        # Step 0 is validated, and so is a step whose validation a signal cut short.
        validated = self.ranks.on_main(lambda: bool(self.metrics and self.metrics.validated(self.step)))
        figures = self._validate() if self._due(config.eval.every) and not validated else {}
        if figures and self.run.checkpoint:
            self.run.checkpoints.add_metrics(self.run.checkpoint, figures)
        elif figures and self.run.checkpoints.improves(figures):
            self._save(figures)
        stopped_by = self._agree_on_stop()
        while self.step < self.steps and not stopped_by:
            self.step += 1
            started = time.perf_counter()
            mine = [next(batches) for _ in range(per_rank)]
            waited = time.perf_counter() - started
            tally, counts = self.stepper.step(self.step, mine)
            self.window.update(counts)
            if self.metrics:
                self.metrics.bar.update()
            if self._due(config.log.every):
                self.stepper.stop_if_diverged()  # waits for the device, so the clock below is true
            self.window.update({"steps": 1, "waited": waited, "seconds": time.perf_counter() - started})
            if self._due(config.log.every):
                self._log(tally)
            figures = self._validate() if self._due(config.eval.every) else {}
            if self._due(config.checkpoint.every) or (figures and self.run.checkpoints.improves(figures)):
                self._save(figures)
            stopped_by = self._agree_on_stop()
        self._save(figures)
        return stopped_by

    def _due(self, every: int) -> bool:
        return self.step in (0, self.steps) or (every > 0 and self.step % every == 0)

    def _agree_on_stop(self) -> int:
        number = self.stop.signal_number()
        votes = self.ranks.sum([float(number == signal.SIGTERM), float(number == signal.SIGINT)])
        return signal.SIGTERM if votes[0] else signal.SIGINT if votes[1] else 0

    def _log(self, tally: Tally) -> None:
        window, seconds = self.window, self.window["seconds"]
        mine = (self.stream.tallies(), window["waited"], peak_memory(self.ranks.device))
        tallies, waits, peaks = zip(*self.ranks.gather(mine), strict=True)
        values = tally.means(self.ranks) | self.stepper.optimizers.metrics() | sum(map(Counter, tallies), Counter())
        values |= {
            "samples_per_s": window["samples"] / seconds,
            "tokens_per_s": window["tokens"] / seconds,
            "step_seconds": seconds / window["steps"],
            "data_wait": min(1.0, max(waits) / seconds),
            "peak_memory_gb": max(peaks) / 1e9,
        }
        self.window = Counter()
        if self.metrics:
            self.metrics.write(self.step, values)

    def _validate(self) -> dict[str, float]:
        if not self.stream.validates:
            return {}
        with self.stepper.average.applied():
            figures, records = validate(self.stepper.parallel, self.stream, self.config, self.stop.signal_number)
        if self.metrics and figures:
            picture = None
            if records[0]["shown"]:
                picture = self.run.folder / "samples" / f"step_{self.step:08d}.png"
                picture.parent.mkdir(exist_ok=True)
                self.stepper.model.draw(records, picture)
            self.metrics.write(self.step, figures, picture)
            if 0 < self.step < self.steps:
                self.metrics.draw_curves()
        return figures

    def _save(self, figures: dict[str, float]) -> None:
        if self.saved == self.step:
            return
        self.stepper.stop_if_diverged()
        self.stepper.parallel.share_buffers()
        shares = self.ranks.gather(self.stream.state())
        cursors = {lane: cursor for share in shares for lane, cursor in share["cursors"].items()}
        before = self.run.checkpoint.state if self.run.checkpoint else {"step": 0, "samples": 0}
        state = {
            "step": self.step,
            "samples": before["samples"] + (self.step - before["step"]) * self.config.train.global_batch_size,
            "config": config_values(self.config),
            "stream": shares[0] | {"cursors": cursors},
            "metrics": figures,
        }
        self.run.checkpoints.save(self.stepper.tensors(), state)
        self.saved = self.step
