"""What tools.prepare can read. Each importer yields an `Item` for every caption, file or row that it finds."""

from collections.abc import Iterator
from pathlib import Path

from data import DataError
from data.sources.annotations import JSON_SUFFIXES
from data.sources.archives import refuse_stand_in
from data.sources.paths import file_name, has_suffix, list_files
from data.sources.tar import TAR_SUFFIXES

from .coco import EXPORTED_NAME, load_document, read_document, read_exported
from .columns import read_table
from .item import Item, Medium, Options
from .scene_text import icdar_files, read_icdar, read_synthtext
from .sources import read_source
from .voc import read_voc, voc_files
from .yolo import read_yolo, yolo_labels

__all__ = ["Item", "Medium", "Options", "read_items"]


def read_items(path: Path, options: Options) -> Iterator[Item]:
    if not path.exists():
        raise DataError(f"{path} does not exist")
    if options.media and not options.media.is_dir():
        raise DataError(f"--media: the folder {options.media} does not exist")
    if path.is_dir():
        return _read_folder(path, options)
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise DataError(f"{path} is a spreadsheet: save it as CSV")
    refuse_stand_in(str(path))
    if suffix == ".mat":
        return read_synthtext(path, options)
    if suffix in (".yaml", ".yml", ".xml"):
        return _read_boxes_beside(path, options)
    if suffix == ".json" and (content := load_document(path, options)):
        return read_document(content, path, options)
    if has_suffix(path.name, (*JSON_SUFFIXES, *TAR_SUFFIXES, ".parquet", ".arrow")):
        return read_source(path, options)
    if suffix == ".gz":
        raise DataError(f"{path} is compressed: unpack it first")
    return read_table(path, options)


def _read_folder(folder: Path, options: Options) -> Iterator[Item]:
    names = list_files(str(folder), 1)
    if ground_truth := icdar_files(names):
        return read_icdar(folder, ground_truth, options)
    if exported := [name for name in names if file_name(name) == EXPORTED_NAME]:
        return read_exported(folder, exported, options)
    if annotations := voc_files(folder, names, options):
        return read_voc(folder, annotations, options)
    if labels := yolo_labels(folder, names, options):
        return read_yolo(folder, names, labels, options)
    return read_source(folder, options)


def _read_boxes_beside(path: Path, options: Options) -> Iterator[Item]:
    names = list_files(str(path.parent), 1)
    if path.suffix.lower() != ".xml" and (labels := yolo_labels(path.parent, names, options)):
        return read_yolo(path.parent, names, labels, options, settings_file=path)
    raise DataError(f"{path}: for boxes, give the folder that holds the pictures and their Pascal VOC or YOLO files")
