"""The rows that a source gives to validation, found once and then read by position by every rank and worker."""

import array
import itertools
import marshal
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from ..errors import BadSample
from ..sample import Sample
from ..sources.activity import note_activity
from ..sources.base import Shard, Source
from ..sources.cache import Cache, Index, read_range
from ..sources.data_file import stamp
from ..sources.paths import is_url
from .changes import local_file


def validation_rows(source: Source, limit: int | None, cache: Cache) -> Source:
    """The first `limit` validation rows. Those of a source that is read in order are copied to the cache."""
    if source.seekable and not source.config.holdout:
        return source
    places = [stamp(path) if (path := local_file(shard)) else shard.path for shard in source.shards]
    lasting = all(isinstance(place, tuple) or is_url(place) for place in places)  # a change would show in the name
    name = (source.identity["digest"], places, source.config, source.holdout_version, limit, sys.version_info[:2])
    if source.seekable and lasting:
        index = cache.table("holdout", name, 1, lambda: ((at,) for at in _held_positions(source, limit)))
        return _Selection(source, _Positions(source, array.array("q", Path(index.path).read_bytes())))
    if source.seekable:
        return _Selection(source, _Positions(source, array.array("q", _held_positions(source, limit))))
    if lasting:
        return _Selection(source, _Copies(source, cache.entry("validation", name, lambda to: _copy(source, limit, to))))
    return _Selection(source, _InOrder(source, limit))


def first_rows(source: Source, limit: int | None, held_out: bool) -> Iterator[Sample]:
    """In stored order. With `held_out`, a source that has a holdout gives only that."""
    sifted = held_out and source.config.holdout
    with closing(source.first(None if sifted else limit)) as samples:
        yield from itertools.islice(filter(source.validates_on, samples), limit) if sifted else samples


class _Selection(Source):
    """Its samples keep the places that they have in their own source, from which their randomness comes."""

    def __init__(self, source: Source, shard: Shard) -> None:
        super().__init__(source.name, type(source.config)(source.config.path), [shard])

    def stamp(self, sample: Sample, shard: int, row: int) -> Sample:
        return sample


class _Positions(Shard):
    seekable = True

    def __init__(self, source: Source, positions: "array.array[int]") -> None:
        self.source, self.positions, self.count = source, positions, len(positions)

    def get(self, row: int) -> Sample:
        return self.source.get(self.positions[row])


class _Copies(Shard):
    seekable = True

    def __init__(self, source: Source, folder: Path) -> None:
        self.source, self.path, self.index = source, str(folder / "rows"), Index(folder / "index", 2)
        self.count = self.index.count

    def get(self, row: int) -> Sample:
        stored = marshal.loads(read_range(self.path, *self.index[row]))
        shard, place = stored["place"]
        path = self.source.shards[shard].path
        sample = Sample(stored["key"], stored["fields"], path + stored["where"], path.rpartition("/")[0])
        sample.error, sample.class_names = stored["error"] and BadSample(*stored["error"]), stored["class_names"]
        return self.source.stamp(sample, shard, place)


class _InOrder(Shard):
    """For a fork's own shards, of which nothing shows when a copy would be out of date."""

    def __init__(self, source: Source, limit: int | None) -> None:
        self.source, self.limit = source, limit

    def read(self, row: int = 0, offset: int | None = None) -> Any:
        for sample in itertools.islice(first_rows(self.source, self.limit, held_out=True), row, None):
            yield sample, None


def _held_positions(source: Source, limit: int | None) -> Iterator[int]:
    def is_held(position: int) -> bool:
        note_activity()
        return source.validates_on(source.get(position))

    return itertools.islice(filter(is_held, range(source.size or 0)), limit)


def _copy(source: Source, limit: int | None, folder: Path) -> None:
    """`marshal` stores plain values and, unlike `pickle`, runs nothing. No URL is stored: it may hold a token."""
    folder.mkdir()
    with (folder / "rows").open("wb") as rows, (folder / "index").open("wb") as index:
        for sample in first_rows(source, limit, held_out=True):
            path = source.shards[sample.place[0]].path
            stored = {
                "key": sample.key,
                "fields": _plain(sample.fields),
                "where": sample.origin.removeprefix(path) if sample.origin.startswith(path) else "",
                "error": sample.error and sample.error.args,
                "place": sample.place,
                "class_names": sample.class_names,
            }
            start = rows.tell()
            index.write(array.array("q", [start, rows.write(marshal.dumps(stored))]))
            note_activity()


def _plain(value: Any) -> Any:
    """Dates and decimals become text."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, bytes | str | int | float) else str(value)
