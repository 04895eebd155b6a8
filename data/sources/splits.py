"""Which split a file belongs to, told from its name and its folders."""

import logging
import re
from collections.abc import Collection, Sequence

from ..errors import DataError, redact
from .base import Opening
from .paths import file_name

log = logging.getLogger("triptych")
ALL = "all"  # as a source's `split`: every file, whatever its name says
_SPELLINGS = {
    "train": ("train", "training"),
    "val": ("val", "validation", "valid", "dev"),
    "test": ("test", "testing"),
}
SPLITS = tuple(_SPELLINGS)
MEANINGS = {word: split for split, words in _SPELLINGS.items() for word in words}


class MissingSplit(DataError):
    """The files are there, and none belongs to the split that is wanted."""


def missing_split(folder: str, wanted: str, present: Collection[str]) -> MissingSplit:
    there = ", ".join(sorted(present)) or "not named"
    return MissingSplit(f"{folder} has no {wanted} files; its splits are {there}. Set the source's split")


def wanted_split(opening: Opening) -> str:
    asked = (opening.config.split or opening.role).lower()
    return MEANINGS.get(asked, asked)


def split_in(name: str, also: str = "train") -> str | None:
    """The split that a name carries. The last such word counts: `pre_train_val.arrow` is for validation.

    `also` is one more word that names a split.
    """
    meanings = {also: also} | MEANINGS
    words = "|".join(map(re.escape, sorted(meanings, key=len, reverse=True)))
    found = re.findall(rf"(?<![a-z])({words})(?![a-z])", name.lower())
    return meanings[found[-1]] if found else None


def of_split(paths: list[str], folder: str, opening: Opening) -> list[str]:
    """The files whose names or subfolders carry the wanted split. Where none names any split, all of them."""
    wanted = wanted_split(opening)
    names = [_inside(path, folder) for path in paths]
    splits = [split_in(name, wanted) for name in names]
    present = set(filter(None, splits))
    if wanted in present:
        if unnamed := [name for name, split in zip(names, splits, strict=True) if split is None]:
            log.warning(
                "%s: %d files name no split and are left out, such as %s", redact(folder), len(unnamed), unnamed[0]
            )
        return [path for path, split in zip(paths, splits, strict=True) if split == wanted]
    if wanted == ALL or (not present and opening.config.split in (None, "train")):
        return paths
    raise missing_split(folder, wanted, present)


def tars_of_split(paths: list[str], folder: str, opening: Opening) -> list[str]:
    """Like `of_split`, but a folder that holds just one split is taken whole, in either role."""
    splits = [split_in(_inside(path, folder)) for path in paths]
    if opening.config.split or _are_splits(splits):
        return of_split(paths, folder, opening)
    if opening.role == "val" and set(splits) == {"train"}:
        log.warning("%s is under data.val, and the names of its shards say that they are for training", redact(folder))
    return paths


def split_folders(names: Sequence[str], also: str = "train") -> tuple[int, dict[str, str]] | None:
    """The level of these files' subfolders that divides them into splits, and the split of each folder there.

    A train is also a class of vehicle, so most folders of that level must name a split, and not all the same one.
    """
    parents = [parent.split("/") for parent in {name.rpartition("/")[0] for name in names} if parent]
    for level in range(max(map(len, parents), default=0)):
        splits = {parts[level]: split_in(parts[level], also) for parts in parents if len(parts) > level}
        if _are_splits(list(splits.values())):
            return level, {folder: split for folder, split in splits.items() if split}
    return None


def folder_at(name: str, level: int) -> str | None:
    folders = name.split("/")[:-1]
    return folders[level] if level < len(folders) else None


def _are_splits(splits: list[str | None]) -> bool:
    named = [split for split in splits if split]
    return len(set(named)) > 1 and 2 * len(named) >= len(splits)


def _inside(path: str, folder: str) -> str:
    return path[len(folder) :] if path.startswith(folder) else file_name(path)
