"""JSON arrays and JSON Lines. A file is indexed once, and rows are parsed only when they are drawn."""

import gzip
import io
import itertools
import json
import posixpath
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ..errors import BadSample, DataError
from ..sample import Sample, parse_json, row_key
from ..settings import Limits
from .base import Opening, Rows, Shard
from .cache import Cache, read_range, stamp
from .paths import expand, file_name, open_shard

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz")
_BOM = b"\xef\xbb\xbf"
_CHUNK = 1 << 22
_BETWEEN_ROWS = re.compile(r"[ \t\r\n,]*")


class AnnotationShard(Shard):
    seekable = True

    def __init__(self, path: str, limits: Limits, cache: Cache) -> None:
        self.path, self.largest = path, limits.row_bytes
        self.local = _as_utf8(cache.local_copy(path, limits.network_tries), path, cache)
        self.index = cache.index("rows", self.local, 3, self._scan, self.largest)
        self.count = self.index.count

    def get(self, row: int) -> Sample:
        start, length, line = self.index[row]
        raw = read_range(self.local, start, min(length, self.largest + 1))
        return _sample(raw, self.path, row, f"line {line}", self.largest)

    def _scan(self) -> Iterator[tuple[int, int, int]]:
        """Start, length and line number of each row. The content says which layout the file has."""
        with open(self.local, "rb") as file:
            begin = len(_BOM) * (file.read(3) == _BOM)
            file.seek(begin)
            head = file.read(1 << 16).lstrip()
            file.seek(begin)
            if re.match(rb"\[|\{\s*\n", head):
                yield from self._scan_values(file, array=head.startswith(b"["))
                return
            for number, (start, length, text) in enumerate(_lines(file, self.largest), 1):
                if text.strip(b" \t\r\n\x1a"):
                    yield start, length, number

    def _scan_values(self, file: IO[bytes], array: bool) -> Iterator[tuple[int, int, int]]:
        # Latin-1 keeps one character a byte, and UTF-8 never hides JSON's punctuation in a longer character.
        base, text, line = file.tell(), file.read(_CHUNK).decode("latin-1"), 1
        at, counted = text.index("[") + 1 if array else 0, 0
        decode = json.JSONDecoder(strict=False).raw_decode
        while True:
            at = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, at), at
            if array and text.startswith("]", at):
                if (text[at + 1 :].encode("latin-1") + file.read(_CHUNK)).strip(b" \t\r\n\x1a"):
                    raise DataError(f"{self.path} is not valid JSON: more follows the list that ends on line {line}")
                return
            try:
                end = decode(text, at)[1]
            except json.JSONDecodeError as error:
                cut_by_chunk = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
                if cut_by_chunk and len(text) - at > self.largest:
                    raise DataError(f"{self.path}: the row at line {line} is over data.limits.row_bytes") from None
                if cut_by_chunk and (more := file.read(_CHUNK)):
                    base, text, at, counted = base + at, text[at:] + more.decode("latin-1"), 0, 0
                    continue
                if at == len(text) and not array:
                    return
                line += text.count("\n", at, error.pos)
                raise DataError(f"{self.path} is not valid JSON at line {line}: {error.msg}") from None
            yield base + at, end - at, line
            at = end


class StreamedLines(Shard):
    """Remote JSON Lines, read in order with no download."""

    def __init__(self, path: str, limits: Limits) -> None:
        self.path, self.limits = path, limits

    def read(self, row: int = 0, offset: int | None = None) -> Rows:
        with open_shard(self.path, self.limits.network_tries, gunzip=True) as file:
            try:
                file.seek(offset or 0)
                lines = (line for line in _lines(file, self.limits.row_bytes) if line[2].strip(b" \t\r\n" + _BOM))
                for number, (start, length, raw) in enumerate(itertools.islice(lines, 0 if offset else row, None), row):
                    yield _sample(raw, self.path, number, f"row {number}", self.limits.row_bytes), start + length
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                raise DataError(f"{self.path} is truncated or damaged ({error})") from None


def open_annotations(opening: Opening) -> list[Shard]:
    paths = expand(opening.paths, JSON_SUFFIXES, opening.limits.network_tries)
    return [AnnotationShard(path, opening.limits, opening.cache) for path in paths]


def _lines(file: IO[bytes], largest: int) -> Iterator[tuple[int, int, bytes]]:
    """Start, length and text of each line. Of an overlong line only the beginning is held."""
    start = file.tell()
    while text := file.readline(largest + 1):
        length, tail = len(text), text
        while not tail.endswith(b"\n") and (tail := file.readline(_CHUNK)):
            length += len(tail)
        yield start, length, text
        start += length


def _sample(raw: bytes, path: str, row: int, where: str, largest: int) -> Sample:
    sample = Sample(f"{file_name(path)}:{row}", {}, f"{path} {where}", posixpath.dirname(path))
    try:
        if len(raw) > largest:
            raise BadSample("too_large", f"the row is over data.limits.row_bytes ({largest})")
        fields = parse_json(raw.rstrip().removesuffix(b","), "the row")
        if not isinstance(fields, dict):
            raise BadSample("invalid_json", f"a row must be a JSON object, not {fields!r:.60}")
        sample.key, sample.fields = row_key(fields, sample.key), fields
    except BadSample as error:
        sample.error = error
    return sample


def _as_utf8(local: str, path: str, cache: Cache) -> str:
    """The file itself, or a cached plain copy of one that is gzipped, UTF-16, or has lone carriage returns."""
    with open_shard(local, 1) as file:
        head = file.read(1 << 16)
    wide = head[:2] in (b"\xff\xfe", b"\xfe\xff")
    if not (wide or head[:2] == b"\x1f\x8b" or (b"\r" in head and b"\n" not in head)):
        return local

    def convert(target: Path) -> None:
        try:
            with (
                open_shard(local, 1, gunzip=True) as source,
                target.open("w", encoding="utf-8" if wide else "latin-1") as copy,
            ):
                shutil.copyfileobj(io.TextIOWrapper(source, "utf-16" if wide else "latin-1"), copy)
        except (UnicodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{path} is truncated or damaged ({error})") from None

    return str(cache.entry("utf8", stamp(local), convert))
