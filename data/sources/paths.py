"""Paths and URLs: expanding, listing and opening them. Nothing goes through a shell."""

import glob
import gzip
import io
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

import fsspec
from braceexpand import braceexpand

from ..errors import DataError, redact
from .remote import RemoteFile
from .retries import with_retries
from .sharing import shared


def is_url(path: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", path) is not None


def is_http(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def localise(path: str) -> str:
    return os.path.expanduser(path.removeprefix("file://"))


def has_suffix(path: str, suffixes: tuple[str, ...]) -> bool:
    return (path.partition("?")[0] if is_http(path) else path).lower().endswith(suffixes)


def file_name(path: str) -> str:
    return posixpath.basename((path.partition("?")[0] if is_http(path) else path).rstrip("/"))


def is_hidden(path: str) -> bool:
    """Dot files, and what macOS leaves in folders and archives."""
    return any(part == "__MACOSX" or (part.startswith(".") and part not in (".", "..")) for part in path.split("/"))


def open_file(path: str, tries: int) -> io.BufferedReader:
    return io.BufferedReader(RemoteFile(path, tries), 1 << 16) if is_url(path) else open(path, "rb")


@contextmanager
def open_shard(path: str, tries: int, gunzip: bool = False) -> Iterator[IO[bytes]]:
    """A file that a source cannot do without, so its absence ends the run."""
    try:
        with open_file(path, tries) as file:
            unpacked: Any = gzip.GzipFile(fileobj=file) if gunzip and file.peek(2)[:2] == b"\x1f\x8b" else file
            yield unpacked
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise DataError(f"cannot read {path} ({error.strerror or error})") from None


def list_files(folder: str, tries: int) -> list[str]:
    """Every visible file below a folder, relative to it and sorted."""
    if is_url(folder):
        found = shared(("listing", folder), lambda: _find(folder, tries))
        return sorted(path for path in found if not is_hidden(path))
    found = []
    for parent, folders, names in os.walk(folder, onerror=_refuse_unreadable, followlinks=True):
        here = os.path.realpath(parent) + os.sep
        # A link to a folder further up would never end.
        folders[:] = [
            n for n in folders if not is_hidden(n) and not here.startswith(os.path.realpath(f"{parent}/{n}") + os.sep)
        ]
        prefix = "" if parent == folder else os.path.relpath(parent, folder) + "/"
        found += [prefix + name for name in names if not name.startswith(".")]
    return sorted(found)


def expand(patterns: Sequence[str], suffixes: tuple[str, ...], tries: int) -> list[str]:
    """Files, folders, globs and brace ranges to a list of files. Folders and globs give those with `suffixes`."""
    files = []
    for pattern in map(localise, patterns):
        try:
            paths = [pattern] if os.path.exists(pattern) else list(braceexpand(pattern))
        except ValueError:
            raise DataError(f"{pattern} has unbalanced braces") from None
        for path in paths:
            try:
                files += _matches(path, suffixes, tries)
            except (FileNotFoundError, PermissionError) as error:
                raise DataError(f"cannot list {path} ({error})") from None
    return files


def _matches(path: str, suffixes: tuple[str, ...], tries: int) -> list[str]:
    wild = re.search(
        r"[*?\[]", path.partition("?")[0].split("/", 3)[-1] if is_http(path) else path
    ) and not os.path.exists(path)
    if wild and is_url(path):
        has_secret = redact(path) != path  # the matches would carry it into the cache
        found = _glob(path, tries) if has_secret else shared(("glob", path), lambda: _glob(path, tries))
    elif wild:
        found = glob.glob(path, recursive=True)
    elif os.path.isdir(path) or (
        is_url(path) and not has_suffix(path, suffixes) and (not is_http(path) or path.endswith("/"))
    ):
        found = [posixpath.join(path, name) for name in list_files(path, tries)]
    elif is_url(path) or os.path.exists(path):
        return [path]
    else:
        raise DataError(f"{path} does not exist")
    fitting = sorted(match for match in found if has_suffix(match, suffixes) and not is_hidden(file_name(match)))
    if not fitting:
        raise DataError(f"{path} matches no {', '.join(suffixes)} files")
    return fitting


def _find(folder: str, tries: int) -> list[str]:
    system, root = _file_system(folder)
    return [posixpath.relpath(path, root) for path in with_retries(lambda: system.find(root), folder, tries)]


def _glob(url: str, tries: int) -> list[str]:
    system, pattern = _file_system(url)
    return [system.unstrip_protocol(match) for match in with_retries(lambda: system.glob(pattern), url, tries)]


def _refuse_unreadable(error: OSError) -> None:
    raise DataError(f"cannot list {error.filename} ({error.strerror})")


def _file_system(url: str) -> tuple[Any, str]:
    try:
        return fsspec.url_to_fs(url)
    except (ValueError, ImportError) as error:
        raise DataError(f"cannot open {url} ({error})") from None
