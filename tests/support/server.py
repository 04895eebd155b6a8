"""An HTTP server on loopback that serves a folder, as badly as a test asks."""

import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=(), sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        self.server.replies.append((self.path, len(body)))
        try:
            self.wfile.write(b"" if self.command == "HEAD" else body[:sent])
        except ConnectionError:
            self.close_connection = True

    def send_file(self, path, headers=()):
        server = self.server
        if not path.is_file():
            return self.answer(404)
        asked = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        server.requests.append((time.monotonic(), int(asked[0]), self.headers))
        fault = next(server.faults, None)
        if callable(fault):
            return fault(self, path.read_bytes())
        if fault in (429, 503):
            return self.answer(fault, headers={"Retry-After": "0.4"} if fault == 429 else {})
        data = path.read_bytes()
        if not server.ranges or "Range" not in self.headers:
            return self.answer(200, data, headers, fault)
        body = data[int(asked[0]) : int(asked[1]) + 1 if asked[1] else None]
        place = {"Content-Range": f"bytes {asked[0]}-{int(asked[0]) + len(body) - 1}/{len(data)}"}
        return self.answer(206, body, place | dict(headers), fault)

    def do_GET(self):
        self.send_file(self.server.folder / unquote(self.path.partition("?")[0]).lstrip("/"))


@contextmanager
def serve(folder, faults=(), ranges=True, handler=Handler):
    """A fault is a status (429, 503), None, the number of bytes after which the connection drops, or a function that
    answers in the handler's place. `replies` has the path and length of each reply.
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.folder, server.faults, server.ranges, server.requests = folder, iter(faults), ranges, []
    server.replies = []
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
