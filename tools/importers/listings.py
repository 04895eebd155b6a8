"""Folders with sidecar captions, JSON rows, and COCO's captions file."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from data import BadSample, DataError
from data.sample import Sample, as_text, parse_json
from data.settings import DataConfig, SourceConfig
from data.sources import open_sources
from data.sources.base import Source

from .item import Item, Options, bad_item, clean_name, media_folder

_NAME_FIELDS = ("file_name", "filename", "file", "path", "image_path")


def read_folder(folder: Path) -> Iterator[Item]:
    for sample in _open(SourceConfig(f"folder://{folder}")):
        try:
            yield Item(sample.key, folder / sample.key, sample.captions(), sample.fields.get("label"))
        except BadSample as bad:
            yield bad_item(str(folder / sample.key), bad.detail)


def read_json(path: Path, options: Options) -> Iterator[Item]:
    if _is_coco(path):
        yield from _read_coco(path, options)
        return
    source = _open(
        SourceConfig(f"annotations://{path}", image_field=options.media_column, text_field=options.text_column)
    )
    head = [_row_item(sample) for sample in itertools.islice(source, 50)]
    if all(item.problem for item in head):
        raise DataError(f"{head[0].name}: {head[0].problem}" if head else f"{path} has no rows")
    folder = media_folder(path, [item.name for item in head if not item.problem], options)
    for item in map(_row_item, source):
        yield item._replace(path=folder / item.name)


def _open(config: SourceConfig) -> Source:
    return open_sources([config], "train", DataConfig())[0]


def _row_item(sample: Sample) -> Item:
    try:
        if sample.find("conversation") is not None:
            raise DataError(
                f"{sample.origin} is a conversation. Such files train as they are: put the file in data.train"
            )
        name = (
            sample.find("image") or sample.find("video") or next(filter(None, map(sample.row.get, _NAME_FIELDS)), None)
        )
        name = name[0] if isinstance(name, list) and len(name) == 1 else name
        label, fields = sample.label(), ", ".join(sample.fields)
        if not isinstance(name, str):
            return bad_item(sample.origin, f"no field with one file name among {fields}; --media-column names it")
        if not sample.captions() and label is None:
            return bad_item(sample.origin, f"no caption among {fields}; --text-column names its field")
        return Item(clean_name(name), Path(), sample.captions(), None if label is None else str(label))
    except BadSample as bad:
        return bad_item(sample.origin, bad.detail)


def _is_coco(path: Path) -> bool:
    """One object that starts with one of COCO's sections, where other files start with a list or a row."""
    with path.open("rb") as file:
        start = file.read(400).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    return bool(
        re.match(rb'\{\s*"(info"\s*:\s*\{|licenses"|type"\s*:\s*"captions"|(images|annotations)"\s*:\s*\[\s*\{)', start)
    )


def _read_coco(path: Path, options: Options) -> Iterator[Item]:
    content = parse_json(path.read_bytes(), str(path))
    try:
        names = {str(image["id"]): clean_name(image["file_name"]) for image in content["images"]}
        captions = [(str(entry["image_id"]), entry["caption"]) for entry in content["annotations"]]
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is not a COCO captions file: it lacks {error}") from None
    folder = media_folder(path, list(names.values()), options)
    for image, caption in captions:
        if image in names and caption:
            yield Item(names[image], folder / names[image], [as_text(caption)])
        else:
            yield bad_item(f"{path} image {image}", "a caption is empty, or its image is not listed")
