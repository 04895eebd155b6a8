"""What lies beside the shards that we write, so that a reader need not scan them.

- `shards.index` is JSON: the format's version, each shard's `counts` and `bytes`, and the writer's own `about`.
- `NAME.offsets`, beside `NAME.tar`, has the byte at which each sample starts, and then the byte at which the last one
  ends, as little-endian 64-bit integers.

Format 1 had only the counts, in `shards.json`. The `datasets` library takes a file with that suffix for the data.
"""

import json
import posixpath
import struct
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..errors import DataError
from .paths import open_file

FORMAT = 2
INDEX_FILE, FORMAT_1_FILE, OFFSETS_SUFFIX = "shards.index", "shards.json", ".offsets"
# Globs for everything that a `ShardWriter` of any release leaves in its folder.
SHARD_FILES = ("*.tar", f"*{OFFSETS_SUFFIX}", INDEX_FILE, FORMAT_1_FILE)


@dataclass
class ShardIndex:
    format: int = FORMAT
    counts: dict[str, int] = field(default_factory=dict)  # samples, by the shard's file name
    bytes: dict[str, int] = field(default_factory=dict)  # a shard that is listed here has an offsets file
    about: dict[str, Any] = field(default_factory=dict)


def read_index(folder: str, tries: int = 1) -> ShardIndex | None:
    """The index of a local or remote folder, in either format. None if it has none."""
    for name in (INDEX_FILE, FORMAT_1_FILE):
        path = posixpath.join(folder, name)
        try:
            with open_file(path, tries) as file:
                return parse_index(file.read(), path)
        except (FileNotFoundError, PermissionError):
            continue
    return None


def parse_index(content: bytes, path: str) -> ShardIndex | None:
    """None for a `shards.json` that another program wrote."""
    try:
        stored = json.loads(content)
    except ValueError as error:
        raise DataError(f"{path} is not valid JSON ({error})") from None
    if not isinstance(stored, dict):
        return None
    version = stored.get("format", 1)
    if isinstance(version, int) and version > FORMAT:
        raise DataError(f"{path} was written by a later release: upgrade Triptych")
    if not isinstance(stored.get("counts"), dict):
        return None
    return ShardIndex(version, stored["counts"], stored.get("bytes", {}), stored.get("about", {}))


def offsets_path(shard: str) -> str:
    return shard.removesuffix(".tar") + OFFSETS_SUFFIX


def parse_offsets(content: bytes) -> list[int]:
    return [offset for (offset,) in struct.iter_unpack("<q", content)]


def record_shard(shard: Path, size: int, offsets: list[int], about: dict[str, Any]) -> None:
    """Add a shard to its folder's index. Several processes may do so at once."""
    _replace(Path(offsets_path(str(shard))), struct.pack(f"<{len(offsets)}q", *offsets))
    with FileLock(shard.with_name(f".{INDEX_FILE}.lock")):
        index = read_index(str(shard.parent)) or ShardIndex(about=about)
        if index.about != about:
            raise DataError(f"{shard.parent} holds shards that were written with {index.about}, not with {about}")
        counts = index.counts | {shard.name: len(offsets) - 1}
        sizes = index.bytes | {shard.name: size}
        index = ShardIndex(FORMAT, dict(sorted(counts.items())), dict(sorted(sizes.items())), about)
        _replace(shard.with_name(INDEX_FILE), json.dumps(asdict(index), indent=1).encode())


def _replace(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)
