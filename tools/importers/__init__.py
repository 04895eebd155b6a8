"""What tools.prepare can read. Each importer yields an `Item` for every caption or file that it finds."""

from collections.abc import Iterator
from pathlib import Path

from data import DataError

from .item import Item, Options
from .listings import read_folder, read_json
from .scene_text import icdar_files, read_icdar, read_synthtext
from .table import read_table

__all__ = ["Item", "Options", "read_items"]


def read_items(path: Path, options: Options) -> Iterator[Item]:
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if path.is_dir():
        return read_icdar(path, options) if icdar_files(path) else read_folder(path)
    if path.suffix.lower() == ".mat":
        return read_synthtext(path, options)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return read_json(path, options)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise DataError(f"{path} is a spreadsheet: save it as CSV")
    return read_table(path, options)
