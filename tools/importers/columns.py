"""A table's columns to items. Rows with questions go by training's own rules; captions need a choice of columns."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data import DataError
from data.media.finding import kind_by_name
from data.media.kinds import medium_kind
from data.recipes.vlm.dialects.flags import flag_named
from data.row import unpacked, words_of
from data.sample import Sample
from data.settings import SourceConfig

from .item import Item, Options, bad_item, listed_splits, one_line, say_columns, stem_of
from .rows import asks_something, read_rows, source_config
from .table import Table, holds_media

# The first of these that fits any column gives the captions. A `description` beside a `caption` is something else.
_CAPTION_NAMES = [
    re.compile(rf"({names})[ _-]?\d*")
    for names in ("captions?", "te?xt", "sentence|raw", "description", "alt[ _]?text")
]
_LABEL_NAMES = ("label", "class", "cls")
_NEVER_CAPTIONS = {
    *("note", "notes", "comment", "comments", "remark", "remarks", "memo", "todo", "status", "review", "reviewer"),
    *("question", "questions", "query", "prompt", "instruction", "hint", "answer", "answers"),
    *("author", "annotator", "photographer", "credit", "license", "licence", "copyright", "source", "url", "link"),
    *("id", "key", "hash", "date", "time", "split"),
}


def read_table(path: Path, options: Options) -> Iterator[Item]:
    table = Table(path, options)
    options = _with_column_names(table, options)
    names = table.names()
    head = [Sample("", dict(zip(names, cells, strict=False)), str(path), str(path.parent)) for cells in table.head]
    config = source_config(path, options, head)
    if any(asks_something(dataclasses.replace(sample, config=config)) for sample in head):
        return read_rows(path, lambda: _whole_rows(table, config), options)
    if not table.has_media:
        raise DataError(
            f"{path}: found no column of image or video file names beside a caption, with , ; tab or | between them, "
            f"and no questions with answers (--question-column, --answer-column). Its columns are {table.listed()}"
        )
    return _captions(table, options)


def _with_column_names(table: Table, options: Options) -> Options:
    """A flag may give a column's number. `--media-column` also settles that other media are left out on purpose."""
    names = table.names()
    flags = {key: value for key, value in vars(options).items() if key.endswith("_column") and value}
    chosen: dict[str, Any] = {
        key: names[table.index_of(value, f"--{key.replace('_', '-')}")] for key, value in flags.items()
    }
    ignored = [names[table.index_of(name, "--ignore-column")] for name in options.ignore_columns]
    if options.media_column:
        with_media = [name for index, name in enumerate(names) if any(map(holds_media, table.column(index)))]
        ignored += [name for name in with_media if name not in chosen.values()]
    return dataclasses.replace(options, ignore_columns=ignored, **chosen)


def _whole_rows(table: Table, config: SourceConfig) -> Iterator[Sample]:
    names = table.names()
    lower = [name.lower() for name in names]
    shared = (
        _shared_pictures(table, lower.index("index"), lower.index("image")) if {"index", "image"} <= {*lower} else {}
    )
    for line, cells in table.rows():
        fields: dict[str, Any] = dict(zip(names, cells, strict=True))
        if shared:
            name = names[lower.index("image")]
            fields[name] = shared.get(fields[name], fields[name])
        yield _sample(table, line, fields, config)


def _shared_pictures(table: Table, index: int, image: int) -> dict[str, str]:
    """In VLMEvalKit's tables, a row's `image` may be the `index` of the row that holds the picture."""
    wanted = {cells[image] for _, cells in table.rows() if cells[image] and not holds_media(cells[image])}
    rows = table.rows() if wanted else ()
    return {cells[index]: cells[image] for _, cells in rows if cells[index] in wanted and holds_media(cells[image])}


def _captions(table: Table, options: Options) -> Iterator[Item]:
    names = table.names()
    usable = [index for index, name in enumerate(names) if name not in options.ignore_columns]
    media = names.index(options.media_column) if options.media_column else _media_column(table, usable)
    label = next((index for index in usable if names[index].lower() in _LABEL_NAMES), None)
    others = [index for index in usable if index not in (media, label)]
    texts = [names.index(options.text_column)] if options.text_column else _caption_columns(table, others, label)
    # Of the other columns, these change what a row means. The rest are notes.
    meaning = [index for index in others if index not in texts and _has_meaning(table, index)]
    chosen = {"media": [media], "text": texts, "label": [] if label is None else [label], "also": meaning}
    say_columns(
        "captions" if texts else "classes",
        {role: [names[index] for index in indices] for role, indices in chosen.items()},
        [name for index, name in enumerate(names) if not any(index in indices for indices in chosen.values())],
        kept=False,
    )
    config = SourceConfig(str(table.path), root=str(options.media) if options.media else None)

    def samples() -> Iterator[Sample | Item]:
        for line, cells in table.rows():
            if not holds_media(cells[media]):
                problem = f"{cells[media]!r:.60} is not the name of an image or video"
                yield bad_item(f"{table.path} line {line}", problem)
                continue
            fields: dict[str, Any] = {names[index]: _truth_or_text(cells[index]) for index in meaning}
            kind = "video" if medium_kind(cells[media]) == "video" else "image"
            if kind in fields:  # a second medium, which must not be written over
                fields[f"other {kind}"] = fields[kind]
            fields[kind] = cells[media]
            fields["captions"] = [one_line(text) for index in texts for text in _texts_in(cells[index])]
            fields["label"] = None if label is None else cells[label]
            yield _sample(table, line, fields, config)

    splits = listed_splits(table.path.parent.glob("*Images.txt"), options)  # as Flickr8k has them
    for item in read_rows(table.path, samples, options, bare=True, say=False):
        item.split = item.split or splits.get(stem_of(item.name))
        yield item


def _sample(table: Table, line: int, fields: dict[str, Any], config: SourceConfig) -> Sample:
    path = table.path
    return Sample(f"{path.stem}_{line}", fields, f"{path} line {line}", str(path.parent), config=config)


def _media_column(table: Table, usable: list[int]) -> int:
    """The one with the most local files or contents. Of several, the first that is named for a medium."""

    def rank(index: int) -> tuple[int, bool]:
        local = sum(holds_media(cell) and "://" not in cell for cell in table.column(index))
        return local, kind_by_name(table.names()[index]) is not None

    return max(usable, key=rank)


def _caption_columns(table: Table, others: list[int], label: int | None) -> list[int]:
    names = [name.lower() for name in table.names()]
    for pattern in _CAPTION_NAMES:
        if found := [index for index in others if pattern.fullmatch(names[index])]:
            return found
    if "comment" in names and "comment_number" in names:  # Flickr30k's table
        return [names.index("comment")]
    if label is not None:
        return []
    worded = [index for index in others if _is_worded(table, index) and names[index] != "split"]
    if len(worded) == 1 and not _is_something_else(table, worded[0]):
        return worded
    raise DataError(
        f"{table.path}: cannot tell which column holds the captions; its columns are {table.listed()}. "
        "Name one with --text-column, or name questions and answers with --question-column and --answer-column"
    )


def _is_worded(table: Table, index: int) -> bool:
    cells = table.column(index)
    with_letters = sum(bool(re.search(r"[^\W\d]", cell)) and not holds_media(cell) for cell in cells)
    return 2 * with_letters > len(cells) and 2 * len(cells) >= len(table.head)


def _is_something_else(table: Table, index: int) -> bool:
    """A question or a note, by the column's name or by its question marks."""
    return bool(words_of(table.names()[index]) & _NEVER_CAPTIONS) or _are_questions(table.column(index))


def _are_questions(cells: list[str]) -> bool:
    return 3 * sum(cell.endswith(("?", "\uff1f", "\u061f")) for cell in cells) > len(cells)


def _has_meaning(table: Table, index: int) -> bool:
    """A split, a time or a flag. A second local medium or a question is passed on too, to be refused by name."""
    name, cells = table.names()[index], table.column(index)
    if any(pattern.fullmatch(name.lower()) for pattern in _CAPTION_NAMES):
        return False
    if name.lower() == "split" or words_of(name) & {"start", "begin", "end"} or flag_named(name):
        return True
    return _are_questions(cells) or any(medium_kind(cell) and "://" not in cell for cell in cells)


def _truth_or_text(cell: str) -> bool | str:
    return {"true": True, "false": False}.get(cell.lower(), cell)


def _texts_in(cell: str) -> list[str]:
    """pandas writes a list of captions into one cell."""
    value = unpacked(cell)
    is_list = isinstance(value, list) and value and all(isinstance(item, str) for item in value)
    return value if is_list else [cell]
