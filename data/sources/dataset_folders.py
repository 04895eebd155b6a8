"""Folders in the layouts of the `datasets` library: what `save_to_disk` wrote, and clones of Hub datasets."""

import glob
import json
import os
import posixpath
from collections.abc import Collection
from typing import Any

import yaml

from ..errors import DataError
from .base import Opening
from .paths import file_name, is_hidden, open_shard
from .splits import ALL, missing_split, split_in, wanted_split

STATE_FILE, SPLITS_FILE = "state.json", "dataset_dict.json"


def saved_files(folder: str, names: Collection[str], opening: Opening) -> list[str] | None:
    """The Arrow files of the wanted split, if `save_to_disk` wrote this folder. `names` are the files in it.

    `map` and `filter` leave their results beside them, so only those that `state.json` lists are the dataset.
    """
    if SPLITS_FILE in names:
        present = _read_json(posixpath.join(folder, SPLITS_FILE), opening).get("splits", [])
        folders = [posixpath.join(folder, split) for split in _choose_splits(folder, present, opening)]
        return [path for part in folders for path in listed_files(part, opening) or []]
    if STATE_FILE in names and (paths := listed_files(folder, opening)) is not None:
        if opening.config.split and wanted_split(opening) not in (ALL, split_in(file_name(folder)) or "train"):
            raise missing_split(folder, wanted_split(opening), [])
        return paths
    return None


def listed_files(folder: str, opening: Opening) -> list[str] | None:
    """None if the folder's `state.json` is another program's."""
    path = posixpath.join(folder, STATE_FILE)
    state = _read_json(path, opening)
    if "_data_files" not in state:
        return None
    if state.get("_indices_data_files"):
        raise DataError(f"{path} selects its rows through an index: load it with `datasets` and save it again")
    try:
        return [posixpath.join(folder, entry["filename"]) for entry in state["_data_files"]]
    except (KeyError, TypeError):
        raise DataError(f"{path} is damaged: its _data_files do not each have a filename") from None


def card_files(folder: str, opening: Opening) -> list[str] | None:
    """The files of the wanted configuration and split, if the README of a local clone lists them."""
    configs = {str(config.get("config_name", "default")): config for config in _card_configs(folder)}
    if not configs:
        return None
    marked = [name for name, config in configs.items() if config.get("default") or name == "default"]
    defaults = list(configs) if len(configs) == 1 else marked
    name = opening.config.config or (defaults[0] if defaults else None)
    if name not in configs:
        asked = f"no configuration {name!r}" if name else "several configurations"
        raise DataError(f"{folder} has {asked}: set the source's config to one of {', '.join(configs)}")
    base = os.path.join(folder, configs[name].get("data_dir") or "")
    patterns = _patterns_by_split(configs[name].get("data_files"))
    if not patterns:
        return _glob(base, "**") if configs[name].get("data_dir") else None
    paths = []
    for split in _choose_splits(folder, list(patterns), opening):
        for pattern in patterns[split]:
            if not (found := _glob(base, pattern)):
                raise DataError(f"{folder}: its README lists {pattern} for {split}, and no such file is there")
            paths += found
    return paths


def _choose_splits(folder: str, present: list[str], opening: Opening) -> list[str]:
    """Among splits with names of their own, such as `train_sft`: the exact name, or the only one that means it."""
    wanted = wanted_split(opening)
    exact = [name for name in present if name.lower() == (opening.config.split or opening.role).lower()]
    fitting = exact or [name for name in present if split_in(name) == wanted]
    if len(fitting) == 1:
        return fitting
    if wanted == ALL:
        return present
    if fitting:
        raise DataError(f"{folder} has several {wanted} splits: set the source's split to {' or '.join(fitting)}")
    raise missing_split(folder, wanted, present)


def _card_configs(folder: str) -> list[dict[str, Any]]:
    path = os.path.join(folder, "README.md")
    if not os.path.isfile(path):
        return []
    with open(path, "rb") as file:
        try:
            front_matter = next(yaml.safe_load_all(file), None)  # the text after it is never parsed
        except yaml.YAMLError:
            return []
    configs = front_matter.get("configs") if isinstance(front_matter, dict) else None
    return [config for config in configs if isinstance(config, dict)] if isinstance(configs, list) else []


def _patterns_by_split(data_files: Any) -> dict[str, list[str]]:
    """`data_files` is a pattern, a list of them, or a list of `{split, path}`."""
    patterns: dict[str, list[str]] = {}
    for entry in _as_list(data_files or []):
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        patterns.setdefault(str(split), []).extend(map(str, _as_list(paths)))
    return patterns


def _glob(base: str, pattern: str) -> list[str]:
    found = glob.glob(pattern, root_dir=base, recursive=True)
    paths = (os.path.join(base, name) for name in found if not is_hidden(name))
    return sorted(filter(os.path.isfile, paths))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _read_json(path: str, opening: Opening) -> dict[str, Any]:
    with open_shard(path, opening.limits.network_tries) as file:
        try:
            content = json.loads(file.read())
        except ValueError as error:
            raise DataError(f"{path} is not valid JSON ({error})") from None
    return content if isinstance(content, dict) else {}
