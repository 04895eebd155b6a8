"""YOLO: a text file a picture, with a class number and a box from 0 to 1 on each line."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from data import DataError
from data.sources.folder import is_yolo_label
from data.sources.metadata import MEDIA_SUFFIXES
from data.sources.paths import has_suffix, list_files
from data.sources.splits import SPLITS, folder_at, split_folders

from .boxes import Box, Labelled, box_questions
from .item import Item, Options, bad_item, clean_name, listed_splits, read_lines, stem_of

_NAME_FILES = re.compile(r"(.*/)?(classes\.txt|[^/]*\.names|_darknet\.labels)", re.IGNORECASE)


def yolo_labels(folder: Path, names: list[str], options: Options) -> dict[str, str | None]:
    """Each picture's label file, if this is a YOLO folder. Pictures are named from `--media`, if it is given."""
    texts = {name[:-4]: name for name in names if has_suffix(name, (".txt",))}
    pictures = list_files(str(options.media), 1) if options.media else names
    labels = {name: _label_of(name, texts) for name in pictures if has_suffix(name, MEDIA_SUFFIXES)}
    found = [name for name in labels.values() if name and (folder / name).stat().st_size > 2][:20]
    try:
        fitting = sum(is_yolo_label("".join(read_lines(folder / name, options))) for name in found)
    except DataError:
        return {}  # captions in another encoding, which their own reader reports
    return labels if 2 * fitting > len(found) else {}


def read_yolo(
    folder: Path, names: list[str], labels: dict[str, str | None], options: Options, settings_file: Path | None = None
) -> Iterator[Item]:
    settings = _settings([settings_file] if settings_file else [folder / name for name in names], options)
    classes = _classes(settings, folder, names, options)
    splits = _splits(settings, folder, list(labels), options)
    # A picture without a label file shows nothing, unless nobody labelled its whole folder.
    labelled_folders = {posixpath.dirname(name) for name, label in labels.items() if label}
    root = options.media or folder
    pictures: list[Labelled | Item] = []
    for name, label in labels.items():
        try:
            if posixpath.dirname(name) not in labelled_folders:
                raise ValueError("no picture of its folder has a label file")
            lines = [line for line in read_lines(folder / label, options) if line.strip(" \t\r\n\x1a")] if label else []
            boxes = [_box(line, classes, "kpt_shape" in settings) for line in lines]
            pictures.append(Labelled(name, root / name, boxes, normalised=True, split=splits.get(name)))
        except ValueError as error:
            pictures.append(bad_item(str(folder / label if label else root / name), str(error)))
    if unlabelled := sum(
        label is None and posixpath.dirname(name) in labelled_folders for name, label in labels.items()
    ):
        print(f"pictures without a label file, which in YOLO's layout show nothing: {unlabelled}")
    return box_questions(pictures, "YOLO", options)


def _label_of(picture: str, texts: dict[str, str]) -> str | None:
    """Beside the picture, or at the same place under `labels` as the picture has under `images`."""
    stem = posixpath.splitext(picture)[0]
    mirrored = re.sub(r"(?i)^(.*/|)(jpeg)?images/", r"\1labels/", stem)
    return texts.get(mirrored) or texts.get(f"labels/{stem}") or texts.get(stem)


def _settings(paths: list[Path], options: Options) -> dict[str, Any]:
    found = {}
    for path in paths:
        if path.suffix.lower() in (".yaml", ".yml"):
            try:
                # As plain text, since YAML would read a class named `no` or `on` as a truth value.
                content = yaml.load("".join(read_lines(path, options)), yaml.BaseLoader)
            except yaml.YAMLError as error:
                raise DataError(f"{path} is not valid YAML ({error})") from None
            if isinstance(content, dict) and isinstance(content.get("names"), list | dict):
                found[path] = content
    if len({repr(content["names"]) for content in found.values()}) > 1:
        raise DataError(f"{' and '.join(map(str, found))} name different classes: give one of them as INPUT")
    return next(iter(found.values()), {})


def _classes(settings: dict[str, Any], folder: Path, names: list[str], options: Options) -> dict[str, str]:
    """By their numbers, as text."""
    listed = settings.get("names")
    if listed is None and (name := next(filter(_NAME_FILES.fullmatch, names), None)):
        listed = "".join(read_lines(folder / name, options)).strip(" \t\r\n\x1a").splitlines()
    if listed is None:
        raise DataError(f"{folder} holds YOLO boxes, and no data.yaml or classes.txt that names their classes")
    numbered = listed.items() if isinstance(listed, dict) else enumerate(listed)
    return {str(number): str(name).strip() for number, name in numbered}


def _splits(settings: dict[str, Any], folder: Path, pictures: list[str], options: Options) -> dict[str, str | None]:
    """By the folders that the settings name, else by the folders' own names, else by lists such as `train.txt`."""
    level, by_folder = split_folders(pictures) or (0, {})
    listed = listed_splits(folder.glob("*.txt"), options)
    stated: dict[str, str] = {}
    for split in reversed(SPLITS):  # small sets name one folder for everything, which then trains
        value = settings.get(split) or []
        stated |= {
            clean_name(path).lstrip("./") + "/": split for path in ([value] if isinstance(value, str) else value)
        }
    return {
        name: next((split for start, split in stated.items() if name.startswith(start)), None)
        or by_folder.get(folder_at(name, level) or "")
        or listed.get(stem_of(name))
        for name in pictures
    }


def _box(line: str, classes: dict[str, str], has_keypoints: bool) -> Box:
    """A line is a centre and a size, perhaps with a confidence or keypoints after them, or else an outline."""
    try:
        number, *values = map(float, line.split())
    except ValueError:
        raise ValueError(f"{line.strip()!r:.60} is not a class and numbers, with spaces between them") from None
    if not classes.get(f"{number:g}"):
        raise ValueError(f"class {number:g} is not among the {len(classes)} that are named")
    if len(values) in (4, 5) or (has_keypoints and len(values) > 4):
        x, y, width, height = values[:4]
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    elif len(values) >= 6 and len(values) % 2 == 0:
        corners = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    else:
        raise ValueError(f"{line.strip()!r:.60} is neither a box nor an outline")
    return Box(classes[f"{number:g}"], corners)
