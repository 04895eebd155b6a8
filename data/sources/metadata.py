"""The metadata file of an image folder, as the `datasets` library defines it: a row a sample, naming its media."""

import ast
import base64
import contextlib
import posixpath
import re
from collections.abc import Container, Iterator
from typing import Any

import pyarrow as pa

from ..errors import BadSample, DataError
from ..sample import IMAGE_TYPES, VIDEO_TYPES, Sample
from .annotations import AnnotationShard
from .arrow import class_names_of, table_sample
from .base import Opening
from .delimited import DELIMITERS, table_rows, text_lines, too_many_cells
from .paths import file_name, has_suffix, open_shard

VIDEO_SUFFIXES = tuple(f".{name}" for name in VIDEO_TYPES)
MEDIA_SUFFIXES = tuple(f".{name}" for name in IMAGE_TYPES) + VIDEO_SUFFIXES
FILE_COLUMN = re.compile(r"(?:(.+)_)?file[_ ]?names?")  # `mask_file_name` gives the field `mask`


def is_metadata(name: str) -> bool:
    return re.fullmatch(r"metadata\.(jsonl|json|csv|tsv|parquet)", file_name(name).lower()) is not None


def read_metadata(path: str, opening: Opening) -> Iterator[Sample]:
    if has_suffix(path, (".parquet",)):
        return _parquet_rows(path, opening)
    if has_suffix(path, (".csv", ".tsv")):
        return _table_rows(path, opening)
    return (sample for sample, _ in AnnotationShard(path, opening.limits, opening.cache).read())


def link_media(fields: dict[str, Any], base: str, files: Container[str]) -> tuple[dict[str, Any], list[str]]:
    """A row's fields with its media under the usual names, and those media's paths from the source's folder.

    `base` is the metadata file's own subfolder, where its paths start. A column with another name than `file_name`
    counts as media when it names one of the folder's `files`.
    """
    linked: dict[str, Any] = {}
    media: list[str] = []
    for column, value in fields.items():
        name = column.strip().lower()
        paths = [posixpath.normpath(posixpath.join(base, path)) for path in _paths_in(value)]
        by_name = FILE_COLUMN.fullmatch(name)
        if not paths or not (by_name or any(path in files for path in paths)):
            linked[column] = value
            continue
        media += paths
        if by_name:
            usual = "video" if has_suffix(paths[0], VIDEO_SUFFIXES) else "image"
            taken = any(other.strip().lower() == usual for other in fields)
            column = by_name[1] or (column if taken else usual)
        linked[column] = paths if len(paths) > 1 or isinstance(value, list) else paths[0]
    return linked, media


def as_json(value: Any) -> str:
    """For the values of a parquet file that JSON has no type for."""
    return f"data:;base64,{base64.b64encode(value).decode()}" if isinstance(value, bytes) else str(value)


def _paths_in(value: Any) -> list[str]:
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):  # a list in a CSV's cell
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            value = ast.literal_eval(value)
    values = value if isinstance(value, list) else [value]
    paths = [item.strip().replace("\\", "/") for item in values if isinstance(item, str) and "://" not in item]
    return paths if len(paths) == len(values) and all(has_suffix(path, MEDIA_SUFFIXES) for path in paths) else []


def _parquet_rows(path: str, opening: Opening) -> Iterator[Sample]:
    import pyarrow.parquet as pq

    with open_shard(path, opening.limits.network_tries) as file:
        try:
            table = pq.ParquetFile(file).read(use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{path} is not a whole parquet file ({error})") from None
    class_names = class_names_of(table.schema)
    for row in range(table.num_rows):
        yield table_sample(table.slice(row, 1), path, row, class_names)


def _table_rows(path: str, opening: Opening) -> Iterator[Sample]:
    with open_shard(path, opening.limits.network_tries) as file:
        lines = list(text_lines(file, path))

    def media_cells(delimiter: str) -> int:
        rows = table_rows(lines[:200], path, delimiter, strict=False)
        return sum(len(cells) > 1 and any(map(_paths_in, cells)) for _, cells in rows)

    delimiter = max(DELIMITERS, key=media_cells)
    if not media_cells(delimiter):
        return
    rows = list(table_rows(lines, path, delimiter))
    first = next(index for index, (_, cells) in enumerate(rows) if any(map(_paths_in, cells)))
    above = [cells for _, cells in rows[:first] if sum(map(bool, cells)) > 1]  # titles, the header, units
    if not above:
        raise DataError(f"{path} has no header: name its columns in a first row, such as file_name,text")
    header = next((cells for cells in above if any(FILE_COLUMN.fullmatch(c.lower()) for c in cells)), above[-1])
    for row in rows[first:]:
        if len(row.cells) > len(header):
            raise too_many_cells(path, row, len(header), delimiter)
        if row.cells == header:
            continue
        sample = Sample(str(row.line), dict(zip(header, row.cells, strict=False)), f"{path} line {row.line}")
        if any(_paths_in(line.partition(delimiter)[0]) for cell in row.cells for line in cell.splitlines()[1:]):
            sample.error = BadSample("bad_row", "a quote is never closed, and swallows the rows after it")
        yield sample
