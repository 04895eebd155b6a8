"""JSON arrays and JSON Lines. A file is indexed once, and rows are parsed only when they are drawn."""

import gzip
import itertools
import json
import posixpath
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import webencodings

from ..errors import BadSample, DataError
from ..sample import Sample, parse_json, row_key
from ..settings import Limits
from .base import Opening, Rows, Shard
from .cache import Cache, Index, read_range
from .data_file import LARGEST_COPY, DataFile, stamp
from .paths import expand, file_name, open_shard

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".json.gz", ".jsonl.gz")
_BLANK = b" \t\r\n\x1a"
_INDEX_VERSION = 2
_CHUNK, _FIRST_REQUEST = 1 << 22, 1 << 16
_BETWEEN_ROWS = re.compile(r"[ \t\r\n,]*")
_Value = tuple[int, int, bytes, int]  # a JSON value's first byte, length, text and line


class _Row(NamedTuple):
    start: int
    length: int
    line: int
    checksum: int


class AnnotationShard(Shard):
    seekable = True

    def __init__(self, path: str, limits: Limits, cache: Cache) -> None:
        self.path, self.largest = path, limits.row_bytes
        self.local = _as_utf8(cache.local_copy(path, limits.network_tries), path, cache)
        self.index = cache.index("rows", self.local, len(_Row._fields), self._scan, self.largest, _INDEX_VERSION)
        self.count = self.index.count

    def get(self, row: int) -> Sample:
        place = _Row(*self.index[row])
        raw = read_range(self.local, place.start, min(place.length, self.largest + 1))
        if zlib.crc32(raw) != place.checksum:
            raise DataError(
                f"{self.path} was changed while the run was reading it (line {place.line}). "
                "Restore it, or launch again to see how to go on with the new file"
            )
        return _sample(raw, self.path, row, f"line {place.line}", self.largest)

    def _scan(self) -> Iterator[_Row]:
        """The content says which layout the file has."""
        with open(self.local, "rb") as file:
            head = file.read(1 << 16).lstrip()
            file.seek(0)
            by_line = not re.match(rb"\[|\{\s*\n", head) or self._has_a_list_on_each_line(file)
            file.seek(0)
            values = self._scan_lines(file) if by_line else self._scan_values(file, array=head.startswith(b"["))
            for start, length, raw, line in values:
                for first, end in _samples_in_list(raw) or [(0, length)]:
                    yield _Row(start + first, end - first, line, zlib.crc32(raw[first:end][: self.largest + 1]))

    def _has_a_list_on_each_line(self, file: IO[bytes]) -> bool:
        lines = (raw for _, _, raw, _ in self._scan_lines(file))
        return bool(_samples_in_list(next(lines, b""))) and next(lines, None) is not None

    def _scan_lines(self, file: IO[bytes]) -> Iterator[_Value]:
        for number, (start, length, raw) in enumerate(_lines(file, self.largest), 1):
            if raw.strip(_BLANK):
                yield start, length, raw, number

    def _scan_values(self, file: IO[bytes], array: bool) -> Iterator[_Value]:
        # Latin-1 keeps one character a byte, and UTF-8 never hides JSON's punctuation in a longer character.
        base, text, line = file.tell(), file.read(_CHUNK).decode("latin-1"), 1
        at, counted = text.index("[") + 1 if array else 0, 0
        decode = json.JSONDecoder(strict=False).raw_decode
        while True:
            at = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, at), at
            if array and text.startswith("]", at):
                if (text[at + 1 :].encode("latin-1") + file.read(_CHUNK)).strip(_BLANK):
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
            yield base + at, end - at, text[at:end].encode("latin-1"), line
            at = end


class StreamedLines(Shard):
    """Remote JSON Lines, read in order. Only a file that several lanes share is downloaded or indexed."""

    file: DataFile

    def __init__(self, path: str, limits: Limits, cache: Cache) -> None:
        self.path, self.limits, self.cache = path, limits, cache
        self.file = DataFile(path, limits.network_tries)
        self.ends: Index | None = None  # the byte after each row

    def read(self, row: int = 0, offset: int | None = None) -> Rows:
        return self.read_until(row, None, offset)

    def read_until(self, row: int, stop: int | None, offset: int | None = None) -> Rows:
        end = None if stop is None else _FIRST_REQUEST
        if self.ends and row < self.ends.count:
            offset = self.ends[row - 1][0] if row else 0
            end = stop and self.ends[min(stop, self.ends.count) - 1][0]
        lines = itertools.islice(self._rows(offset or 0, end), 0 if offset else row, None)
        for number, (raw, after) in enumerate(lines, row):
            yield _sample(raw, self.path, number, f"row {number}", self.limits.row_bytes), after

    def prepare_for_sharing(self) -> int:
        if self.ends is None:
            if self.file.is_gzipped() and self.file.size() <= LARGEST_COPY:
                self.file.copy = self.cache.download(self.file)  # gzip has to be unpacked from its start
            self.ends = self.cache.table("lines", self.file.version(), 1, lambda: ((end,) for _, end in self._rows()))
        return self.ends.count

    def _rows(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[bytes, int]]:
        try:
            with self.file.open(start, stop, gunzip=True) as file:
                for first, length, raw in _lines(file, self.limits.row_bytes):
                    if webencodings.decode(raw, "utf-8")[0].strip():
                        yield raw, first + length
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


def _samples_in_list(raw: bytes) -> list[tuple[int, int]]:
    """Where each sample lies in a row that is a list of them, as Qwen's packing tool writes. Otherwise empty."""
    if not raw.lstrip().startswith(b"["):
        return []
    text, decode = raw.decode("latin-1"), json.JSONDecoder(strict=False).raw_decode
    at, found = text.index("[") + 1, []
    while not text.startswith("]", at := _BETWEEN_ROWS.match(text, at).end()):  # type: ignore[union-attr]
        try:
            value, end = decode(text, at)
        except (ValueError, RecursionError):
            return []
        if not isinstance(value, dict) or {"role", "from"} & value.keys():  # a list of turns is one conversation
            return []
        found.append((at, end))
        at = end
    return [] if text[at + 1 :].strip(" \t\r\n,") else found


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
    """The file itself if it is plain UTF-8 with line feeds, and otherwise a cached copy that is."""

    def text() -> Iterator[str]:
        # Bytes that are not UTF-8 pass through, and spoil only their own row.
        with open_shard(local, 1, gunzip=True) as file:
            yield from webencodings.iter_decode(iter(lambda: file.read(1 << 16), b""), "utf-8", "surrogateescape")[0]

    def convert(target: Path) -> None:
        with target.open("w", encoding="utf-8", errors="surrogateescape", newline="") as copy:
            copy.writelines(chunk.replace("\r", "\n") if only_returns else chunk for chunk in text())

    try:
        head = next(text(), "").encode(errors="surrogateescape")
        only_returns = b"\r" in head and b"\n" not in head
        if head and not only_returns and read_range(local, 0, len(head)) == head:
            return local
        return str(cache.entry("utf8", (stamp(local), _INDEX_VERSION), convert))
    except (UnicodeError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{path} is truncated or damaged ({error})") from None
