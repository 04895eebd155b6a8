"""A remote file that survives a bad network: it waits, reconnects and goes on from the byte where it stopped."""

import base64
import functools
import io
import re
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass
from typing import Any

import fsspec

from .activity import note_activity
from .retries import FIRST_WAIT as _FIRST_WAIT
from .retries import with_retries

_READ_THROUGH = 1 << 20  # a shorter jump ahead is cheaper to read than to request
_SMALLEST_REQUEST, _FSSPEC_REQUEST = 1 << 16, 16 << 20
_TIMEOUT = 60
_HUB_FILE = re.compile(
    r"hf://(?:(?P<kind>dataset|space)s/)?(?!buckets/)(?P<repo>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?/(?P<file>.+)"
)


@dataclass
class Known:
    """What earlier replies said of a data file. A reply that contradicts it is a fault, which may pass."""

    size: int | None = None
    etag: str | None = None


class RemoteFile(io.RawIOBase):
    """Seekable and read-only. One request serves all reads in order, up to `stop` if the caller expects to end there.

    With `known` it is a data file, so a web page in its place is a fault too. A server without Range is read again
    from its start.
    """

    def __init__(
        self, url: str, tries: int, start: int = 0, stop: int | None = None, known: Known | None = None
    ) -> None:
        self.url, self.tries, self.known, self._is_data = url, tries, known or Known(), known is not None
        self._start, self._stop, self._position = start, stop, start
        self._body: Any = None
        self._body_position = 0
        self._body_end: int | None = None
        self._unconfirmed_end: int | None = None
        with_retries(self._connect, url, tries, first_wait=_FIRST_WAIT)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self.known.size is None:
            self.read(_READ_THROUGH)
        self._position = offset + (0, self._position, self.known.size or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        chunk = with_retries(lambda: self._read(len(buffer)), self.url, self.tries, self.tell, _FIRST_WAIT)
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _disconnect(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            body.close()

    def _read(self, count: int) -> bytes:
        try:
            while self.known.size is None or self._position < self.known.size:
                if not self._body_reaches_position():
                    self._connect()
                while self._body is not None:
                    gap = self._position - self._body_position
                    chunk = self._body.read(min(gap, _READ_THROUGH) or count)
                    note_activity()
                    self._body_position += len(chunk)
                    if not chunk:
                        self._body_ended()
                    elif not gap:
                        return chunk
        except Exception:
            self._disconnect()
            raise
        return b""

    def _body_reaches_position(self) -> bool:
        if self._body is None or (self._body_end is not None and self._position >= self._body_end):
            return False
        return 0 <= self._position - self._body_position <= _READ_THROUGH

    def _body_ended(self) -> None:
        """A body with no stated length may have been cut, so a data file ends only where a second request agrees."""
        reached = self._body_position
        self._disconnect()
        if reached == self.known.size:
            return
        if (expected := self._body_end or self.known.size) is not None:
            raise ConnectionError(f"the connection closed at byte {reached} of {expected}")
        if reached == self._unconfirmed_end or not self._is_data:
            self.known.size = reached
        self._unconfirmed_end = reached

    def _request_end(self) -> int | None:
        """Past `stop`, each request is for half of what was read so far, so that little is fetched in vain."""
        if self._stop is not None and self._position >= self._stop:
            self._stop = self._position + max(_SMALLEST_REQUEST, (self._position - self._start) // 2)
        return self._stop

    def _connect(self) -> None:
        self._disconnect()
        try:
            scheme = urllib.parse.urlsplit(self.url).scheme
            if scheme not in ("http", "https"):
                fsspec.get_filesystem_class(scheme)
        except ValueError as error:
            raise FileNotFoundError(f"it is not a URL that can be opened: {error}") from None
        try:
            # fsspec's own HTTP and Hub clients lose a cut body, need Range to seek, and make a request every 5 MiB.
            if scheme in ("http", "https") or _HUB_FILE.fullmatch(self.url):
                self._connect_by_http()
            else:
                self._connect_by_fsspec()
        except Exception:
            self._disconnect()
            raise

    def _connect_by_fsspec(self) -> None:
        system, path = fsspec.url_to_fs(self.url)
        if self.known.size is None:
            self.known.size = system.size(path)
        end = min(self._request_end() or self.known.size, self._position + _FSSPEC_REQUEST, self.known.size)
        if self._position < end:
            self._body = io.BytesIO(system.cat_file(path, self._position, end))
            self._body_position, self._body_end = self._position, end

    def _connect_by_http(self) -> None:
        request, end = _request_for(self.url), self._request_end()
        if self._position or end:
            request.add_header("Range", f"bytes={self._position}-{end - 1 if end else ''}")
        try:
            self._body = _opener().open(request, timeout=_TIMEOUT)
        except urllib.error.HTTPError as error:
            if error.status != 416:
                raise
            total = error.headers.get("Content-Range", "").rpartition("/")[2]
            self._check_size(int(total) if total.isdigit() else self._position)  # the file ends before the position
            if self._position < (self.known.size or 0):
                raise ConnectionError("the server refused a range inside the file") from None
            return
        headers = self._body.headers
        length = int(headers["Content-Length"]) if "Content-Length" in headers else None
        first, size = 0, length
        if self._body.status == 206:
            stated = re.fullmatch(r"bytes (\d+)-(-?\d+)/(\d+|\*)", headers.get("Content-Range", ""))
            if not stated or int(stated[1]) > self._position:
                raise ConnectionError("the server sent another part of the file than was asked for")
            first, size = int(stated[1]), None if stated[3] == "*" else int(stated[3])
            length = int(stated[2]) + 1 - first
        if self._is_data:
            self._check_identity(headers, first)
        self._check_size(size)
        self._body_position, self._body_end = first, None if length is None else first + length

    def _check_size(self, size: int | None) -> None:
        if size is not None and self.known.size not in (None, size):
            raise ConnectionError(
                f"the server sent a file of {size} bytes in place of {self.known.size}. "
                "If the file was replaced, its folder's index must be too"
            )
        if size is not None:
            self.known.size = size

    def _check_identity(self, headers: Any, first: int) -> None:
        # Some servers call every file HTML, so the content decides.
        opening = self._body.peek(64)[:64].lstrip().lower() if first == 0 else b""
        called_html = headers.get_content_type() == "text/html"
        if opening.startswith((b"<!doctype", b"<html")) or (called_html and opening.startswith(b"<")):
            raise ConnectionError("the server sent a web page in place of the file")
        etag = None if is_pinned(self.url) else headers.get("ETag", "").removeprefix("W/")
        if etag and self.known.etag not in (None, etag):
            raise ConnectionError("the server sent another version of the file (its ETag changed)")
        self.known.etag = etag or self.known.etag


def is_pinned(url: str) -> bool:
    """A Hub file at a commit, which can never change."""
    return re.match(r"hf://[^@]+@[0-9a-f]{40}/", url) is not None


def _request_for(url: str) -> urllib.request.Request:
    if on_hub := _HUB_FILE.fullmatch(url):
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        revision = urllib.parse.unquote(on_hub["revision"] or "main")
        url = hf_hub_url(on_hub["repo"], on_hub["file"], repo_type=on_hub["kind"], revision=revision)
        request = urllib.request.Request(url)
        for name, value in build_hf_headers().items():
            request.add_unredirected_header(name, value)
        return request
    parts = urllib.parse.urlsplit(url)
    plain = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=urllib.parse.quote(parts.path, "/%:@+=,;"))
    request = urllib.request.Request(plain.geturl())
    if parts.username:
        secret = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(secret.encode()).decode()}")
    return request


@functools.cache
def _opener() -> urllib.request.OpenerDirector:
    """Building one loads every trusted certificate, which takes longer than most requests."""
    return urllib.request.build_opener(_Redirects)


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Credentials follow a redirect on the same server, as the Hub makes for small files, and never leave it."""

    def redirect_request(self, request: Any, *reply: Any) -> Any:  # type: ignore[override]
        following = super().redirect_request(request, *reply)
        same_server = following and (following.type, following.host) == (request.type, request.host)
        if following and same_server and request.has_header("Authorization"):
            following.add_unredirected_header("Authorization", request.get_header("Authorization"))
        return following
