"""From a source's `path` to its shards. A new kind of source is one function, and one line in `OPENERS`."""

import os
import re
from collections.abc import Callable, Sequence

from ..errors import DataError
from ..settings import DataConfig, SourceConfig
from .annotations import JSON_SUFFIXES, open_annotations
from .arrow import open_arrow
from .base import Opening, Shard, Source
from .cache import Cache
from .folder import MEDIA_SUFFIXES, open_folders
from .hub import open_dataset
from .paths import file_name, has_suffix, is_url, list_files, localise
from .tar import TAR_SUFFIXES, open_tars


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
_BY_SUFFIX = {"wds": TAR_SUFFIXES, "arrow": (".arrow",), "datasets": (".parquet",), "annotations": JSON_SUFFIXES}
_ONLY_FOR = {
    "config": ("datasets",),
    "revision": ("datasets",),
    "split": ("datasets", "arrow"),
    "sequential": ("wds", "datasets"),
}


def open_sources(
    configs: Sequence[SourceConfig], role: str, data: DataConfig, revisions: Sequence[str | None] = ()
) -> list[Source]:
    cache = Cache(data.cache_dir)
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
    kind, path = (scheme, rest) if scheme in OPENERS and rest else (_kind_of(localise(path), opening), path)
    for key, kinds in _ONLY_FOR.items():
        if getattr(opening.config, key) is not None and kind not in (*kinds, "demo"):
            raise DataError(f"{path}: a source of this kind ({kind}) has no use for `{key}`")
    opening.paths = [localise(path)]
    return OPENERS[kind](opening)


def _kind_of(path: str, opening: Opening) -> str:
    if not os.path.isdir(path):
        for kind, suffixes in _BY_SUFFIX.items():
            if has_suffix(path.rstrip("}"), suffixes):
                return kind
        if os.path.exists(path):
            raise DataError(
                f"{path} is not a tar, Arrow, parquet or JSON file, nor a folder: convert it with tools.prepare"
            )
        if not is_url(path):
            raise DataError(f"{path} does not exist")
    try:
        names = list_files(path, opening.limits.network_tries) if is_url(path) else os.listdir(path)
    except OSError as error:
        raise DataError(f"cannot list {path} ({error})") from None
    for kind in ("arrow", "wds", "datasets"):
        if any(has_suffix(name, _BY_SUFFIX[kind]) for name in names):
            if any(has_suffix(name, MEDIA_SUFFIXES) for name in names):
                raise DataError(
                    f"{path} holds pictures and also {_BY_SUFFIX[kind][0]} files: "
                    f"write {kind}:// or folder:// before it"
                )
            return kind
    return "folder"


def _default_name(path: str) -> str:
    """The last part of the path that is not a pattern."""
    parts = [part for part in path.partition("?")[0].rpartition("@")[2].split("/") if part.strip(".")]
    plain = [part for part in parts if not re.search(r"[*{\[:]", part)]
    return file_name(plain[-1]).partition(".")[0] if plain else "source"
