"""The ranks meet after each fetch of data. If one has a reason to stop, all stop there, where the state is whole."""

import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NoReturn, Self

from ..errors import RunError
from ..protocols import Batch, Stream
from ..ranks import StopRequest
from ..run.folder import Run
from .watchdog import STALLED, Interrupted, Watchdog

log = logging.getLogger("triptych")


class Halt(Exception):
    """Raised on all ranks together: after a signal, or for the `error` that a rank met while fetching data."""

    def __init__(self, signal_number: int = 0, error: BaseException | None = None) -> None:
        self.signal_number, self.error = signal_number, error

    def end_process(self, step: int) -> NoReturn:
        if self.signal_number:
            log.info(
                "stopped by %s at step %d; the same command continues", signal.Signals(self.signal_number).name, step
            )
            sys.exit(128 + self.signal_number)
        if step:
            log.info("step %d is saved, and the same command continues from it", step)
        if isinstance(self.error, Interrupted):
            sys.exit(STALLED)
        raise self.error or self


class Halts:
    def __init__(self, run: Run, stream: Stream) -> None:
        self.ranks, self.checkpoints = run.ranks, run.checkpoints
        self.request = StopRequest()
        self.watchdog = Watchdog(
            run.ranks,
            run.config.train.stall_seconds,
            activity=lambda: stream.activity() + run.checkpoints.writes,
            stop_requested=lambda: bool(self.request.signal_number()),
        )
        self.waited = 0.0  # seconds that this rank's last fetch took
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(self.request)
        self._stack.enter_context(self.watchdog)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def fetch(self, batches: Iterator[Batch], count: int, what: str) -> list[Batch]:
        """Up to `count` batches, fewer only at the end of `batches`. All ranks call this."""
        started = time.perf_counter()
        fetched: list[Batch] = []
        error: BaseException | None = None
        try:
            with self.watchdog.waiting_for_data(what):
                while len(fetched) < count and not self.request.signal_number() and (batch := next(batches, None)):
                    fetched.append(batch)
                    self.watchdog.note_progress()
        except (Exception, Interrupted) as caught:  # raised again once the last whole step is saved
            error = caught
        _ignore_dying_workers()
        self.waited = time.perf_counter() - started
        self.meet(error)
        return fetched

    def meet(self, error: BaseException | None = None) -> None:
        """Raises `Halt` if any rank has a reason to stop, and the error of a background save that failed."""
        self.watchdog.now("waits for the other ranks")
        number = self.request.signal_number()
        reasons = [number == signal.SIGTERM, number == signal.SIGINT, error is not None, bool(self.checkpoints.failure)]
        terminated, interrupted, fetch_failed, save_failed = self.ranks.sum([float(reason) for reason in reasons])
        if save_failed:
            self.checkpoints.wait()
        if terminated or interrupted:
            raise Halt(signal.SIGTERM if terminated else signal.SIGINT)
        if fetch_failed:
            first = next(filter(None, self.ranks.gather(self._for_other_ranks(error))))
            raise Halt(error=error or first)

    def _for_other_ranks(self, error: BaseException | None) -> BaseException | None:
        if error is None or isinstance(error, Interrupted):
            return error
        message = str(error) if getattr(error, "user_facing", False) else repr(error)
        return RunError(f"on rank {self.ranks.rank}: {message}")


def _ignore_dying_workers() -> None:
    """PyTorch's SIGCHLD handler would raise in the middle of a step. Without it the next fetch fails, and saves."""
    is_pytorch_s = getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch.")
    if is_pytorch_s and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
