"""Reads a tar as WebDataset samples, from any sample's byte offset.

The `tarfile` and `webdataset` readers end silently at a cut and cannot say where they are.
"""

import gzip
import io
import zlib
from collections.abc import Iterator
from typing import IO, NamedTuple

from ..errors import BadSample
from .paths import is_hidden
from .tar_names import separate_samples, stem_of

_BLOCK = 512
_LINK = -1  # in place of a size
DAMAGED = -1  # in place of the end of the entry that reports damage
_MOST_PADDING = 2050  # blocks
_END = bytes(_BLOCK)


class Entry(NamedTuple):
    key: str
    fields: dict[str, bytes]
    start: int
    end: int
    error: BadSample | None = None


def read_entries(file: IO[bytes], largest: int, skip: float = 0, end: int | None = None) -> Iterator[Entry]:
    """Neighbouring members with one key, from the file's position to `end`. The first `skip` come without data.

    Damage ends the file with one entry that has `error` set. The sample that was being read goes with it,
    because nothing shows whether it was whole.
    """
    start = position = file.tell()
    key: str | None = None
    fields: dict[str, bytes] = {}
    ends: dict[str, int] = {}  # the byte after each member
    error = None
    try:
        while position != end and (member := _next_member(file)):
            name, size = member
            folder, _, base = name.removeprefix("./").rpartition("/")
            stem, dot, suffix = base.partition(".")
            wanted = dot and not is_hidden(name)
            name = f"{folder}/{stem}" if folder else stem
            if wanted and key is not None and (name != key or suffix in fields or _is_long_run(fields, suffix)):
                entries = _entries(Entry(key, fields, start, position, error), ends)
                yield from entries
                start, fields, ends, error, skip = position, {}, {}, None, skip - len(entries)
            if wanted:
                key, fields[suffix] = name, b""
            if size == _LINK:
                size, error = (
                    0,
                    BadSample("bad_media", f"{base} is a link; pack with `tar -h --hard-dereference`")
                    if wanted
                    else error,
                )
            if wanted and size > largest:
                error = BadSample("too_large", f"{base} has {size} bytes, over data.limits.member_bytes")
            if wanted and not error and skip < len(fields):
                fields[suffix] = _read(file, size)
                file.seek(-size % _BLOCK, io.SEEK_CUR)
            else:
                file.seek(size + -size % _BLOCK, io.SEEK_CUR)
            position = file.tell()
            if wanted:
                ends[suffix] = position
    except (EOFError, zlib.error, gzip.BadGzipFile) as damage:
        yield Entry(
            key or "",
            {},
            start,
            DAMAGED,
            BadSample("truncated_shard", f"the tar is truncated or damaged after byte {position} ({damage})"),
        )
        return
    if key is not None:
        yield from _entries(Entry(key, fields, start, position, error), ends)


def _entries(whole: Entry, ends: dict[str, int]) -> list[Entry]:
    """The members of one key as one sample, or as several where the dots belong to the files' names."""
    groups = separate_samples(whole.fields)
    if groups is None:
        return [whole]
    entries, start = [], whole.start
    for group in groups:
        key = f"{whole.key}.{stem_of(group[0])}".removesuffix(".")
        fields = {suffix.rpartition(".")[2]: whole.fields[suffix] for suffix in group}
        end = whole.end if group is groups[-1] else ends[group[-1]]
        entries.append(Entry(key, fields, start, end, whole.error))
        start = end
    return entries


def _is_long_run(fields: dict[str, bytes], following: str) -> bool:
    """All the files of a tar may share what stands before their first dot, and must not be held at once."""
    return (
        len(fields) >= 32 and stem_of(following) != stem_of(next(reversed(fields))) and bool(separate_samples(fields))
    )


def _read(file: IO[bytes], size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise EOFError("it ends too early")
    return data


def _next_header(file: IO[bytes]) -> bytes | None:
    """Reads on past an end marker, since tars are joined with `cat`, and downloads are cut short with zeros."""
    header = _read(file, _BLOCK)
    for _ in range(_MOST_PADDING):
        if header != _END:
            return header if len(header) == _BLOCK else None
        header = file.read(_BLOCK)
    raise EOFError("megabytes of zeros follow")


def _next_member(file: IO[bytes]) -> tuple[str, int] | None:
    """The name and size of the next regular file, with the file at its data. None at the end marker."""
    extended: dict[bytes, bytes] = {}
    while header := _next_header(file):
        try:
            # Adler-32's low half is one more than the byte sum, which half a header cannot overflow.
            total = sum((zlib.adler32(half) & 0xFFFF) - 1 for half in (header[:256], header[256:]))
            if _number(header[148:156]) != total - sum(header[148:156]) + 8 * ord(" "):
                raise ValueError
            kind, size = header[156:157], _number(header[124:136])
            if kind in (b"0", b"\0", b"7", b"1", b"2"):
                prefix = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
                name = extended.get(b"path") or (prefix and prefix + b"/") + header[:100].partition(b"\0")[0]
                return name.decode(errors="replace"), _LINK if kind in (b"1", b"2") else int(
                    extended.get(b"size", size)
                )
            if size > 1 << 20:
                raise ValueError
        except ValueError:
            raise EOFError("a header is not valid") from None
        data = _read(file, size + -size % _BLOCK)[:size]
        if kind == b"L":  # a GNU long name
            extended[b"path"] = data.rstrip(b"\0")
        elif kind == b"x":  # PAX records: "length key=value"
            extended |= dict(line.partition(b" ")[2].partition(b"=")[::2] for line in data.split(b"\n"))
        elif kind != b"K":  # a folder
            extended = {}
    return None


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:], "big") if field[0] == 0x80 else int(field.strip(b"\0 ") or b"0", 8)
