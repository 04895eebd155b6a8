"""CSV and TSV as people save them. The column of file names shows the delimiter, and where the data starts."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from data import DataError
from data.sources.folder import MEDIA_SUFFIXES

from .item import Item, Options, bad_item, clean_name, encoding_of, media_folder, not_text

Row = tuple[int, list[str]]  # line number, cells
_DELIMITERS = ",;\t|"
_TEXT_NAMES = re.compile(r"(captions?|text|comment|description|sentence|raw|alt[ _]?text)[ _-]?\d*")
_LOOKED_AT = 500


def read_table(path: Path, options: Options) -> Iterator[Item]:
    try:
        yield from _read(path, options)
    except UnicodeError as error:
        raise not_text(path, error) from None


def _read(path: Path, options: Options) -> Iterator[Item]:
    delimiter = max(_DELIMITERS, key=lambda mark: _fit(path, mark, options))
    if not _fit(path, delimiter, options):
        raise DataError(
            f"{path}: found no column of image or video file names beside a caption, with , ; tab or | between them"
        )
    quoting = csv.QUOTE_MINIMAL
    if delimiter == "\t" and not _quotes_are_regular(path, options):
        quoting = csv.QUOTE_NONE  # many programs write TSV with no quoting, and a caption may begin with a quote
    head = list(itertools.islice(_rows(path, delimiter, options, quoting), _LOOKED_AT))
    first = next(index for index, (_, cells) in enumerate(head) if len(cells) > 1 and any(map(_names_media, cells)))
    above = [cells for _, cells in head[:first] if sum(map(bool, cells)) > 1]
    # Among the rows above the data are titles and units; the header is the one that names a caption.
    header = next(
        (cells for cells in above if any(_TEXT_NAMES.fullmatch(cell.lower()) for cell in cells)),
        above[-1] if above else [],
    )
    media, texts, label = _columns(
        path, [name.lower() for name in header], [cells for _, cells in head[first:]], options
    )
    width = len(header) or Counter(len(cells) for _, cells in head[first:]).most_common(1)[0][0]
    folder = media_folder(path, [clean_name(cells[media]) for _, cells in head[first:] if len(cells) > media], options)

    for line, cells in itertools.islice(_rows(path, delimiter, options, quoting), first, None):
        cells += [""] * (max(width, media + 1, *(column + 1 for column in texts)) - len(cells))
        if cells == header:
            continue
        if not cells[media].lower().endswith(MEDIA_SUFFIXES):
            yield bad_item(f"{path} line {line}", f"{cells[media]!r:.60} is not the name of an image or video")
        elif len(cells) > width:
            raise DataError(
                f"{path} line {line} has {len(cells)} cells where others have {width}: "
                f"put quotes around a caption that holds {delimiter!r}"
            )
        elif any(
            _names_media(later.partition(delimiter)[0]) for column in texts for later in cells[column].splitlines()[1:]
        ):
            raise DataError(
                f"{path}: the quote that opens on line {line} is never closed, and swallows the rows after it"
            )
        else:
            name = clean_name(cells[media])
            yield Item(
                name,
                folder / name,
                [cells[column] for column in texts],
                None if label is None else cells[label] or None,
            )


def _rows(
    path: Path, delimiter: str, options: Options, quoting: int = csv.QUOTE_MINIMAL, strict: bool = True
) -> Iterator[Row]:
    """Rows that hold something, with their cells stripped and empty ones at the end dropped."""
    with path.open(newline="", encoding=encoding_of(path, options)) as file:
        # A space between a closing quote and the delimiter is harmless, and strict mode would refuse it.
        lines = (
            re.sub(rf'(?<=[^"\s{re.escape(delimiter)}]")[ ]+(?=\r?\n|\r|\Z)', "", line.replace("\x1a", ""))
            for line in file
        )
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)  # type: ignore[arg-type]
        line = 1
        try:
            for row in reader:
                cells = [cell.strip().strip("\ufeff\u200b") for cell in row]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise DataError(
                    f'{path} line {line}: its quotes do not pair up ({error}). Inside quotes, write " as ""'
                ) from None


def _quotes_are_regular(path: Path, options: Options) -> bool:
    try:
        return sum(1 for _ in _rows(path, "\t", options)) > 0
    except DataError:
        return False


def _names_media(cell: str) -> bool:
    return cell.lower().endswith(MEDIA_SUFFIXES)


def _fit(path: Path, delimiter: str, options: Options) -> float:
    """How many of the first rows split into a file name and something else.

    A name that holds a delimiter counts less.
    """
    rows = itertools.islice(_rows(path, delimiter, options, strict=False), _LOOKED_AT)
    names = (next(filter(_names_media, cells), None) for _, cells in rows if len(cells) > 1)
    return sum(0.5 if set(name) & set(_DELIMITERS) else 1 for name in names if name)


def _columns(
    path: Path, header: list[str], rows: list[list[str]], options: Options
) -> tuple[int, list[int], int | None]:
    """The columns of the file name, the captions and the class label."""
    columns = [[cell for cell in column if cell] for column in itertools.zip_longest(*rows, fillvalue="")]
    listed = ", ".join(header) if header else f"1 to {len(columns)}, with no header"

    def chosen(name: str, flag: str) -> int:
        if name.lower() in header:
            return header.index(name.lower())
        if name.isdecimal() and 1 <= int(name) <= len(columns):
            return int(name) - 1
        raise DataError(f"{path} has no column {name!r} for {flag}; its columns are {listed}")

    def local_names(index: int) -> tuple[int, int]:
        return sum(_names_media(cell) and "://" not in cell for cell in columns[index]), -index

    media = (
        chosen(options.media_column, "--media-column")
        if options.media_column
        else max(range(len(columns)), key=local_names)
    )
    label = next((index for index, name in enumerate(header) if name in ("label", "class", "cls")), None)
    if options.text_column:
        return media, [chosen(options.text_column, "--text-column")], label
    texts = [index for index, name in enumerate(header) if _TEXT_NAMES.fullmatch(name)]
    if not texts:
        worded = [sum(bool(re.search(r"[^\W\d]", cell)) for cell in column) for column in columns]
        texts = [
            index
            for index, count in enumerate(worded)
            if index not in (media, label) and 2 * count > len(columns[index]) and 2 * len(columns[index]) >= len(rows)
        ]
        if len(texts) > 1 or not (texts or label is not None):
            raise DataError(
                f"{path}: cannot tell which column holds the captions; its columns are {listed}. "
                "Name one with --text-column"
            )
    return media, texts, label
