"""Which network faults may pass, and how long to wait for them."""

import email.utils
import http.client
import logging
import re
import socket
import ssl
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ..errors import DataError, redact
from .activity import wait

T = TypeVar("T")
log = logging.getLogger("triptych")
FIRST_WAIT, LONGEST_WAIT, _LONGEST_ASKED_WAIT = 0.25, 60, 3600
_RATE_LIMIT_PATIENCE = 660  # seconds: two of the Hub's windows of five minutes, and a margin


def with_retries(
    action: Callable[[], T], url: str, tries: int, progress: Callable[[], object] = lambda: 0,
    first_wait: float = FIRST_WAIT,
) -> T:  # fmt: skip
    """Retry what may pass. A missing or forbidden file raises FileNotFoundError or PermissionError at once."""
    failures, waited, reached = 0, 0.0, progress()
    while True:
        try:
            return action()
        except (FileNotFoundError, PermissionError, IsADirectoryError):
            raise
        except ImportError as error:
            raise DataError(f"{url} needs another package: {error}") from None
        except Exception as error:
            status, headers = _reply_of(error)
            _raise_if_lasting(error, status)
            if progress() != reached:
                failures, waited, reached = 0, 0.0, progress()
            failures += 1
            rate_limited = status == 429
            if failures >= tries and not (rate_limited and waited < _RATE_LIMIT_PATIENCE):
                raise DataError(
                    f"cannot read {url} after {failures} tries (data.limits.network_tries): {error}"
                ) from None
            asked = min(_asked_wait(headers, rate_limited), _LONGEST_ASKED_WAIT)
            seconds = max(asked, min(LONGEST_WAIT, first_wait * 2 ** (failures - 1)))
            log.warning("%s", redact(f"{url} : {error}; trying again in {seconds:.1f} s"))
            wait(seconds)
            waited += seconds


def _reply_of(error: Exception) -> tuple[int | None, Any]:
    """The status and headers, wherever this HTTP client keeps them."""
    reply: Any = getattr(error, "response", None)
    reply = error if reply is None else reply
    status = getattr(reply, "status_code", None) or getattr(reply, "status", None)
    return status if isinstance(status, int) else None, getattr(reply, "headers", None) or {}


def _raise_if_lasting(error: Exception, status: int | None) -> None:
    # Each storage client has exceptions of its own; Python's other built-in ones are bugs.
    is_bug = type(error).__module__ == "builtins" and not isinstance(error, OSError)
    if is_bug or isinstance(error, DataError):
        raise error
    cause = getattr(error, "reason", error)
    # A name server that does not answer gives another error than an unknown host.
    unknown_host = isinstance(cause, socket.gaierror) and cause.errno == socket.EAI_NONAME
    if unknown_host or isinstance(cause, ssl.SSLCertVerificationError | http.client.InvalidURL):
        raise FileNotFoundError(str(error)) from error
    if status is not None and 400 <= status < 500 and status not in (408, 425, 429):
        kind = PermissionError if status in (401, 403) else FileNotFoundError
        raise kind(f"the server answered {status}") from error


def _asked_wait(headers: Any, rate_limited: bool) -> float:
    """Seconds by `Retry-After`, or until the window ends by `RateLimit`, which the Hub sends with every reply."""
    if text := headers.get("Retry-After"):
        try:
            return float(text)
        except ValueError:
            if date := email.utils.parsedate_tz(text):
                return email.utils.mktime_tz(date) - time.time()
    window = re.search(r"\b(?:t|reset)=(\d+)", headers.get("RateLimit", ""))
    return int(window[1]) + 1 if window and rate_limited else 0  # the figure is rounded down
