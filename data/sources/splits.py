"""Which split a file belongs to, told from its name and its folders."""

import logging
import re

from ..errors import DataError, redact
from .base import Opening
from .paths import file_name

log = logging.getLogger("triptych")
_SPLITS = {"train": ("train", "training"), "val": ("val", "validation", "valid", "dev"), "test": ("test", "testing")}


def of_split(paths: list[str], folder: str, opening: Opening) -> list[str]:
    """The files whose names or subfolders carry the wanted split. Where none names any split, all of them."""
    inside = [path[len(folder) :] if path.startswith(folder) else file_name(path) for path in paths]

    asked = (opening.config.split or opening.role).lower()
    meaning = {word: split for split, words in _SPLITS.items() for word in words}
    wanted = meaning.setdefault(asked, asked)
    word = re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, sorted(meaning, key=len, reverse=True)))})(?![a-z])")
    # The last such word counts: `pre_train_val.arrow` is for validation.
    splits = [meaning[found[-1]] if (found := word.findall(name.lower())) else None for name in inside]
    present = sorted(set(filter(None, splits)))
    if wanted in present:
        if unnamed := [name for name, split in zip(inside, splits, strict=True) if split is None]:
            log.warning(
                "%s: %d files name no split and are left out, such as %s", redact(folder), len(unnamed), unnamed[0]
            )
        return [path for path, split in zip(paths, splits, strict=True) if split == wanted]
    if not present and opening.config.split in (None, "train"):
        return paths
    raise DataError(
        f"{folder} has no {wanted} files; its splits are {', '.join(present) or 'not named'}. Set the source's split"
    )
