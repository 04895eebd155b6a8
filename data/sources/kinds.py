"""What kind of source a path is, and which of a folder's files hold its samples."""

import os
import posixpath
import re
from typing import NamedTuple

from ..errors import DataError
from .annotations import JSON_SUFFIXES
from .archives import ARCHIVE_SUFFIXES, refuse_stand_in
from .base import Opening
from .dataset_folders import STATE_FILE, card_files, listed_files, saved_files
from .folder import MEDIA_SUFFIXES, is_img2dataset
from .metadata import is_metadata
from .passed_over import is_paperwork, passed_over_note, report
from .paths import expand, has_suffix, is_http, is_url, list_files
from .splits import of_split, tars_of_split
from .tar import TAR_SUFFIXES

SUFFIXES = {"arrow": (".arrow",), "wds": TAR_SUFFIXES, "datasets": (".parquet",), "annotations": JSON_SUFFIXES}
_TABLES = ("arrow", "wds", "datasets")  # in order of precedence: tars come with parquet files that describe them
_CARD_PICTURES = 20  # a dataset's README may show this many, and they are not its data


class Found(NamedTuple):
    kind: str
    paths: list[str]
    chosen: bool = False  # the source's `split` and `config` have been applied


def find(path: str, kind: str | None, opening: Opening) -> Found:
    """`kind` is the one that the path's scheme named, if it had one."""
    if kind and kind not in _TABLES:
        return Found(kind, [path])
    by_suffix = next((name for name, suffixes in SUFFIXES.items() if has_suffix(path.rstrip("}"), suffixes)), None)
    if os.path.isdir(path) or (not by_suffix and kind != "datasets" and _is_remote_folder(path, kind)):
        return _in_folder(path, kind, opening)
    refuse_stand_in(path)
    if kind := kind or by_suffix:
        return _in_pattern(path, kind, opening)
    if os.path.exists(path):
        raise DataError(
            f"{path} is not a tar, Arrow, parquet or JSON file, nor a folder: convert it with tools.prepare"
        )
    raise DataError(f"{path} does not exist")


def _is_remote_folder(path: str, kind: str | None) -> bool:
    """With a kind given, a URL without its suffix may also be one file, or a pattern."""
    if not is_url(path) or has_suffix(path, ARCHIVE_SUFFIXES):
        return False
    return kind is None or (not re.search(r"[*?{\[]", path) and (not is_http(path) or path.endswith("/")))


def _in_pattern(path: str, kind: str, opening: Opening) -> Found:
    """A file, a glob, a brace range or a Hub name. What it spells out is taken whole, unless `split` is set."""
    tries = opening.limits.network_tries
    if kind == "wds" and opening.config.split:
        return Found(kind, of_split(expand([path], TAR_SUFFIXES, tries), path, opening), chosen=True)
    if kind == "arrow" and not os.path.isfile(path):
        paths = _without_leftovers(expand([path], SUFFIXES[kind], tries), opening)
        whole = path.endswith(".arrow") and not opening.config.split
        return Found(kind, paths if whole else of_split(paths, path, opening), chosen=True)
    return Found(kind, [path])


def _in_folder(folder: str, kind: str | None, opening: Opening) -> Found:
    remote = is_url(folder)
    try:
        top = list_files(folder, opening.limits.network_tries) if remote else os.listdir(folder)
    except OSError as error:
        raise DataError(f"cannot list {folder} ({error})") from None
    if kind != "wds" and (saved := saved_files(folder, top, opening)) is not None:
        return Found("arrow", saved, chosen=True)
    if kind == "datasets":
        return Found(kind, [folder])
    names = top if remote else list_files(folder, 1)
    visible = names if remote else [name for name in names if "/" not in name]
    if kind is None and (opening.config.config or not _table_kind(visible)) and not remote:
        listed = card_files(folder, opening) or []
        has_media = any(has_suffix(path, MEDIA_SUFFIXES) for path in listed)
        if not has_media and (listed_kind := _table_kind(listed, *_TABLES, "annotations")):
            paths = [path for path in listed if has_suffix(path, SUFFIXES[listed_kind]) and not is_paperwork(path)]
            refuse_stand_in(paths[0])
            return Found(listed_kind, paths, chosen=True)
        if has_media and opening.config.config:
            raise DataError(f"{folder}: that configuration is a folder of media. Give that folder as the source's path")
    kind = kind or _kind_of_files(folder, names, visible, opening)
    if kind == "folder" or opening.config.config:
        return Found(kind, [folder])
    return Found(kind, _files_of(folder, kind, names, opening), chosen=True)


def _kind_of_files(folder: str, names: list[str], visible: list[str], opening: Opening) -> str:
    """`visible` are the files that decide first: those at the top of a local folder."""
    media = [name for name in names if has_suffix(name, MEDIA_SUFFIXES)]
    if media and is_img2dataset(names):
        return "folder"
    if media and not (opening.config.image_field or opening.config.video_field):
        visible = [name for name in visible if not is_metadata(name)]
    if kind := _table_kind(visible):
        if any(has_suffix(name, MEDIA_SUFFIXES) for name in visible):
            if all(is_metadata(name) for name in visible if has_suffix(name, SUFFIXES[kind])):
                return "folder"
            raise DataError(
                f"{folder} holds pictures and also {SUFFIXES[kind][0]} files: write {kind}:// or folder:// before it"
            )
        return kind
    data = [name for name in names if not is_paperwork(name) and not (media and is_metadata(name))]
    if media:
        illustrated = "README.md" in names and len(media) <= _CARD_PICTURES and not any(map(is_metadata, names))
        return (illustrated and _table_kind(data)) or "folder"
    if kind := _table_kind(data):
        return kind
    still_packed = any(has_suffix(name, ARCHIVE_SUFFIXES) for name in names)
    return (not still_packed and _table_kind(data, "annotations")) or "folder"


def _files_of(folder: str, kind: str, names: list[str], opening: Opening) -> list[str]:
    """The wanted split's files of one kind. Those of other kinds are reported."""
    own = [name for name in names if has_suffix(name, SUFFIXES[kind]) and not is_paperwork(name)]
    if not own:
        raise DataError(f"{folder} matches no {', '.join(SUFFIXES[kind])} files")
    describing = (".parquet",) if kind == "wds" else ()
    maybe_named_in_rows = () if kind == "wds" else MEDIA_SUFFIXES
    others = (name for name in names if not has_suffix(name, SUFFIXES[kind] + describing + maybe_named_in_rows))
    paths = [posixpath.join(folder, name) for name in own]
    if kind == "arrow":
        paths = _without_leftovers(paths, opening)
    paths = (tars_of_split if kind == "wds" else of_split)(paths, folder, opening)
    refuse_stand_in(paths[0])
    report(folder, passed_over_note(others))
    return paths


def _without_leftovers(paths: list[str], opening: Opening) -> list[str]:
    """Of the Arrow files in a local folder that `save_to_disk` wrote, only those that belong to the dataset."""
    folders = {posixpath.dirname(path) for path in paths}
    saved = {folder: listed_files(folder, opening) for folder in folders if os.path.isfile(f"{folder}/{STATE_FILE}")}
    return [path for path in paths if (listed := saved.get(posixpath.dirname(path))) is None or path in listed]


def _table_kind(names: list[str], *kinds: str) -> str | None:
    return next((kind for kind in kinds or _TABLES if any(has_suffix(name, SUFFIXES[kind]) for name in names)), None)
