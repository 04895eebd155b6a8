"""JSON files that are one object with a list of `images`: COCO's captions and instances, and Karpathy's splits."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from data import BadSample, DataError
from data.row import as_text, is_empty
from data.sources.splits import split_in

from .boxes import Box, Labelled, box_questions, stated_size
from .item import Item, Options, bad_item, clean_name, media_folder, one_line, read_lines, say_columns

EXPORTED_NAME = "_annotations.coco.json"  # Roboflow puts one in each split's folder


def load_document(path: Path, options: Options) -> dict[str, Any] | None:
    """The file's content if it is such an object, and None if it holds rows."""
    first = list(itertools.islice(filter(None, map(str.strip, read_lines(path, options))), 2))
    is_lines = len(first) == 2 and first[0].endswith(("}", "},")) and first[1].startswith("{")
    if is_lines or not first or not first[0].startswith("{"):
        return None
    try:
        content = json.loads("".join(read_lines(path, options)).rstrip("\x1a\r\n\t "), strict=False)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return None
        raise DataError(f"{path} is not valid JSON at line {error.lineno}: {error.msg}") from None
    images = content.get("images")
    if not isinstance(images, list) or not all(isinstance(image, dict) for image in images):
        return None
    return content if "annotations" in content or any("sentences" in image for image in images) else None


def read_document(content: dict[str, Any], path: Path, options: Options) -> Iterator[Item]:
    try:
        if "annotations" not in content:
            yield from _karpathy(content, path, options)
        elif any("caption" in entry for entry in content["annotations"]):
            yield from _captions(content, path, options)
        else:
            yield from box_questions(_instances(content, path, options), "COCO", options)
    except (KeyError, TypeError, AttributeError) as error:
        raise _not_coco(path, error) from None


def read_exported(folder: Path, names: list[str], options: Options) -> Iterator[Item]:
    pictures = []
    for name in names:
        try:
            found = _instances(load_document(folder / name, options) or {}, folder / name, options)
        except (KeyError, TypeError, AttributeError) as error:
            raise _not_coco(folder / name, error) from None
        for picture in found:
            picture.name, picture.split = str(Path(name).parent / picture.name), split_in(str(Path(name).parent))
        pictures += found
    return box_questions(pictures, "COCO", options)


def _not_coco(path: Path, error: Exception) -> DataError:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else error
    return DataError(f"{path} is not COCO's captions or instances, nor Karpathy's file: {cause}")


def _captions(content: dict[str, Any], path: Path, options: Options) -> Iterator[Item]:
    names = {str(image["id"]): clean_name(image["file_name"]) for image in content["images"]}
    folder = media_folder(path, list(names.values()), options)
    say_columns("COCO captions", {"image": ["file_name"], "text": ["caption"]}, [], kept=False)
    for entry in content["annotations"]:
        name = names.get(str(entry["image_id"]))
        if name and entry["caption"]:
            yield _captioned(name, folder, [entry["caption"]])
        else:
            yield bad_item(f"{path} image {entry['image_id']}", "a caption is empty, or its image is not listed")


def _karpathy(content: dict[str, Any], path: Path, options: Options) -> Iterator[Item]:
    """`restval` is the part of COCO's validation set that Karpathy's split leaves for training."""
    images = content["images"]
    bare = [clean_name(image["filename"]) for image in images]
    nested = [clean_name(f"{image.get('filepath') or '.'}/{image['filename']}") for image in images]
    spread = range(0, len(images), len(images) // 50 + 1)  # the file is sorted by `filepath`
    try:
        names, folder = nested, media_folder(path, [nested[index] for index in spread], options)
    except DataError:
        names, folder = bare, media_folder(path, [bare[index] for index in spread], options)
    if not any((folder / names[index]).exists() for index in spread):
        names = bare
    say_columns("Karpathy's captions", {"image": ["filename"], "text": ["raw"], "split": ["split"]}, [], kept=False)
    for image, name in zip(images, names, strict=True):
        texts = [sentence.get("raw") or " ".join(sentence["tokens"]) for sentence in image["sentences"]]
        item = _captioned(name, folder, texts) if texts else bad_item(name, "it has no sentences")
        item.split = "train" if image.get("split") == "restval" else image.get("split")
        yield item


def _captioned(name: str, folder: Path, texts: list[Any]) -> Item:
    try:
        return Item(name, folder / name, [one_line(as_text(text)) for text in texts])
    except BadSample as bad:
        return bad_item(name, bad.detail)


def _instances(content: dict[str, Any], path: Path, options: Options) -> list[Labelled | Item]:
    named = [category for category in content["categories"] if not is_empty(category["name"])]
    classes = {str(category["id"]): str(category["name"]).strip() for category in named}
    names = [clean_name(image["file_name"]) for image in content["images"]]
    folder = media_folder(path, names, options)
    pictures: dict[str, Labelled | Item] = {
        str(image["id"]): Labelled(name, folder / name, size=stated_size(image.get("width"), image.get("height")))
        for image, name in zip(content["images"], names, strict=True)
    }
    if len(pictures) < len(names):
        raise DataError(f"{path}: several images have the same id, so their boxes cannot be told apart")
    if not content["annotations"]:
        raise DataError(f"{path} lists images, and no caption or box for any of them")
    for entry in content["annotations"]:
        number = str(entry["image_id"])
        picture = pictures.setdefault(number, bad_item(f"{path} image {number}", "it has boxes, and is not listed"))
        if isinstance(picture, Item):
            continue
        try:
            label = classes[str(entry["category_id"])]
            if int(entry.get("iscrowd") or 0):
                picture.crowded.add(label)
                continue
            x, y, width, height = map(float, entry["bbox"])
            picture.boxes.append(Box(label, (x, y, x + width, y + height)))
        except (KeyError, TypeError, ValueError):  # an answer without this box would be wrong
            problem = f"annotation {entry.get('id')} lacks the id of a named category, or a bbox of four numbers"
            pictures[number] = bad_item(f"{path} image {number}", problem)
    return list(pictures.values())
