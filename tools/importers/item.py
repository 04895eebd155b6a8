"""What importers share: their result, their options, and the search for the media folder."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from data import DataError
from data.sources.archives import archive_hint
from data.sources.delimited import text_lines
from data.sources.metadata import MEDIA_SUFFIXES, VIDEO_SUFFIXES
from data.sources.paths import has_suffix
from data.sources.splits import split_in

MARK = re.compile("\0medium (\\d+)\0")  # in an item's row, it stands for one of the item's media


class Medium(NamedTuple):
    kind: str  # "image" or "video"
    name: str  # the same for the same picture, in whichever row
    place: str | bytes  # a path, or the content


@dataclass
class Item:
    """Captions or a class for one medium, or else a whole `row`, such as a conversation."""

    name: str  # its file as the input names it, or its row's identifier
    path: Path = Path()  # a short way to give `media`, for one file
    captions: list[str] = field(default_factory=list)  # those of all items with one medium and class become one sample
    label: str | None = None
    group: str | None = None  # items of one group stay on one side of the split, as do those that share a medium
    problem: str | None = None  # why this part of the input is skipped
    media: list[Medium] = field(default_factory=list)
    label_name: str | None = None  # where `label` is a class number, and the input names it
    row: dict[str, Any] | None = None
    box_media: list[int] = field(default_factory=list)  # for each box in pixels of the row's `objects`, its medium
    split: str | None = None  # as the input names it

    def __post_init__(self) -> None:
        if self.path.name and not self.media:
            kind = "video" if has_suffix(self.path.name, VIDEO_SUFFIXES) else "image"
            self.media = [Medium(kind, self.name, str(self.path))]
        elif len(self.media) == 1 and isinstance(place := self.media[0].place, str):
            self.path = Path(place)

    # Programs may treat an item as the named tuple of its first six fields.

    def __iter__(self) -> Iterator[Any]:
        return iter((self.name, self.path, self.captions, self.label, self.group, self.problem))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def _replace(self, **changes: Any) -> "Item":
        if "path" in changes:  # the media follow from it
            changes.setdefault("media", [])
        return replace(self, **changes)


def mark_for(index: int) -> str:
    return f"\0medium {index}\0"


def bad_item(where: str, problem: str) -> Item:
    return Item(where, problem=problem)


@dataclass
class Options:
    media: Path | None = None
    media_column: str | None = None
    text_column: str | None = None
    encoding: str | None = None
    question_column: str | None = None
    answer_column: str | None = None
    ignore_columns: list[str] = field(default_factory=list)
    config: str | None = None
    find: str = "both"
    absent: int = 1
    box_frame: str = "auto"
    seed: int = 0


def say_columns(layout: str, chosen: dict[str, list[str]], left: Iterable[str], kept: bool) -> None:
    """`kept` says whether the columns that are left over are still stored."""
    roles = "; ".join(f"{role} = {', '.join(names)}" for role, names in chosen.items() if names)
    print(f"layout: {layout}\ncolumns chosen: {roles}")
    if left := list(left):
        print(f"columns left{' (stored, not trained on)' if kept else ' out'}: {', '.join(left)}")


def clean_name(name: str) -> str:
    return posixpath.normpath(name.strip().replace("\\", "/"))


def row_name(identifier: str) -> str:
    """A row's identifier may be any text, and becomes a file's name in a shard."""
    return re.sub(r"[^\w-]", "_", identifier)[:150]


def one_line(caption: str) -> str:
    """For inputs whose line feeds and runs of spaces are accidents of typing."""
    return " ".join(caption.split())


def read_lines(path: Path, options: Options) -> Iterator[str]:
    with path.open("rb") as file:
        yield from text_lines(file, path, options.encoding)


def media_folder(listing: Path, names: list[str], options: Options) -> Path:
    """`--media`, or else the one folder near the listing that holds its first files."""
    if options.media:
        return options.media
    home = listing.parent
    beside = _subfolders(home)
    # COCO keeps `annotations/` beside `train2017/`, and YOLO's copy of it has `images/train2017/`.
    further = [home.absolute().parent, *_subfolders(home.absolute().parent), *_subfolders(home / "images")]
    further += _subfolders(home.absolute().parent / "images")
    holding: list[Path] = []
    for nearby in ([home], beside, further if home.absolute().name.lower().startswith("annot") else []):
        holding = holding or [folder for folder in nearby if any(os.path.exists(folder / name) for name in names[:50])]
    if len(holding) == 1:
        return holding[0]
    found = f"both {holding[0]} and {holding[1]} hold" if holding else "no folder beside it holds"
    advice = (not holding and archive_hint(str(home))) or ". Give the folder with --media"
    raise DataError(f"{listing}: {found} files such as {names[0] if names else 'those it names'}{advice}")


def listed_splits(lists: Iterable[Path], options: Options) -> dict[str, str]:
    """Each picture's split, by its name without the suffix, from files such as `train.txt` that name one a line."""
    splits: dict[str, str] = {}
    for path in sorted(lists):
        if split := split_in(path.stem.removesuffix("Images")):  # Flickr8k's are `Flickr_8k.devImages.txt`
            splits |= {stem_of(line.strip()): split for line in read_lines(path, options) if line.strip()}
    return splits


def stem_of(name: str) -> str:
    name = posixpath.basename(clean_name(name))
    return posixpath.splitext(name)[0] if has_suffix(name, MEDIA_SUFFIXES) else name


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if os.path.isdir(path))
