"""Sample counts from the files that tools leave beside their shards."""

import json
import posixpath
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..errors import DataError
from .paths import file_name, is_http, is_url, open_file
from .remote import is_pinned
from .shard_index import read_index
from .sharing import shared


class Listed(NamedTuple):
    samples: int
    size: int | None = None  # bytes; only our own index has it, and then an offsets file lies beside the shard


def listed_shards(paths: list[str], tries: int) -> dict[str, Listed]:
    """From our own index, OpenCLIP's `sizes.json`, timm's `_info.json` or img2dataset's `NAME_stats.json`."""
    if any(is_http(path) and "?" in path for path in paths):
        return {}  # a signed URL opens one file only
    if any(map(is_url, paths)):
        found = shared(("counts", paths), lambda: _look_up(paths, tries), all(map(is_pinned, paths)))
    else:
        found = _look_up(paths, tries)
    return {path: Listed(*listed) for path, listed in zip(paths, found, strict=True) if listed}


def _look_up(paths: list[str], tries: int) -> list[Listed | None]:
    folders = {folder: _folder_listing(folder, tries) for folder in set(map(posixpath.dirname, paths))}
    found = {path: folders[posixpath.dirname(path)].get(file_name(path)) for path in paths}

    def from_stats(path: str) -> Listed | None:
        count = _load(f"{path.removesuffix('.tar')}_stats.json", tries).get("successes")
        return None if count is None else Listed(int(count))

    rest = [path for path, listed in found.items() if listed is None]
    if rest and from_stats(rest[0]) is not None:
        with ThreadPoolExecutor(16) as pool:
            found.update(zip(rest, pool.map(from_stats, rest), strict=True))
    return [found[path] for path in paths]


def _folder_listing(folder: str, tries: int) -> dict[str, Listed]:
    if (index := read_index(folder, tries)) and index.counts:
        return {name: Listed(int(count), index.bytes.get(name)) for name, count in index.counts.items()}
    counts = _load(posixpath.join(folder, "sizes.json"), tries)
    if not counts:
        splits = _load(posixpath.join(folder, "_info.json"), tries).get("splits")
        for split in splits.values() if isinstance(splits, dict) else ():
            if isinstance(split, dict):
                counts |= dict(zip(split.get("filenames") or (), split.get("shard_lengths") or (), strict=False))
    return {name: Listed(int(count)) for name, count in counts.items() if str(count).isdigit()}


def _load(path: str, tries: int) -> dict[str, Any]:
    try:
        with open_file(path, tries) as file:
            values = json.load(file)
    except (FileNotFoundError, PermissionError):
        return {}
    except (json.JSONDecodeError, UnicodeError) as error:
        raise DataError(f"{path} is not valid JSON ({error})") from None
    return values if isinstance(values, dict) else {}
