"""WebDataset shards. Local plain tars are indexed and read by position; gzipped and remote ones in order."""

import json
import math
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..errors import DataError
from ..sample import Sample
from ..settings import Limits
from .base import Opening, Rows, Shard
from .cache import Index
from .paths import expand, file_name, is_http, is_url, open_file, open_shard
from .tar_format import Entry, read_entries

TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz")
COUNTS_FILE, COUNTS_FORMAT = "shards.json", 1
_MOST_INDEXED = 1000


class TarShard(Shard):
    def __init__(self, path: str, limits: Limits, count: int | None = None, index: Index | None = None) -> None:
        self.path, self.limits, self.index = path, limits, index
        self.count = index.count if index else count
        self.seekable = index is not None

    def get(self, row: int) -> Sample:
        assert self.index
        start, end = self.index[row]
        with open_shard(self.path, self.limits.network_tries) as file:
            file.seek(start)
            entry = next(read_entries(file, self.limits.member_bytes, end=end), None)
        if entry is None:
            raise DataError(f"{self.path} changed while it was being read")
        return self._sample(entry)

    def read(self, row: int = 0, offset: int | None = None) -> Rows:
        if offset == -1:  # the row before was the damage that ends this file
            return
        if self.index:
            yield from super().read(row)
            return
        skip = row if offset is None else 0
        with open_shard(self.path, self.limits.network_tries, gunzip=True) as file:
            file.seek(offset or 0)
            for number, entry in enumerate(read_entries(file, self.limits.member_bytes, skip)):
                if number >= skip:
                    yield self._sample(entry), entry.end

    def _sample(self, entry: Entry) -> Sample:
        return Sample(entry.key, entry.fields, self.path, posixpath.dirname(self.path), entry.error)


def open_tars(opening: Opening) -> list[Shard]:
    limits = opening.limits
    paths = expand(opening.paths, TAR_SUFFIXES, limits.network_tries)
    in_order = len(paths) >= _MOST_INDEXED if opening.config.sequential is None else opening.config.sequential
    counts = _sidecar_counts(paths, limits.network_tries) if in_order or any(map(is_url, paths)) else {}

    def open_one(path: str) -> Shard:
        if is_url(path) or (in_order and path in counts):
            return TarShard(path, limits, counts.get(path))
        with open_shard(path, 1) as file:
            packed = file.read(2) == b"\x1f\x8b"
        index = opening.cache.index("tar", path, 2, lambda: _scan(path))
        return TarShard(path, limits, index.count, None if in_order or packed else index)

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(open_one, paths))


def _scan(path: str) -> Iterator[tuple[int, int]]:
    lone: dict[str, str] = {}
    with open_shard(path, 1, gunzip=True) as file:
        for entry in read_entries(file, 1 << 62, skip=math.inf):
            if len(entry.fields) == 1 and lone.setdefault(entry.key, *entry.fields) not in entry.fields:
                raise DataError(
                    f"{path}: the files of sample {entry.key!r} are not next to each other; "
                    "pack it with `tar --sort=name`"
                )
            yield entry.start, entry.end


def _sidecar_counts(paths: list[str], tries: int) -> dict[str, int]:
    """Counts from our `shards.json`, OpenCLIP's `sizes.json` or img2dataset's `NAME_stats.json`."""

    def load(path: str) -> dict[str, Any]:
        try:
            with open_file(path, tries) as file:
                values = json.load(file)
        except (FileNotFoundError, PermissionError):
            return {}
        except (json.JSONDecodeError, UnicodeError) as error:
            raise DataError(f"{path} is not valid JSON ({error})") from None
        return values if isinstance(values, dict) else {}

    def stats(path: str) -> int | None:
        return load(f"{path.removesuffix('.tar')}_stats.json").get("successes")

    if any(is_http(path) and "?" in path for path in paths):
        return {}  # a signed URL opens one file only
    tables = {}
    for folder in {posixpath.dirname(path) for path in paths}:
        ours = load(posixpath.join(folder, COUNTS_FILE))
        if ours.get("format", 0) > COUNTS_FORMAT:
            raise DataError(f"{folder}/{COUNTS_FILE} was written by a later release: upgrade Triptych")
        tables[folder] = ours.get("counts") or load(posixpath.join(folder, "sizes.json"))
    counts = {path: tables[posixpath.dirname(path)].get(file_name(path)) for path in paths}
    rest = [path for path, count in counts.items() if count is None]
    if rest and stats(rest[0]) is not None:
        with ThreadPoolExecutor(16) as pool:
            counts.update(zip(rest, pool.map(stats, rest), strict=True))
    return {path: int(count) for path, count in counts.items() if count is not None}
