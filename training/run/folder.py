"""One launch in a run folder: it takes the lock, finds where to continue, records itself and exports at the end."""

import dataclasses
import fcntl
import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from ..config import config_values
from ..errors import RunError
from ..optimizers import check_kind
from ..protocols import Model
from ..ranks import Ranks
from ..settings import RunConfig
from . import relaunch
from .checkpoints import Checkpoint
from .edits import Edit, find_edits, with_effect
from .export import check_destination, export
from .history import History, keep_export, read_history, record_finish, record_launch
from .launcher import agree_with_launcher
from .records import read_metrics, unused_path
from .saving import Checkpoints
from .trackers import tracker_names

log = logging.getLogger("triptych")


class Run:
    """One launch of a run. `checkpoint` is where it continues, or None. With `is_finished`, nothing is left to do."""

    def __init__(self, config: RunConfig) -> None:
        if config.train.steps is None and config.train.epochs is None:
            raise RunError("set train.steps or train.epochs")
        check_kind(config.optimizer)
        tracker_names(config.log)
        self.config = config
        self.folder = Path(config.output_dir).expanduser()
        self.ranks = Ranks()
        self.layout = agree_with_launcher(config.train, self.ranks.size)
        self._fresh_start = None if config.resume else {"init_from": config_values(config)["init_from"]}
        self._exports = True
        self._lock: IO[str] | None = None
        try:
            self._history, config.init_from = self.ranks.on_main(self._claim)
            config.resume = True  # starting anew happens once, so no record asks for it again
            self.checkpoints = Checkpoints(self.folder / "checkpoints", config.checkpoint, self.ranks)
            self.checkpoint: Checkpoint | None = self.checkpoints.newest()
            self.is_finished: bool = self.ranks.on_main(self._is_finished)
            self._edits: list[Edit] = [] if self.is_finished else self.ranks.on_main(self._check_edits)
        except BaseException:
            self.release()
            raise

    def stream_options(self) -> dict[str, Any]:
        """The keywords that place a `data.Stream` in this run, and at its checkpoint."""
        return {
            "seed": self.config.seed,
            "batch_size": self.config.train.micro_batch_size,
            "rank": self.ranks.rank,
            "world_size": self.ranks.size,
            "state": self.checkpoint.state["stream"] if self.checkpoint else None,
        }

    def begin(self, model: Model, steps: int) -> None:
        """All ranks call this once the weights are loaded. It checks the run's end, then records the launch."""
        self.ranks.on_main(lambda: self._check_length(steps))
        self._exports = model.exports
        if model.exports:
            self.ranks.on_main(lambda: check_destination(self.folder / "export"))
            model.check_export()
        elif self.ranks.is_main:
            task = type(model).__name__.removeprefix("FSDP")  # sharding renames the class
            log.warning("%s has no export method, so this run will end with its checkpoints", task)
        self.ranks.on_main(lambda: self._record(steps))

    def finish(self, build_model: Callable[[], Model]) -> None:
        """Let the other ranks go, and write `export/` from the last checkpoint through a fresh model on the CPU."""
        self.ranks.close()
        if self.is_finished or not self.ranks.is_main or not (checkpoint := self.checkpoints.last):
            return
        if self._exports:
            gc.collect()  # the trained model is held in reference cycles
            # The export's own options may be newer than the checkpoint.
            state = checkpoint.state | {"config": config_values(self.config)}
            export(build_model(), dataclasses.replace(checkpoint, state=state))
        record_finish(self.folder, checkpoint.state["step"], self._exports)

    @contextmanager
    def logging_skips(self) -> Iterator[None]:
        """The console shows the first few bad samples; `skipped.log` gets all of them."""
        skips = logging.getLogger("triptych.skipped")
        handler = logging.FileHandler(self.folder / "skipped.log", encoding="utf-8", delay=True, errors="replace")
        skips.setLevel(logging.DEBUG)
        skips.addHandler(handler)
        try:
            yield
        finally:
            skips.removeHandler(handler)
            handler.close()

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    # On the main rank

    def _claim(self) -> tuple[History, str | None]:
        """Lock the folder and, to start anew, move its run aside. Returns what it then holds, and `init_from`."""
        config = self.config
        self._take_lock()
        history = read_history(self.folder)
        recorded_start = (history.config or {}).get("init_from")
        if relaunch.repeats_its_fresh_start(config, history):
            log.warning(
                "resume=false has already started this run, with these very settings, so it is not started again. "
                "To start anew once more, rename or delete %s", self.folder,
            )  # fmt: skip
            return history, recorded_start
        has_weights = history.checkpoint_step is not None or history.export_step is not None
        if config.resume and has_weights:
            return history, config.init_from or recorded_start
        if config.init_from and not Path(config.init_from).expanduser().exists():
            raise RunError(f"init_from: {config.init_from} does not exist")
        if config.resume and relaunch.only_metrics_of_other_settings(config, history):
            log.warning("%s has no checkpoint to continue, and its metrics are of other settings", self.folder)
        elif config.resume or not history.holds_a_run:
            return history, config.init_from
        init_from = self._move_aside()
        return read_history(self.folder), init_from

    def _move_aside(self) -> str | None:
        """Returns `init_from`, which may have moved with the folder."""
        folder, init_from = self.folder.resolve(), self.config.init_from
        aside = unused_path(folder.parent, f"{folder.name}.old")
        if init_from and (start := Path(init_from).expanduser().resolve()).is_relative_to(folder):
            init_from = str(aside / start.relative_to(folder))
        folder.rename(aside)
        log.info("moved the earlier run to %s", aside)
        self.release()
        self._take_lock()
        return init_from

    def _take_lock(self) -> None:
        self.folder.resolve().mkdir(parents=True, exist_ok=True)
        self._lock = (self.folder / ".lock").open("a")
        try:
            # A POSIX lock dies with its process, and forked data workers do not inherit it.
            fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise RunError(
                f"another launch is running in {self.folder}: stop it or choose another output_dir. "
                "Processes of one run must be started by `accelerate launch` or torchrun"
            ) from None
        except OSError as error:
            log.warning("%s cannot be locked (%s), so a second launch would go unnoticed", self.folder, error)

    def _is_finished(self) -> bool:
        step = self.checkpoint.state["step"] if self.checkpoint else None
        return relaunch.is_finished(self.folder, self.config, self._history, step)

    def _check_edits(self) -> list[Edit]:
        if self.checkpoint is None:
            return []
        edits = find_edits(self.checkpoint.state["config"], self.config)
        relaunch.refuse_fixed_edits(self.folder, edits)
        return with_effect(edits, self.config)

    def _check_length(self, steps: int) -> None:
        """The length of a run in epochs is only known once its data is open."""
        if self.checkpoint is None or steps > (step := self.checkpoint.state["step"]):
            return
        rows = read_metrics(self.folder / "metrics.jsonl", step)
        validated = any(row["step"] == step and "val/loss" in row for row in rows)
        edits = [edit for edit in self._edits if validated or edit.section not in ("eval", "metrics")]
        relaunch.refuse_unusable_edits(self.folder, edits, step, steps)

    def _record(self, steps: int) -> None:
        history, step = self._history, self.checkpoint.state["step"] if self.checkpoint else 0
        if history.export_step is not None and history.export_step > step:
            keep_export(self.folder, history.export_step, step)
        if self.checkpoint is None and history.logged_step:
            log.warning("%s has no checkpoint, so it starts again at step 0", self.folder)
        if step and history.finished_step == step < steps:
            log.warning(
                "%s had finished, and now goes on from the end of its schedule for %d steps. If that was a trial, "
                "stop this launch and choose another output_dir", self.folder, step,
            )  # fmt: skip
        facts = {
            "step": step,
            "processes": self.ranks.size,
            "parallel": self.layout.parallel,
            "precision": self.layout.precision,
            "edits": [str(edit) for edit in self._edits],
            "fresh_start": history.fresh_start or self._fresh_start,
        }
        record_launch(self.folder, config_values(self.config), facts)
        for edit in self._edits:
            log.info("edited since the checkpoint: %s", edit)


@contextmanager
def start_run(config: RunConfig) -> Iterator[Run]:
    """Join the other processes, lock the run folder, find the checkpoint to continue and seed new weights."""
    run = Run(config)
    torch.manual_seed(config.seed)
    try:
        yield run
        run.ranks.close()
    finally:
        run.release()
