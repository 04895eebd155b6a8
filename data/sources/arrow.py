"""Arrow files, memory-mapped and read by position."""

import bisect
import itertools
import json
import posixpath
from typing import Any

import pyarrow as pa

from ..errors import BadSample, DataError
from ..sample import Sample, row_key
from .base import Opening, Shard
from .paths import expand, file_name
from .splits import of_split


class ArrowShard(Shard):
    """An IPC file or stream. Only the drawn row is ever copied out of the mapping."""

    def __init__(self, path: str, local: str) -> None:
        self.path, self.local = path, local
        self._reader: Any = None
        self._held: tuple[int, Any] = (-1, None)
        try:
            before = pa.total_allocated_bytes()
            sizes = [self._batch(index).num_rows for index in range(self._open())]
            # A compressed batch is unpacked whole, which only pays when its rows are read in order.
            self.seekable = pa.total_allocated_bytes() - before < 1 << 20
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{path} is not a whole Arrow IPC file or stream ({error})") from None
        self.starts = [0, *itertools.accumulate(sizes)]
        self.count = self.starts[-1]
        self.class_names = class_names_of(self._batch(0).schema) if sizes else {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None, "_held": (-1, None)}

    def get(self, row: int) -> Sample:
        index = bisect.bisect_right(self.starts, row) - 1
        return table_sample(self._batch(index).slice(row - self.starts[index], 1), self.path, row, self.class_names)

    def _open(self) -> int:
        mapped = pa.memory_map(self.local)
        is_file = mapped.read(6) == b"ARROW1"
        mapped.seek(0)
        self._reader = pa.ipc.open_file(mapped) if is_file else list(pa.ipc.open_stream(mapped))
        return self._reader.num_record_batches if is_file else len(self._reader)

    def _batch(self, index: int) -> Any:
        if self._reader is None:
            self._open()
        if self._held[0] != index:
            self._held = index, self._reader[index] if isinstance(self._reader, list) else self._reader.get_batch(index)
        return self._held[1]


def open_arrow(opening: Opening) -> list[Shard]:
    tries = opening.limits.network_tries
    paths = []
    for pattern in opening.paths:
        found = expand([pattern], (".arrow",), tries)
        paths += found if pattern.endswith(".arrow") and not opening.config.split else of_split(found, pattern, opening)
    return [ArrowShard(path, opening.cache.local_copy(path, tries)) for path in paths]


def class_names_of(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each class column's numbers, which the `datasets` library keeps in a table's metadata."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return {}
    return names_in_features(features or {})


def names_in_features(features: dict[str, Any]) -> dict[str, list[str]]:
    """A list of classes counts as a class column. A field inside a struct is named `column.field`."""
    found: dict[str, list[str]] = {}
    for column, feature in features.items():
        while isinstance(feature, list) and feature:
            feature = feature[0]
        while isinstance(feature, dict) and "_type" in feature and "feature" in feature:
            feature = feature["feature"]
        if not isinstance(feature, dict):
            continue
        name = column.strip().lower()
        if "_type" not in feature:
            found |= {f"{name}.{inner}": names for inner, names in names_in_features(feature).items()}
        elif feature["_type"] == "ClassLabel" and feature.get("names"):
            found[name] = [str(label) for label in feature["names"]]
    return found


def table_sample(one_row: Any, path: str, row: int, class_names: dict[str, list[str]] | None = None) -> Sample:
    sample = Sample(f"{file_name(path)}:{row}", {}, f"{path} row {row}", posixpath.dirname(path))
    sample.class_names = class_names or {}
    try:
        sample.fields = one_row.to_pylist()[0]
    except (UnicodeError, OverflowError) as error:
        sample.error = BadSample("bad_row", f"a value cannot be read ({error})")
    sample.key = row_key(sample.fields, sample.key)
    return sample
