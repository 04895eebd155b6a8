"""CSV and TSV as people save them. The column of media shows the delimiter, and where the data starts."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from data import DataError
from data.media.kinds import is_held, medium_kind
from data.row import unpacked
from data.sources.delimited import DELIMITERS, Row, table_rows, too_many_cells
from data.sources.metadata import MEDIA_SUFFIXES

from .item import Options, read_lines

LOOKED_AT = 500
_HEADER_WORDS = re.compile(r"(captions?|text|comment|description|sentence|raw|alt[ _]?text|question|answer)[ _-]?\d*")
# Flickr's token files number each picture's captions: `a.jpg#0`.
_CAPTION_NUMBER = re.compile(
    rf"(?i)^([^\t#]+(?:{'|'.join(map(re.escape, MEDIA_SUFFIXES))}))#\d+(?:[ \t]*([,;|])|[ \t]+)"
)


class Table:
    def __init__(self, path: Path, options: Options) -> None:
        self.path, self.options = path, options
        self.delimiter = max(DELIMITERS, key=self._rows_with_media)
        self.has_media = self._rows_with_media(self.delimiter) > 0
        if not self.has_media:
            self.delimiter = max(DELIMITERS, key=self._rows_of_one_width)
        # Many programs write TSV with no quoting, and a caption may begin with a quote.
        self.quoted = self.delimiter != "\t" or self._quotes_are_regular()
        head = list(itertools.islice(self._all_rows(self.delimiter, self.quoted), LOOKED_AT))
        self.header, self._first = self._find_header(head)
        self.head = [cells for _, cells in head[self._first :]]
        self.width = len(self.header) or max(Counter(map(len, self.head)).most_common(1), default=(0,))[0]
        if not self.header and self.has_media:  # the last cells may be empty in most rows
            self.width = max(self.width, 2)

    def rows(self) -> Iterator[Row]:
        """The rows of data, each with a cell for every column."""
        for row in itertools.islice(self._all_rows(self.delimiter, self.quoted), self._first, None):
            if row.cells == self.header:  # where tables were joined
                continue
            if len(row.cells) > self.width and (not self.has_media or any(map(holds_media, row.cells))):
                raise too_many_cells(self.path, row, self.width, self.delimiter)
            if any(self._starts_a_row(line) for cell in row.cells for line in cell.splitlines()[1:]):
                raise DataError(
                    f"{self.path}: the quote that opens on line {row.line} is never closed, "
                    "and swallows the rows after it"
                )
            yield Row(row.line, (row.cells + [""] * self.width)[: self.width])

    def column(self, index: int) -> list[str]:
        """Its cells that hold something, among the first rows."""
        return [cells[index] for cells in self.head if len(cells) > index and cells[index]]

    def names(self) -> list[str]:
        """A different name for each column. One that the header does not name has its number."""
        lower = [name.lower() for name in self.header]
        return [
            self.header[index]
            if self.header and lower[index] and lower.index(lower[index]) == index
            else str(index + 1)
            for index in range(self.width)
        ]

    def index_of(self, name: str, flag: str) -> int:
        lower = [known.lower() for known in self.header]
        if name.strip().lower() in lower:
            return lower.index(name.strip().lower())
        if name.isdecimal() and 1 <= int(name) <= self.width:
            return int(name) - 1
        raise DataError(f"{self.path} has no column {name!r} for {flag}; its columns are {self.listed()}")

    def listed(self) -> str:
        return ", ".join(self.header).lower() if self.header else f"1 to {self.width}, with no header"

    def _find_header(self, head: list[Row]) -> tuple[list[str], int]:
        """The header, which may be empty, and the place of the first row of data."""
        wide = [index for index, (_, cells) in enumerate(head) if sum(map(bool, cells)) > 1]
        if not self.has_media:
            return (head[wide[0]].cells, wide[0] + 1) if wide else ([], len(head))
        first = next(index for index, (_, cells) in enumerate(head) if len(cells) > 1 and any(map(holds_media, cells)))
        # Among the rows above the data are titles and units; the header is the one that names a text.
        above = [index for index in wide if index < first]
        naming = [index for index in above if any(_HEADER_WORDS.fullmatch(cell.lower()) for cell in head[index].cells)]
        if not above:
            return [], first
        place = naming[0] if naming else above[-1]
        # Rows that are only text may come before the first with a medium. A row of units has no empty cell there.
        media = next(index for index, cell in enumerate(head[first].cells) if holds_media(cell))
        while first > place + 1 and not "".join(head[first - 1].cells[media : media + 1]):
            first -= 1
        return head[place].cells, first

    def _all_rows(self, delimiter: str, quoted: bool = True, strict: bool = True) -> Iterator[Row]:
        lines = read_lines(self.path, self.options)
        lines = (_CAPTION_NUMBER.sub(lambda found: found[1] + (found[2] or "\t"), line) for line in lines)
        return table_rows(lines, self.path, delimiter, quoted, strict)

    def _first_cells(self, delimiter: str) -> list[list[str]]:
        return [cells for _, cells in itertools.islice(self._all_rows(delimiter, strict=False), LOOKED_AT)]

    def _rows_with_media(self, delimiter: str) -> float:
        """How many of the first rows split into a medium and something else. A name with a delimiter counts less."""
        names = (next(filter(holds_media, cells), None) for cells in self._first_cells(delimiter) if len(cells) > 1)
        return sum(0.5 if set(name) & set(DELIMITERS) else 1 for name in names if name)

    def _rows_of_one_width(self, delimiter: str) -> int:
        widths = Counter(len(cells) for cells in self._first_cells(delimiter) if len(cells) > 1)
        return max(widths.values(), default=0)

    def _quotes_are_regular(self) -> bool:
        try:
            return sum(1 for _ in self._all_rows("\t")) > 0
        except DataError:
            return False

    def _starts_a_row(self, line: str) -> bool:
        first, delimiter, _ = line.partition(self.delimiter)
        return bool(delimiter) and first.lower().endswith(MEDIA_SUFFIXES)


def holds_media(cell: str) -> bool:
    """A file's name or its content in base64, or a list of either."""
    value = unpacked(cell)
    value = value[0] if isinstance(value, list) and value else value
    if not isinstance(value, str):
        return False
    return value.lower().endswith(MEDIA_SUFFIXES) or (is_held(value) and medium_kind(value) in ("image", "video"))
