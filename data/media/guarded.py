"""Runs a call in a helper process that can be killed.

A thread cannot stop a decoder that is stuck, or survive one that crashes.
"""

import faulthandler
import gc
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import BadSample, DataError

T = TypeVar("T")
_helpers: dict[tuple[int, int], tuple[int, Any]] = {}  # one for each process and thread, kept between calls
_forking: dict[int, threading.Lock] = {}  # one for each process, since a fork may inherit a lock that is held


def call_guarded(function: Callable[..., T], arguments: tuple[Any, ...], seconds: float) -> T:
    """Raises TimeoutError at the limit, and ChildProcessError if the helper dies."""
    owner = (os.getpid(), threading.get_ident())
    pid, pipe = _helpers.pop(owner) if owner in _helpers else _fork()
    try:
        pipe.send((function, arguments, seconds, os.getcwd()))
        if not pipe.poll(seconds):
            raise TimeoutError
        failed, outcome = pipe.recv()
    except BaseException as error:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        pipe.close()
        if isinstance(error, EOFError | ConnectionError):
            raise ChildProcessError from None
        raise
    _helpers[owner] = pid, pipe
    if failed:
        raise outcome
    return outcome


def _fork() -> tuple[int, Any]:
    # `multiprocessing` refuses children to a DataLoader worker.
    parent = os.getpid()
    # One at a time: if another thread's helper inherited `theirs`, this one's crash would not close the pipe.
    with _forking.setdefault(parent, threading.Lock()):
        ours, theirs = multiprocessing.Pipe()
        if pid := os.fork():
            theirs.close()
            return pid, ours
    try:
        ours.close()
        gc.freeze()  # what came from the parent, GPU tensors included, must never be freed here
        faulthandler.disable()  # a crash here is a bad sample, and the parent reports it as one
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        while True:
            while not theirs.poll(1):  # later forks hold `ours` too, so the parent's end may not close the pipe
                if os.getppid() != parent:
                    os._exit(0)
            function, arguments, seconds, folder = theirs.recv()
            os.chdir(folder)  # the parent may have moved since the fork, and a path may be relative
            signal.setitimer(signal.ITIMER_REAL, seconds + 5)  # in case the parent dies while this is stuck
            try:
                answer = False, function(*arguments)
            except (BadSample, DataError) as error:
                answer = True, error
            except Exception:
                answer = True, RuntimeError(f"in the decoding process:\n{traceback.format_exc()}")
            signal.setitimer(signal.ITIMER_REAL, 0)
            theirs.send(answer)
    finally:
        os._exit(0)
