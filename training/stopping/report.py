"""What a stalled process prints. It writes straight to the descriptor, since a stuck thread may hold the log's lock."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from .board import Note

STDERR = 2
_PRINT_STACKS = signal.SIGUSR2


@contextmanager
def stacks_on_request() -> Iterator[None]:
    """On SIGUSR2 this process prints its stacks and goes on. The data workers that it forks inherit that."""
    faulthandler.register(_PRINT_STACKS, file=STDERR)
    try:
        yield
    finally:
        faulthandler.unregister(_PRINT_STACKS)


def place_of_main_thread() -> str:
    collects = gc.isenabled()
    gc.disable()  # Python 3.11 can deadlock if it collects garbage inside `_current_frames`
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if collects:
        gc.enable()
    return f"{frame.f_code.co_name} ({frame.f_code.co_filename}:{frame.f_lineno})" if frame else ""


def print_stall(own_rank: int, seconds: float, notes: dict[int, Note], silent: set[int], can_save: bool) -> None:
    alike = defaultdict(list)
    for rank, note in sorted(notes.items()):
        if rank in silent:
            alike[f"gives no sign of life: it is frozen, dead or cut off. When last heard of: {note.doing}"].append(
                rank
            )
        else:
            alike[f"{note.doing}, in {note.where}"].append(rank)
    outcome = "The last whole step is saved first" if can_save else "Nothing can be saved now"
    _print(
        f"\nerror: the run has stalled, with no progress for {seconds:.0f} s.",
        *(f"  rank {', '.join(map(str, ranks))} {state}" for state, ranks in alike.items()),
        f"{outcome}. The same command continues from the newest checkpoint. "
        "If this is only slow, raise train.stall_seconds.",
        f"The stacks of rank {own_rank}:",
    )
    faulthandler.dump_traceback(STDERR)
    if notes[own_rank].in_fetch:
        _print_stacks_of_workers(own_rank)


def kill_workers() -> None:
    """One that is frozen would not notice that its parent has gone."""
    for worker in _workers():
        with suppress(psutil.Error):
            worker.kill()


def _print_stacks_of_workers(rank: int) -> None:
    for worker in _workers():
        with suppress(psutil.Error):
            _print(f"Data worker {worker.pid} of rank {rank} is {worker.status()}:")
            if multiprocessing.get_start_method() == "fork":
                worker.send_signal(_PRINT_STACKS)
                time.sleep(0.2)  # one at a time, or their lines would mix


def _workers() -> list[psutil.Process]:
    workers = []
    for child in multiprocessing.active_children():
        with suppress(psutil.Error):
            worker = psutil.Process(child.pid)
            workers += [worker, *worker.children(recursive=True)]
    return workers


def _print(*lines: str) -> None:
    with suppress(OSError):  # a full disk must not keep the process from exiting
        os.write(STDERR, "\n".join([*lines, ""]).encode(errors="backslashreplace"))
