"""Text files by line, and CSV and TSV by row."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import webencodings

from ..errors import DataError

DELIMITERS = ",;\t|"
csv.field_size_limit(1 << 30)  # a cell may hold a picture in base64


class Row(NamedTuple):
    line: int
    cells: list[str]


def text_lines(file: IO[bytes], path: object, encoding: str | None = None) -> Iterator[str]:
    """Lines with their ends. `encoding` is for a file without a byte-order mark, and is UTF-8 by default."""
    try:
        fallback = webencodings.Encoding(encoding, codecs.lookup(encoding or "utf-8"))
    except LookupError:
        raise DataError(f"--encoding {encoding} is not known") from None
    unfinished = ""
    try:
        for text in webencodings.iter_decode(iter(lambda: file.read(1 << 20), b""), fallback, errors="strict")[0]:
            *lines, unfinished = io.StringIO(unfinished + text, newline="").readlines()
            yield from lines
    except UnicodeError as error:
        raise DataError(
            f"{path} is not in the expected encoding ({error}): "
            "save it as UTF-8, or pass --encoding to tools.prepare, such as cp1252"
        ) from None
    if unfinished:
        yield unfinished


def table_rows(
    lines: Iterable[str], path: object, delimiter: str, quoted: bool = True, strict: bool = True
) -> Iterator[Row]:
    """Rows that hold something, with their cells stripped and empty ones at the end dropped."""
    # A space between a closing quote and the line's end is harmless, and strict mode would refuse it.
    stray_spaces = re.compile(rf'(?<=[^"\s{re.escape(delimiter)}]")[ ]+(?=\r?\n|\r|\Z)')
    reader = csv.reader(
        (stray_spaces.sub("", line.replace("\x1a", "")) for line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for row in reader:
            cells = [cell.strip().strip("\ufeff\u200b") for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise DataError(
                f'{path} line {line}: its quotes do not pair up ({error}). Inside quotes, write " as ""'
            ) from None


def too_many_cells(path: object, row: Row, width: int, delimiter: str) -> DataError:
    return DataError(
        f"{path} line {row.line} has {len(row.cells)} cells where others have {width}: "
        f"put quotes around a text that holds {delimiter!r}"
    )
