"""WebDataset shards. Local plain tars are indexed and read by position; gzipped and remote ones in order."""

import contextlib
import itertools
import logging
import math
import posixpath
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ..errors import DataError, redact
from ..sample import Sample
from ..settings import Limits, SourceConfig
from .base import Opening, Rows, Shard
from .cache import Cache, Index
from .data_file import LARGEST_COPY, DataFile, look_at
from .paths import expand, is_url, open_file
from .shard_index import offsets_path, parse_offsets
from .tar_counts import Listed, listed_shards
from .tar_format import DAMAGED, Entry, read_entries

log = logging.getLogger("triptych")
TAR_SUFFIXES = (".tar", ".tgz", ".tar.gz")
_MOST_INDEXED, _MOST_LOOKED_AT = 1000, 64
_INDEX_VERSION = 2
_NOT_STAMPED = SourceConfig("")  # the source puts its own in place, so none need be built for each sample
_FIRST_REQUEST = 1 << 16  # bytes, when nothing says where the wanted rows end


class TarShard(Shard):
    """`index` has each sample's first byte and end. It comes from an offsets file, or from one scan of the tar."""

    file: DataFile

    def __init__(self, path: str, limits: Limits, cache: Cache, listed: Listed | None = None) -> None:
        self.path, self.limits, self.cache = path, limits, cache
        self._folder = posixpath.dirname(path)
        self.count, size = listed or (None, None)
        self.file = DataFile(path, limits.network_tries, size)
        self.index: Index | None = None
        self._has_offsets_file = size is not None and (self.file.is_remote or size == self.file.size())
        if self._has_offsets_file:
            self.entrances = self.count or 1

    def index_now(self, by_position: bool) -> None:
        self.index = self._scanned_index()
        self.count = self.index.count
        if not self.file.is_gzipped():
            self.seekable, self.entrances = by_position, self.count

    def get(self, row: int) -> Sample:
        assert self.index
        start, end = self.index[row]
        with self.file.open(start, end) as file:
            entry = next(read_entries(file, self.limits.member_bytes, end=end), None)
        if entry is None or entry.end != end:
            raise DataError(f"{self.path} changed while it was being read")
        return self._sample(entry)

    def read(self, row: int = 0, offset: int | None = None) -> Rows:
        return self.read_until(row, None, offset)

    def read_until(self, row: int, stop: int | None, offset: int | None = None) -> Rows:
        if offset == DAMAGED:  # the row before was the damage that ends this file
            return
        if self.seekable:
            yield from super().read(row)
            return
        if row or stop is not None:
            self._load_offsets_file()
        end = None
        if self.index and row < self.index.count:
            offset = self.index[row][0]
            end = self.index[stop - 1][1] if stop is not None and stop <= self.index.count else None
            end = None if end == DAMAGED else end
        skip = row if offset is None else 0
        with self.file.open(offset or 0, end or self._likely_end(stop), gunzip=True) as file:
            for entry in itertools.islice(read_entries(file, self.limits.member_bytes, skip, end), skip, None):
                yield self._sample(entry), entry.end

    def prepare_for_sharing(self) -> int:
        self._load_offsets_file()
        if self.index is None:
            if self.file.is_remote and self.file.is_gzipped() and self.file.size() <= LARGEST_COPY:
                self.file.copy = self.cache.download(self.file)  # gzip has to be unpacked from its start
            self.index = self._scanned_index()
        return self.index.count

    def _likely_end(self, stop: int | None) -> int | None:
        if stop is None:
            return None
        if self.count is None:
            return _FIRST_REQUEST
        return self.file.known.size and self.file.known.size * stop // self.count + _FIRST_REQUEST

    def _load_offsets_file(self) -> None:
        def rows() -> Iterator[tuple[int, int]]:
            with open_file(offsets_path(self.path), self.limits.network_tries) as file:
                content = file.read()
            if len(content) != 8 * ((self.count or 0) + 1):
                raise FileNotFoundError("it is not the offsets file of this shard")
            return itertools.pairwise(parse_offsets(content))

        if self._has_offsets_file and self.index is None:
            self._has_offsets_file = False
            with contextlib.suppress(FileNotFoundError, PermissionError):  # the tars may have been copied alone
                self.index = self.cache.table("offsets", self.file.version(), 2, rows)

    def _scanned_index(self) -> Index:
        return self.cache.table("tar", (self.file.version(), _INDEX_VERSION), 2, self._scan)

    def _scan(self) -> Iterator[tuple[int, int]]:
        if self.file.is_remote:
            log.info("indexing %s, once, so that lanes can share it", redact(self.path))
        lone: dict[str, str] = {}
        with self.file.open(gunzip=True) as file:
            for entry in read_entries(file, 1 << 62, skip=math.inf):
                if len(entry.fields) == 1 and lone.setdefault(entry.key, *entry.fields) not in entry.fields:
                    raise DataError(
                        f"{self.path}: the files of sample {entry.key!r} are not next to each other; "
                        "pack it with `tar --sort=name`"
                    )
                yield entry.start, entry.end

    def _sample(self, entry: Entry) -> Sample:
        return Sample(entry.key, entry.fields, self.path, self._folder, entry.error, config=_NOT_STAMPED)


def open_tars(opening: Opening) -> list[Shard]:
    limits = opening.limits
    paths = expand(opening.paths, TAR_SUFFIXES, limits.network_tries)
    in_order = len(paths) >= _MOST_INDEXED if opening.config.sequential is None else opening.config.sequential
    listed = listed_shards(paths, limits.network_tries) if in_order or any(map(is_url, paths)) else {}

    def open_one(path: str) -> TarShard:
        shard = TarShard(path, limits, opening.cache, listed.get(path))
        if not is_url(path) and not (in_order and path in listed):
            shard.index_now(by_position=not in_order)
        return shard

    with ThreadPoolExecutor(8) as pool:
        shards = list(pool.map(open_one, paths))
    look_at([shard.file for shard in shards], _MOST_LOOKED_AT)
    return list(shards)
