"""Ends a run in which no rank has made progress for `train.stall_seconds`, and says who waits for what.

Each process has a thread that looks once a tick. It counts ticks and not the clock, so a suspended job is no stall.
Downloads, indexing, waits for a rate limit and the writes of a checkpoint count as progress.
"""

import faulthandler
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from ..ranks import Ranks
from . import report
from .board import Board, Note

STALLED = 75  # the exit code, EX_TEMPFAIL, on which configs/accelerate/slurm.sh queues the job again
_INTERRUPT = signal.SIGURG  # nothing else uses it, and it is ignored by default
_WARM_UP_PATIENCE = 4  # times the limit, until a launch's first step has compiled and loaded what it needs
_SECONDS_TO_LEAVE_DATA = 120  # for an interrupted fetch to shut its workers down
_SECONDS_FOR_DATA_AFTER_A_SIGNAL = 5


class Interrupted(BaseException):
    """Ends a wait for data. It is no `Exception`, so that no reader takes it for a bad sample."""


class Watchdog:
    def __init__(self, ranks: Ranks, limit: int, activity: Callable[[], int], stop_requested: Callable[[], bool]):
        """`activity` gives a number that changes during slow work. A `limit` of 0 never sees a stall."""
        self.ranks, self.limit, self.activity, self.stop_requested = ranks, limit, activity, stop_requested
        self.tick = min(1.0, limit / 20) if limit else 1.0
        self.warming_up = True
        self._doing, self._in_fetch, self._interruptible = "starts", False, False
        self._progress = self._ticks = self._tick_of_progress = 0
        self._done, self._stack = threading.Event(), ExitStack()

    # The training thread

    def __enter__(self) -> Self:
        self.board = self._stack.enter_context(Board(self.ranks, self._note(waiting=0), self.tick))
        self._can_interrupt = threading.current_thread() is threading.main_thread()
        if self._can_interrupt:
            self._stack.callback(signal.signal, _INTERRUPT, signal.signal(_INTERRUPT, self._leave_fetch))
        self._stack.enter_context(report.stacks_on_request())
        thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        thread.start()
        self._stack.callback(faulthandler.cancel_dump_traceback_later)
        self._stack.callback(thread.join)
        self._stack.callback(self._done.set)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def now(self, doing: str) -> None:
        """What this rank does from here on, as in "runs step 7"."""
        self._doing = doing
        self.note_progress()

    def note_progress(self) -> None:
        self._progress += 1
        self._tick_of_progress = self._ticks

    @contextmanager
    def waiting_for_data(self, what: str) -> Iterator[None]:
        """Inside this, a stall or a signal raises `Interrupted`, since the last step is whole and can be saved."""
        self.now(f"waits for {what}")
        try:
            self._in_fetch = self._interruptible = True
            yield
        finally:
            self._in_fetch = self._interruptible = False

    def _leave_fetch(self, *_: object) -> None:
        if self._interruptible:
            self._interruptible = False  # once, so that the workers' shutdown is not cut short
            raise Interrupted

    # The watching thread

    def _watch(self) -> None:
        progress: list[object] = []
        quiet, allowance = 0.0, 0.0
        while not self._done.wait(self.tick):
            self._ticks += 1
            waiting = (self._ticks - self._tick_of_progress) * self.tick
            notes = self.board.exchange(self._note(waiting), read=waiting >= 3 * self.tick)
            if waiting >= _SECONDS_FOR_DATA_AFTER_A_SIGNAL and any(note.stopping for note in notes.values()):
                self._interrupt()
            if not self.limit:
                continue
            limit = self.limit * (_WARM_UP_PATIENCE if self.warming_up else 1)
            # Code that never lets go of the GIL stops this thread too. The stacks are then printed from C.
            faulthandler.dump_traceback_later(max(limit, 60), file=report.STDERR)
            earlier, progress = progress, [note.progress for note in notes.values()]
            quiet, allowance = (quiet + self.tick, allowance) if progress == earlier else (0.0, 0.0)
            if quiet < limit + allowance:
                continue
            silent = self.board.silent_for(limit / 2)
            can_save = not allowance and not silent and any(note.in_fetch for note in notes.values())
            report.print_stall(self.ranks.rank, quiet, notes, silent, can_save)
            if not can_save:
                report.kill_workers()
                os._exit(STALLED)
            allowance = _SECONDS_TO_LEAVE_DATA
            self._interrupt()

    def _note(self, waiting: float) -> Note:
        may_stall = 0 < self.limit / 2 <= waiting  # the frames of a thread that gets on are left alone
        return Note(
            tick=self._ticks,
            progress=self._progress + self.activity(),
            doing=self._doing,
            where=report.place_of_main_thread() if may_stall else "",
            in_fetch=self._in_fetch,
            stopping=self.stop_requested(),
        )

    def _interrupt(self) -> None:
        if self._interruptible and self._can_interrupt:
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
