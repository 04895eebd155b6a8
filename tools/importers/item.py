"""What importers share: their result, their options, and the search for the media folder."""

import codecs
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from data import DataError


class Item(NamedTuple):
    name: str  # the media file as the input names it; items of one name become one sample
    path: Path
    captions: list[str]
    label: str | None = None
    group: str | None = None  # items of one group stay on one side of the split; by default the name
    problem: str | None = None  # why this part of the input is skipped


def bad_item(where: str, problem: str) -> Item:
    return Item(where, Path(), [], problem=problem)


@dataclass
class Options:
    media: Path | None = None
    media_column: str | None = None
    text_column: str | None = None
    encoding: str | None = None


def clean_name(name: str) -> str:
    return name.strip().replace("\\", "/").removeprefix("./")


def media_folder(listing: Path, names: list[str], options: Options) -> Path:
    """`--media`, or else the one folder beside the listing that holds its first files."""
    if options.media:
        if not options.media.is_dir():
            raise DataError(f"--media: the folder {options.media} does not exist")
        return options.media
    nearby = [listing.parent, *sorted(path for path in listing.parent.iterdir() if os.path.isdir(path))]
    holding = [folder for folder in nearby if any(os.path.isfile(folder / name) for name in names[:50])]
    if holding[:1] == nearby[:1] or len(holding) == 1:
        return holding[0]
    found = f"both {holding[0]} and {holding[1]} hold" if holding else "no folder beside it holds"
    raise DataError(
        f"{listing}: {found} files such as {names[0] if names else 'those it names'}. Give the folder with --media"
    )


def encoding_of(path: Path, options: Options) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    try:
        return (
            "utf-8-sig"
            if not options.encoding or start[:3] == codecs.BOM_UTF8
            else codecs.lookup(options.encoding).name
        )
    except LookupError:
        raise DataError(f"--encoding {options.encoding} is not known") from None


def not_text(path: Path, error: UnicodeError) -> DataError:
    return DataError(
        f"{path} is not in the expected encoding ({error}): save it as UTF-8, or pass --encoding, such as cp1252"
    )
