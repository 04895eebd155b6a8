"""ICDAR and SynthText ground truth. An image's words become one caption."""

import re
from collections.abc import Iterator
from pathlib import Path

from data import DataError
from data.sources.folder import MEDIA_SUFFIXES
from data.sources.paths import has_suffix, list_files

from .item import Item, Options, bad_item, clean_name, one_line, read_lines

_NUMBER = r"\s*-?\d+(?:\.\d+)?\s*"
_QUAD = re.compile(rf"(?:{_NUMBER},){{8}}(.*)")
_BOX = re.compile(rf'(?:{_NUMBER}[, ]){{4}}\s*"(.*)"\s*')  # the 2013 set: two corners and a quoted word


def icdar_files(names: list[str]) -> list[str]:
    return [name for name in names if re.fullmatch(r"gt_.+\.txt", Path(name).name, re.IGNORECASE)]


def read_icdar(folder: Path, ground_truth: list[str], options: Options) -> Iterator[Item]:
    root = options.media or folder
    images: dict[str, list[str]] = {}
    for name in list_files(str(root), 1):
        if has_suffix(name, MEDIA_SUFFIXES):
            images.setdefault(Path(name).stem, []).append(name)
    if not images:
        raise DataError(f"{root} holds ground truth but no images: give their folder with --media")
    for name in ground_truth:
        path, matches = folder / name, images.get(Path(name).stem[3:], [])
        if len(matches) > 1:
            raise DataError(f"{path} fits both {matches[0]} and {matches[1]}: prepare one split at a time")
        lines = [line.rstrip("\r\n") for line in read_lines(path, options) if line.strip(" \t\r\n\x1a,")]
        if all(line.endswith(",") for line in lines) and len(lines) > 1:  # a spreadsheet's empty last column
            lines = [line[:-1] for line in lines]
        found = [_QUAD.fullmatch(line) or _BOX.fullmatch(line) for line in lines]
        words = [word for match in found if match and (word := match[1].strip()).rstrip(",") not in ("###", "")]
        if None in found:
            yield bad_item(str(path), f"{lines[found.index(None)]!r:.80} is not x1,y1,...,x4,y4,text")
        elif not matches or not words:
            yield bad_item(str(path), "it has no readable word" if matches else "its image is missing")
        else:
            yield Item(Path(matches[0]).name, root / matches[0], [one_line(" ".join(words))])


def read_synthtext(path: Path, options: Options) -> Iterator[Item]:
    from scipy.io import loadmat
    from scipy.io.matlab import MatReadError

    try:
        content = loadmat(path, variable_names=("imnames", "txt"))  # the boxes are most of the file, and are not needed
        names, texts = content["imnames"].ravel(), content["txt"].ravel()
    except (MatReadError, OSError, ValueError, KeyError, NotImplementedError) as error:
        raise DataError(f"{path} is not SynthText's gt.mat with `imnames` and `txt` ({error!r})") from None
    for cell, lines in zip(names, texts, strict=True):
        name = clean_name(str(cell.ravel()[0]))
        words = [word for line in lines.ravel() for word in str(line).split()]
        # `8/ballet_106_0.jpg` is rendering 0 on the background `ballet_106`, which other folders use too.
        background = Path(name).stem.rpartition("_")[0] or name
        if words:
            yield Item(name, (options.media or path.parent) / name, [" ".join(words)], group=background)
        else:
            yield bad_item(name, "it has no words")
