"""Errors that a user can mend are printed as one message; all others keep their traceback."""

import faulthandler
import io
import logging
import os
import sys
import threading
from collections.abc import Callable

from tqdm import tqdm


class RunError(ValueError):
    """A config, launch or run folder that cannot be used."""

    user_facing = True


def command(main: Callable[[], None]) -> None:
    """Run a script's `main`. Any package marks its errors for this with `user_facing = True`."""
    log = logging.getLogger("triptych")
    if not log.handlers:
        log.addHandler(_AboveTheBar(logging.INFO))
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
    log.propagate = False
    tqdm.set_lock(threading.RLock())  # its default lock is shared with forked workers, which may be killed
    if not sys.stderr.isatty():  # the libraries' loading bars would litter a log file
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a caption may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if not faulthandler.is_enabled():  # a crash in native code would print nothing
        faulthandler.enable(file=2)
    try:
        main()
    except Exception as error:
        if not getattr(error, "user_facing", False):
            raise
        sys.exit(f"error: {error}")


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)
