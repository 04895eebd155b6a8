"""From a source's `path` to its shards. A new kind of source is one function, and one line in `OPENERS`."""

import dataclasses
import os
import re
from collections.abc import Callable, Sequence

from ..errors import DataError
from ..settings import DataConfig, SourceConfig
from .annotations import open_annotations
from .arrow import open_arrow
from .base import Opening, Shard, Source
from .cache import Cache
from .folder import open_folders
from .hub import open_dataset
from .kinds import find
from .paths import file_name, is_url, localise
from .tar import open_tars


def _open_demo(opening: Opening) -> list[Shard]:
    from .demo import demo_path  # it writes its files with this package

    return _open_shards(demo_path(opening.paths[0], opening.cache), opening)


OPENERS: dict[str, Callable[[Opening], list[Shard]]] = {
    "wds": open_tars,
    "datasets": open_dataset,
    "arrow": open_arrow,
    "annotations": open_annotations,
    "folder": open_folders,
    "demo": _open_demo,
}
_ONLY_FOR = {
    "config": ("datasets",),
    "revision": ("datasets",),
    "split": ("datasets", "arrow", "folder"),
    "sequential": ("wds", "datasets"),
}


def open_sources(
    configs: Sequence[SourceConfig],
    role: str,
    data: DataConfig,
    revisions: Sequence[str | None] = (),
    cache: Cache | None = None,
) -> list[Source]:
    cache = cache or Cache(data.cache_dir)
    sources: list[Source] = []
    for index, config in enumerate(configs):
        paths = [config.path] if isinstance(config.path, str) else config.path
        if not paths or not all(paths):
            raise DataError(f"data.{role}.{index}.path is empty")
        if config.root and not is_url(config.root) and not os.path.isdir(localise(config.root)):
            raise DataError(f"data.{role}.{index}.root: the folder {config.root} does not exist")
        opening = Opening(config, [], role, data.limits, cache, revisions[index] if revisions else None)
        shards = [shard for path in paths for shard in _open_shards(path, opening)]
        name = config.name or _default_name(paths[0])
        if any(source.name == name for source in sources):
            name = f"{name}_{index}"
        sources.append(Source(name, config, shards, opening.revision))
    return sources


def _open_shards(path: str, opening: Opening) -> list[Shard]:
    scheme, _, rest = path.partition("://")
    kind, path = (scheme, rest) if scheme in OPENERS and rest else (None, path)
    found = find(localise(path), kind, opening)
    if found.chosen:
        opening = dataclasses.replace(opening, config=dataclasses.replace(opening.config, split=None, config=None))
    for key, kinds in _ONLY_FOR.items():
        if getattr(opening.config, key) is not None and found.kind not in (*kinds, "demo"):
            raise DataError(f"{path}: a source of this kind ({found.kind}) has no use for `{key}`")
    opening.paths = found.paths
    return OPENERS[found.kind](opening)


def _default_name(path: str) -> str:
    """The last part of the path that is not a pattern."""
    parts = [part for part in path.partition("?")[0].rpartition("@")[2].split("/") if part.strip(".")]
    plain = [part for part in parts if not re.search(r"[*{\[:]", part)]
    return file_name(plain[-1]).partition(".")[0] if plain else "source"
