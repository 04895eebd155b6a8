"""Files that people bring in place of data: archives that are still packed, and Git LFS pointers."""

import functools
import os

from ..errors import DataError
from .paths import has_suffix, is_url

ARCHIVE_SUFFIXES = (".zip", ".7z", ".rar", ".tar.xz", ".txz", ".tar.bz2", ".tbz2", ".tar.zst", ".zst", ".xz", ".bz2")
_SIGNATURES = (b"PK\x03\x04", b"7z\xbc\xaf", b"Rar!\x1a", b"\xfd7zXZ", b"BZh91AY&SY", b"\x28\xb5\x2f\xfd")
LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "a Git LFS pointer in place of the file: run `git lfs pull` in its repository"


def unpack_advice(name: str) -> str:
    return "unzip it first" if has_suffix(name, (".zip",)) else "unpack it first"


def refuse_stand_in(path: str) -> None:
    """Stop at an archive or an LFS pointer. The content of a local file decides, and the name of a remote one."""
    start = b""
    if not is_url(path) and os.path.isfile(path) and os.access(path, os.R_OK):
        with open(path, "rb") as file:
            start = file.read(32)
    if start.startswith(LFS_POINTER):
        raise DataError(f"{path} is {LFS_ADVICE}")
    if start.startswith(_SIGNATURES) or has_suffix(path, ARCHIVE_SUFFIXES):
        advice = unpack_advice(".zip" if start.startswith(b"PK") else path)
        raise DataError(f"{path} is an archive of a kind that is not read: {advice}")


@functools.lru_cache(64)
def archive_hint(folder: str) -> str:
    """A sentence to add where media are missing, if an archive lies in the local folder that should hold them."""
    try:
        names = sorted(os.listdir(folder or "."))
    except OSError:
        return ""
    packed = [name for name in names if has_suffix(name, (*ARCHIVE_SUFFIXES, ".tgz", ".tar.gz"))]
    return f". {packed[0]} lies in {folder or 'this folder'}: {unpack_advice(packed[0])}" if packed else ""
