"""Writes checkpoints: whole or absent, and pruned only after the next one is in place.

Training waits only while the state is copied to host memory. A thread then writes the copy into `saving/`, and the
folder gets its real name once every rank's files are on the disk. One save is in flight at a time.
"""

import logging
import os
import shutil
import threading
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import RunError
from ..ranks import Ranks
from .checkpoints import FORMAT, Checkpoint, damage, list_checkpoints, read_state, write_state
from .settings import CheckpointConfig
from .tensors import Tensors, copy_to_host, save_tensors, share_of

log = logging.getLogger("triptych")
Spared = Callable[[], Collection[Path]]  # the checkpoints that stay beside the newest ones


class Checkpoints:
    """The `checkpoints/` folder of a run. Every method is called by all ranks."""

    def __init__(self, folder: Path, config: CheckpointConfig, ranks: Ranks) -> None:
        self.folder, self.config, self.ranks = folder, config, ranks
        self.last: Checkpoint | None = None  # the one that this launch last checked or wrote
        self.failure: Exception | None = None  # of the save in flight, which `wait` raises
        self.writes = 0  # grows while a save makes progress
        self._thread: threading.Thread | None = None
        self._host_copy: Tensors = {}

    def newest(self) -> Checkpoint | None:
        paths = self.ranks.on_main(lambda: list_checkpoints(self.folder))
        damaged: list[Path] = []
        for path in reversed(paths):
            problem = next(filter(None, self.ranks.gather(damage(path, self.ranks.rank, self.ranks.size))), None)
            if not problem:
                self.ranks.on_main(lambda: _set_aside(damaged))
                self.last = Checkpoint(path, read_state(path))
                return self.last
            damaged.append(path)
            if self.ranks.is_main:
                log.warning("checkpoint %s is damaged (%s); trying the one before", path, problem)
        if paths:
            raise RunError(
                f"every checkpoint in {self.folder} is damaged; resume=false moves the run aside and starts anew"
            )
        return None

    def save(self, tensors: Tensors, state: dict[str, Any], spared: Spared = tuple, blocking: bool = False) -> None:
        """Once this returns, the tensors may change. The checkpoint is in place once `wait` has returned."""
        self.wait()
        mine = share_of(tensors, self.ranks.rank, self.ranks.size)
        if blocking or not self.config.background:
            self._write(mine, state, spared, self.ranks)
            return
        self._host_copy = copy_to_host(mine, self._host_copy)
        arguments = (self._host_copy, state, spared, self._ranks_of_thread)
        self._thread = threading.Thread(target=self._write_or_fail, args=arguments, name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Until the save in flight, if there is one, is in place."""
        self._join()
        if failure := self.failure:
            self.failure = None
            raise failure

    def close(self) -> None:
        """On the way out, also after an error: let the save in flight end, and free its host copy."""
        self._join()
        self._host_copy = {}
        if self.failure:
            log.warning("%s", self.failure)

    def add_metrics(self, checkpoint: Checkpoint, metrics: dict[str, Any], config: dict[str, Any]) -> None:
        """For a checkpoint that was saved before its step was validated. `config` may have been edited since."""
        state = checkpoint.state | {"metrics": metrics, "config_of_metrics": config}
        self.ranks.on_main(lambda: write_state(checkpoint.path, state))
        self.last = Checkpoint(checkpoint.path, state)

    @cached_property
    def _ranks_of_thread(self) -> Ranks:
        return self.ranks.for_another_thread()

    def _join(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None

    def _write_or_fail(self, *arguments: Any) -> None:
        try:
            self._write(*arguments)
        except Exception as error:  # the training thread raises it
            self.failure = error

    def _write(self, tensors: Tensors, state: dict[str, Any], spared: Spared, ranks: Ranks) -> None:
        partial, final = self.folder / "saving", self.folder / f"step_{state['step']:08d}"
        try:
            ranks.on_main(lambda: shutil.rmtree(partial, ignore_errors=True))
            checksums = ranks.gather(save_tensors(tensors, partial, ranks.host, self._count_write))
            files = {name: crc for share in checksums for name, crc in share.items()}
            state = {"format": FORMAT, **state, "files": files}
            ranks.on_main(lambda: _commit(partial, final, state))
        except (OSError, RunError) as error:
            if ranks.is_main:
                shutil.rmtree(partial, ignore_errors=True)
            ranks.gather(None)  # a launcher ends all ranks once one has exited
            raise RunError(f"could not save {final}: {error}. Earlier checkpoints are untouched") from None
        self.last = Checkpoint(final, state)
        ranks.on_main(lambda: self._prune(spared()))

    def _count_write(self) -> None:
        self.writes += 1

    def _prune(self, spared: Collection[Path]) -> None:
        trash = self.folder / "deleting"
        for path in list_checkpoints(self.folder)[: -self.config.keep]:
            if path not in spared:
                shutil.rmtree(trash, ignore_errors=True)
                shutil.rmtree(path.rename(trash))  # renamed first, so a kill leaves no half under a real name


def _commit(partial: Path, final: Path, state: dict[str, Any]) -> None:
    write_state(partial, state)
    _sync_folder(partial)
    partial.rename(final)
    _sync_folder(final.parent)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _set_aside(damaged: list[Path]) -> None:
    for path in damaged:
        aside = path.with_name(f"damaged_{path.name}")
        shutil.rmtree(aside, ignore_errors=True)
        path.rename(aside)
