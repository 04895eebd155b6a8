"""A remote file that survives a bad network: it waits, reconnects and goes on from the byte where it stopped."""

import base64
import email.utils
import http.client
import io
import logging
import socket
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from typing import Any, TypeVar

import fsspec

from ..errors import DataError, redact

T = TypeVar("T")
log = logging.getLogger("triptych")
_READ_THROUGH = 1 << 20  # a shorter jump ahead is cheaper to read than to request
_TIMEOUT, _FIRST_WAIT, _LONGEST_WAIT = 60, 0.25, 60


def with_retries(action: Callable[[], T], url: str, tries: int, progress: Callable[[], object] = lambda: 0) -> T:
    """Retry what may pass. A missing or forbidden file raises FileNotFoundError or PermissionError at once."""
    failures, reached = 0, progress()
    while True:
        try:
            return action()
        except (FileNotFoundError, PermissionError, IsADirectoryError):
            raise
        except ImportError as error:
            raise DataError(f"{url} needs another package: {error}") from None
        except Exception as error:
            # Each storage client has exceptions of its own; Python's other built-in ones are bugs.
            if isinstance(error, DataError) or (
                type(error).__module__ == "builtins" and not isinstance(error, OSError)
            ):
                raise
            if _never_passes(error):
                raise FileNotFoundError(str(error)) from error
            reply: Any = getattr(error, "response", None)
            reply = error if reply is None else reply
            status = getattr(reply, "status_code", None) or getattr(reply, "status", None)
            if isinstance(status, int) and 400 <= status < 500 and status not in (408, 425, 429):
                kind = PermissionError if status in (401, 403) else FileNotFoundError
                raise kind(f"the server answered {status}") from error
            failures, reached = (failures + 1 if progress() == reached else 1), progress()
            if failures >= tries:
                raise DataError(f"cannot read {url} after {tries} tries (data.limits.network_tries): {error}") from None
            wait = max(_retry_after(reply), min(_LONGEST_WAIT, _FIRST_WAIT * 2 ** (failures - 1)))
            log.warning(redact(f"{url} : {error}; trying again in {wait:.1f} s"))
            time.sleep(wait)


def _never_passes(error: Exception) -> bool:
    """An unknown host, a bad certificate or a malformed URL. A name server that does not answer is another error."""
    cause = getattr(error, "reason", error)
    unknown_host = isinstance(cause, socket.gaierror) and cause.errno == socket.EAI_NONAME
    return unknown_host or isinstance(cause, ssl.SSLCertVerificationError | http.client.InvalidURL)


def _retry_after(reply: Any) -> float:
    text = (getattr(reply, "headers", None) or {}).get("Retry-After", "0")
    try:
        return min(3600, float(text))
    except ValueError:
        date = email.utils.parsedate_tz(text)
        return min(3600, email.utils.mktime_tz(date) - time.time()) if date else 0


class RemoteFile(io.RawIOBase):
    """Seekable and read-only. A server without Range is read again from its start."""

    def __init__(self, url: str, tries: int) -> None:
        self.url, self.tries = url, tries
        self._position = 0
        self._size: int | None = None
        self._stream: Any = None
        self._stream_position = 0
        with_retries(self._connect, url, tries)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self._size is None:
            self.read(_READ_THROUGH)
        self._position = offset + (0, self._position, self._size or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        chunk = with_retries(lambda: self._read(len(buffer)), self.url, self.tries, self.tell)
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _disconnect(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close()

    def _read(self, count: int) -> bytes:
        if self._size is not None and self._position >= self._size:
            return b""
        try:
            if self._stream is None or not 0 <= self._position - self._stream_position <= _READ_THROUGH:
                self._connect()
            while True:
                gap = self._position - self._stream_position
                chunk = self._stream.read(min(gap, _READ_THROUGH) or count)
                self._stream_position += len(chunk)
                if not chunk and self._size is not None:
                    raise ConnectionError(f"the connection closed at byte {self._stream_position} of {self._size}")
                if not chunk:
                    self._size = self._stream_position
                if not chunk or not gap:
                    return chunk
        except Exception:
            self._disconnect()
            raise

    def _connect(self) -> None:
        self._disconnect()
        try:
            parts = urllib.parse.urlsplit(self.url)
            if parts.scheme not in ("http", "https"):
                fsspec.get_filesystem_class(parts.scheme)
        except ValueError as error:
            raise FileNotFoundError(f"it is not a URL that can be opened: {error}") from None
        if parts.scheme not in ("http", "https"):
            # fsspec's own HTTP client is left out because it loses a cut body and needs Range to seek.
            system, path = fsspec.url_to_fs(self.url)
            self._size = system.size(path)
            self._stream = system.open(path, "rb")
            self._stream_position = self._stream.seek(self._position)
            return
        plain = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=urllib.parse.quote(parts.path, "/%:@+=,;"))
        request = urllib.request.Request(
            plain.geturl(), headers={"Range": f"bytes={self._position}-"} if self._position else {}
        )
        if parts.username:
            secret = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
            request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(secret.encode()).decode()}")
        self._stream = urllib.request.urlopen(request, timeout=_TIMEOUT)
        self._stream_position = self._position if self._stream.status == 206 else 0
        if (length := self._stream.headers.get("Content-Length")) is not None:
            self._size = self._stream_position + int(length)
