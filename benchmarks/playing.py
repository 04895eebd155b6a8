"""What the stream's benchmarks share: a recipe that decodes nothing, any rank in one process, a counting server."""

import os
import random
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest import mock

from data import DataConfig, Recipe, Sample, Stream
from data.recipes.base import Batch, Example

RANKS_A_MACHINE = 8
_CHUNK = 1 << 16


class Undecoded(Recipe):
    """A sample has as many tokens as its field `tokens` says."""

    def __init__(self, token_budget: int | None = None) -> None:
        self.token_budget = token_budget

    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        return [{"counts": {"tokens": sample.fields.get("tokens", 1)}}]

    def collate(self, examples: list[Example]) -> Batch:
        return {}


def play(
    config: DataConfig, rank: int, ranks: int, batch_size: int = 1, recipe: Recipe | None = None, probe: bool = True
) -> Stream:
    """One rank's stream, as it would be opened on a cluster."""
    with mock.patch.dict(os.environ, LOCAL_RANK=str(rank % RANKS_A_MACHINE)):
        return Stream(
            config, recipe or Undecoded(), seed=0, batch_size=batch_size, rank=rank, world_size=ranks, probe=probe
        )


def empty_cache(folder: Path) -> str:
    return tempfile.mkdtemp(dir=folder, prefix="cache-")


class Server(ThreadingHTTPServer):
    """Gives out a folder on loopback. Bytes count when they are sent, whether or not the client reads them."""

    request_queue_size = 128

    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.lock, self.requests, self.bytes = threading.Lock(), 0, 0

    def take_counts(self) -> tuple[int, int]:
        """Requests and bytes since the last call."""
        with self.lock:
            counts, self.requests, self.bytes = (self.requests, self.bytes), 0, 0
        return counts


@contextmanager
def serving(folder: Path) -> Iterator[Server]:
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def log_message(self, *_: Any) -> None:
        pass

    def do_GET(self) -> None:
        with self.server.lock:
            self.server.requests += 1
        path = self.server.folder / self.path.lstrip("/")
        if not path.is_file():
            return self.send_error(404)
        size = path.stat().st_size
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        start, stop = int(first), min(size, int(last) + 1) if last else size
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.end_headers()
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * _CHUNK)  # loopback's own is megabytes
        with path.open("rb") as file, suppress(ConnectionError):
            file.seek(start)
            while chunk := file.read(min(_CHUNK, stop - file.tell())):
                with self.server.lock:
                    self.server.bytes += len(chunk)
                self.wfile.write(chunk)
