"""`datasets://`: the `datasets` library resolves a name to files, and our own readers stream them by position.

Its iterators lose their shuffle buffer on a resume, and shard themselves a second time inside workers.
"""

import dataclasses
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..errors import DataError
from .annotations import JSON_SUFFIXES, AnnotationShard, StreamedLines
from .arrow import ArrowShard
from .base import Opening, Shard
from .data_file import look_at
from .parquet import open_parquet
from .paths import expand, file_name, has_suffix, is_url, localise
from .retries import with_retries
from .sharing import shared
from .splits import of_split
from .tar import TAR_SUFFIXES, open_tars

_KINDS = ((".parquet",), TAR_SUFFIXES, (".arrow",), JSON_SUFFIXES)
_ALL = sum(_KINDS, ())


def open_dataset(opening: Opening) -> list[Shard]:
    limits, tries = opening.limits, opening.limits.network_tries
    paths = [path for name in opening.paths for path in _files(localise(name), opening)]
    if all(has_suffix(path, TAR_SUFFIXES) for path in paths):
        return open_tars(dataclasses.replace(opening, paths=paths))

    tables = {shard.path: shard for shard in open_parquet([p for p in paths if has_suffix(p, (".parquet",))], opening)}

    def open_one(path: str) -> Shard:
        if path in tables:
            return tables[path]
        if has_suffix(path, (".arrow",)):
            return ArrowShard(path, opening.cache.local_copy(path, tries))
        if is_url(path) and has_suffix(path, (".jsonl", ".ndjson", ".jsonl.gz")):
            return StreamedLines(path, limits, opening.cache)
        if has_suffix(path, JSON_SUFFIXES):
            return AnnotationShard(path, limits, opening.cache)
        raise DataError(
            f"{path} cannot be streamed: only parquet, tar, Arrow and JSON can. Download the dataset and use its folder"
        )

    with ThreadPoolExecutor(8 if is_url(paths[0]) else 1) as pool:
        shards = list(pool.map(open_one, paths))
    look_at([shard.file for shard in shards if isinstance(shard, StreamedLines)], all_up_to=64)
    return shards


def _files(name: str, opening: Opening) -> list[str]:
    on_hub = re.fullmatch(r"[\w-][\w.-]*(/[\w.-]+)?", name) and not os.path.exists(name) and not has_suffix(name, _ALL)
    if on_hub or (opening.config.config and os.path.isdir(name)):
        return _resolve(name, opening, bool(on_hub))
    if opening.config.config or opening.config.revision:
        raise DataError(f"{name}: config and revision only apply to a dataset on the Hub")
    found = expand([name], _ALL, opening.limits.network_tries)
    # Tars come with parquet and JSON files that only describe them, and tables with JSON ones.
    kind = next((kind for kind in (TAR_SUFFIXES, *_KINDS) if any(has_suffix(path, kind) for path in found)), None)
    found = [path for path in found if kind is None or has_suffix(path, kind)]
    found = [path for path in found if file_name(path) not in ("dataset_info.json", "dataset_infos.json")] or found
    return found if has_suffix(name, _ALL) and not opening.config.split else of_split(found, name, opening)


def _resolve(name: str, opening: Opening, on_hub: bool) -> list[str]:
    config, tries = opening.config, opening.limits.network_tries
    try:
        if on_hub and not isinstance(config.path, str) and len(config.path) > 1:
            raise DataError("a source pins one revision: give each Hub dataset a source of its own")
        splits = _hub_splits(name, opening, tries) if on_hub else _splits(name, config.config, None)
    except (FileNotFoundError, PermissionError) as error:
        raise DataError(
            f"{name} is not a local folder, and the Hub does not give it out ({error}). Check the name and revision. "
            "If it is gated or private, "
            f"accept its terms at https://huggingface.co/datasets/{name} and run `hf auth login`"
        ) from None
    except (ValueError, OSError) as error:
        raise DataError(f"cannot resolve the dataset {name}: {error}") from None
    usual = ("validation", "val", "train") if opening.role == "val" else ("train",)
    split = config.split or next((split for split in usual if split in splits), "train")
    if split not in splits:
        raise DataError(f"the dataset {name} has no split {split!r}; it has {', '.join(splits)}")
    return splits[split]


def _hub_splits(name: str, opening: Opening, tries: int) -> dict[str, list[str]]:
    """The files of a commit never change, so they are listed once for all processes and launches."""
    from huggingface_hub import HfApi

    api, config = HfApi(), opening.config

    def ask(question: Callable[[], Any], *about: object, lasting: bool = False) -> Any:
        return shared((api.endpoint, name, about), lambda: with_retries(question, name, tries), lasting)

    if not opening.revision:
        opening.revision = ask(lambda: api.dataset_info(name, revision=config.revision).sha, "commit", config.revision)
    ask(lambda: api.auth_check(name, repo_type="dataset"), "access")
    revision = opening.revision
    return ask(lambda: _splits(name, config.config, revision), "files", config.config, revision, lasting=True)


def _splits(name: str, config: str | None, revision: str | None) -> dict[str, list[str]]:
    import datasets

    files = datasets.load_dataset_builder(name, config, revision=revision).config.data_files
    return {str(split): [str(path) for path in paths] for split, paths in files.items()}
