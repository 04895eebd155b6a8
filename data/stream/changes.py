"""Notices that a run's data changed. Cursors are positions, so a resume needs the same rows in the same order."""

import hashlib
import os
from pathlib import Path
from typing import Any

from ..errors import DataError
from ..sources.base import Shard, Source
from ..sources.cache import Cache, read_range
from ..sources.data_file import SPOT_CHECKS, spread, stamp
from ..sources.paths import file_name, is_url
from ..sources.remote import is_pinned
from ..sources.sharing import digest
from . import format1
from .lane import Cursor, first_cursor
from .reader import ReaderCursor
from .room import leaves

Identity = dict[str, Any]
_LOCAL_BYTES, _LOCAL_FILES, _SPOTS_A_FILE = 64 << 20, 64, 16  # read from one source, once
_SPOT_ROWS = 64


def identity_of(source: Source, cache: Cache) -> Identity:
    """It leaves out folders and times, so that the same data in another place is the same."""
    local = [path for shard in source.shards if (path := local_file(shard))]
    remote = [shard.file for shard in source.shards if shard.file and shard.file.is_remote]
    changeable = [file for file in remote if not is_pinned(file.path)]
    evidence = [
        [file_name(file.path) for file in remote],
        [shard.count for shard in source.shards if not shard.file or not shard.file.is_remote],
        [file.head() for file in spread(changeable, SPOT_CHECKS)],
        _digest_of_files(local, cache),
        _digest_of_rows(source) if len(local) + len(remote) < len(source.shards) else None,
    ]
    return {
        "name": source.name,
        "files": len(source.shards),
        "size": source.size,
        "seekable": source.seekable,
        "digest": digest((source.size, evidence))[:16],
        "revision": source.revision,
    }


def local_file(shard: Shard) -> str | None:
    """The file on this machine that has the shard's rows, if there is one."""
    path = getattr(shard, "local", shard.path)
    return path if not is_url(path) and os.path.isfile(path) else None


def match_counts(source: Source, stored: Identity) -> None:
    """The order depends on whether the size is known, so that stays as it was at the first launch."""
    if stored["size"] is None and source.size is not None:
        source.forget_counts()
    elif stored["size"] is not None and source.size is None:
        source.count_rows()


def has_changed(source: Source, stored: Identity, role: str, accepted: list[str]) -> bool:
    """True for a change that the config accepts. Any other is refused."""
    now, is_format_1 = source.identity, "name" not in stored
    if stored["digest"] == (format1.digest(source) if is_format_1 else now["digest"]):
        return False
    token = f"{role}-{now['digest'][:8]}"
    if token in accepted:
        return True
    if (stored["files"], stored["size"]) == (now["files"], now["size"]):
        how = "as many files and samples, with other content or in another order"
    else:
        how = f"{stored['files']} files and {stored['size']} samples then, {now['files']} and {now['size']} now"
    raise DataError(
        f"the files of {role} source {source.name} changed since the checkpoint ({how}). Restore them; or, if the "
        f"change is meant, go on with data.accept_changed=[{','.join([*accepted, token])}]; or start anew with "
        "resume=false"
    )


def begin_new_pass(cursors: dict[str, Cursor], lanes: int, sources: int, numbers: list[int]) -> dict[str, Cursor]:
    """Cursors in which every lane starts the same, unused pass over the sources with these numbers."""
    fresh = first_cursor(sources)
    old = {str(lane): cursors.get(str(lane), fresh) for lane in range(lanes)}
    epoch = 1 + max(ReaderCursor(*cursor["readers"][number]).epoch for cursor in old.values() for number in numbers)
    start = tuple(ReaderCursor(epoch))
    return {
        lane: cursor
        | {
            "readers": [start if number in numbers else tuple(at) for number, at in enumerate(cursor["readers"])],
            "ahead": [0 if number in numbers else count for number, count in enumerate(cursor["ahead"])],
            "waiting": [sample for sample in cursor["waiting"] if sample[0] not in numbers],
        }
        for lane, cursor in old.items()
    }


def _digest_of_files(paths: list[str], cache: Cache) -> str | None:
    """Every file's size, with all of a small source's bytes, or evenly spread parts of a large one's."""
    if not paths:
        return None
    stamps = [stamp(path) for path in paths]
    sizes = [size for _, size, _ in stamps]

    def build(target: Path) -> None:
        content = hashlib.sha256(repr(sizes).encode())
        small = sum(sizes) <= _LOCAL_BYTES
        chosen = stamps if small else spread(stamps, _LOCAL_FILES)
        for path, size, _ in chosen:
            part = size if small else _LOCAL_BYTES // len(chosen) // _SPOTS_A_FILE
            for start in spread(range(0, size, part or 1), _SPOTS_A_FILE):
                content.update(read_range(path, start, part))
        target.write_text(content.hexdigest())

    return cache.entry("content", stamps, build).read_text()


def _digest_of_rows(source: Source) -> str:
    """For shards that are not one file each, such as folders."""
    if source.seekable:
        samples = [source.get(position) for position in spread(range(source.size or 0), _SPOT_ROWS)]
    else:
        samples = list(source.first(_SPOT_ROWS))
    plain = bytes | str | int | float
    return digest([(each.key, [leaf for leaf in leaves(each.fields) if isinstance(leaf, plain)]) for each in samples])
