"""A sign of life from slow work, so that a watchdog can tell a download, an index or a deliberate wait from a stall."""

import mmap
import time

_last = mmap.mmap(-1, 8)  # shared with every process that is forked from this one


def note_activity() -> None:
    _last[:] = time.monotonic_ns().to_bytes(8, "little")


def activity() -> int:
    """A number that changes while this process or its workers fetch, index or wait on purpose."""
    return int.from_bytes(_last[:], "little")


def wait(seconds: float) -> None:
    while seconds > 0:
        time.sleep(min(seconds, 1))
        seconds -= 1
        note_activity()
