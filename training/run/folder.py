"""A run folder: who holds it, whether this launch may continue it, and what each launch records."""

import fcntl
import gc
import json
import logging
import platform
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import IO, Any

import torch
import yaml

from ..config import build_config, changes, config_values
from ..errors import RunError
from ..protocols import Model
from ..ranks import Ranks
from ..settings import RunConfig
from .checkpoints import Checkpoint, Checkpoints, find_checkpoint
from .export import check_destination, export
from .launcher import agree_with_launcher
from .records import write_atomically

log = logging.getLogger("triptych")
_EDITABLE = ("train.", "optimizer.", "checkpoint.", "eval.", "log.", "metrics.", "resume:", "output_dir:", "init_from:")
_LIBRARIES = ("torch", "torchvision", "transformers", "accelerate", "datasets", "peft", "pyarrow", "pillow", "av")


class Run:
    """One launch of a run. `checkpoint` is where it continues, or None."""

    def __init__(self, config: RunConfig) -> None:
        if config.train.steps is None and config.train.epochs is None:
            raise RunError("set train.steps or train.epochs")
        if config.init_from and not Path(config.init_from).expanduser().exists() and not _has_checkpoints(config):
            raise RunError(f"init_from: {config.init_from} does not exist")
        self.config = config
        self.folder = Path(config.output_dir).expanduser()
        self.ranks = Ranks()
        self.layout = agree_with_launcher(config.train, self.ranks.size)
        self.is_finished = False
        self._exports = True
        self._lock: IO[str] | None = None
        self.ranks.on_main(self._claim)
        self.checkpoints = Checkpoints(self.folder / "checkpoints", config.checkpoint, self.ranks)
        try:
            self.checkpoint: Checkpoint | None = self.checkpoints.newest()
            self._edits = self._check_edits()
        except RunError:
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
        """All ranks call this once the weights are loaded. It checks the export, then records the launch."""
        self._exports = model.exports
        if model.exports:
            self.ranks.on_main(lambda: check_destination(self.folder / "export"))
            model.check_export()
        elif self.ranks.is_main:
            log.warning("%s has no export method, so this run will end with its checkpoints", type(model).__name__)
        self.ranks.on_main(self.record_launch)

    def finish(self, build_model: Callable[[], Model]) -> None:
        """Let the other ranks go, and write `export/` from the last checkpoint through a fresh model on the CPU."""
        self.ranks.close()
        if self.ranks.is_main and self._exports and (checkpoint := find_checkpoint(self.folder)):
            gc.collect()  # the trained model is held in reference cycles
            export(build_model(), checkpoint)

    def record_launch(self) -> None:
        """Write `config.yaml` and a line of `launches.jsonl`, once this launch is known to be sound."""
        write_atomically(
            self.folder / "config.yaml", yaml.safe_dump(config_values(self.config), sort_keys=False, allow_unicode=True)
        )
        launch = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "step": self.checkpoint.state["step"] if self.checkpoint else 0,
            "processes": self.ranks.size,
            "parallel": self.layout.parallel,
            "precision": self.layout.precision,
            "edits": self._edits,
            "commit": _commit(),
            "versions": {"python": platform.python_version(), **{name: metadata.version(name) for name in _LIBRARIES}},
        }
        with (self.folder / "launches.jsonl").open("a") as file:
            file.write(json.dumps(launch) + "\n")
        for edit in self._edits:
            log.info("edited since the checkpoint: %s", edit)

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

    def _claim(self) -> None:
        self._take_lock()
        if not self.config.resume and (self.folder / "launches.jsonl").exists():
            number = 1
            while (aside := Path(f"{self.folder.resolve()}.old{number}")).exists():
                number += 1
            start = self.config.init_from and Path(self.config.init_from).expanduser().resolve()
            if start and start.is_relative_to(self.folder.resolve()):
                self.config.init_from = str(aside / start.relative_to(self.folder.resolve()))
            self.folder.resolve().rename(aside)
            log.info("moved the earlier run to %s", aside)
            self.release()
            self._take_lock()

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

    def _check_edits(self) -> list[str]:
        self.config.init_from = self.ranks.gather(self.config.init_from)[0]
        if self.checkpoint is None:
            return []
        stored, schema = self.checkpoint.state["config"], type(self.config)
        if stored["task"] != self.config.task:
            found = [(f"task: {stored['task']} -> {self.config.task}", False)]
        else:
            pairs = changes(build_config(schema, stored), build_config(schema, config_values(self.config)))
            found = [(text, editable or text.startswith(_EDITABLE)) for text, editable in pairs]
        refused = [text for text, allowed in found if not allowed]
        if refused:
            raise RunError(
                f"cannot resume {self.folder}, because these settings changed:\n  " + "\n  ".join(refused) + "\n"
                "Undo the edits, choose another output_dir, or pass resume=false to move the old run aside."
            )
        return [text for text, _ in found if not text.startswith(("resume:", "output_dir:"))]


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


def _has_checkpoints(config: RunConfig) -> bool:
    return config.resume and any(Path(config.output_dir).expanduser().glob("checkpoints/step_*"))


def _commit() -> str | None:
    """The clone's commit, or the one that pip installed from."""
    tree = Path(__file__).resolve().parents[2]
    try:
        if (tree / ".git").exists():
            describe = ["git", "-C", str(tree), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(describe, capture_output=True, text=True, check=False).stdout.strip() or None
        origin = json.loads(metadata.distribution("triptych").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    except (OSError, metadata.PackageNotFoundError):
        return None
