"""Small answers from servers (listings, sizes, revisions), which one process of a launch fetches for all.

They can change between launches, so the leading process of each machine always asks again. The others take an answer
that is at most `_RECENT` seconds older than their own start, and ask only if there is none.
"""

import hashlib
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .activity import note_activity

_RECENT = 120
_open: list[tuple[Path, float]] = []  # the folder of answers, and the time of the oldest one that counts


@contextmanager
def sharing(folder: Path, leads: bool) -> Iterator[None]:
    _open.append((folder, time.time() - (0 if leads else _RECENT)))
    try:
        yield
    finally:
        _open.pop()


def shared(question: object, fetch: Callable[[], Any], lasting: bool = False) -> Any:
    """What `fetch` returns, as JSON values. A `lasting` answer cannot change, so later launches use it too."""
    if not _open:
        return json.loads(json.dumps(fetch()))
    folder, oldest = _open[-1]
    path = folder / f"answer-{digest(question)}"
    with locked(path):
        try:
            stored = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):  # a kill can leave half a file
            stored = None
        if stored is not None and (lasting or stored["time"] >= oldest):
            return stored["answer"]
        text = json.dumps({"answer": fetch(), "time": time.time()})
        path.write_text(text)
        return json.loads(text)["answer"]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waiting for another process's work counts as activity. If that work stalls, its own watchdog says so."""
    lock = FileLock(f"{path}.lock")
    while not lock.is_locked:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            note_activity()
    try:
        yield
    finally:
        lock.release()


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]
