"""A folder of images or videos: flat, a folder a class or a folder a split, with sidecar files or a metadata file."""

import hashlib
import itertools
import json
import posixpath
import re
from pathlib import Path
from typing import Any

from ..errors import BadSample, DataError
from ..sample import Sample
from .annotations import AnnotationShard
from .archives import ARCHIVE_SUFFIXES, unpack_advice
from .base import Opening, Shard
from .cache import stamp
from .metadata import MEDIA_SUFFIXES, VIDEO_SUFFIXES, as_json, is_metadata, link_media, read_metadata
from .passed_over import describe_files, passed_over_note, report
from .paths import has_suffix, is_url, list_files, open_file
from .splits import ALL, folder_at, missing_split, split_folders, split_in, wanted_split

__all__ = ["MEDIA_SUFFIXES", "FolderShard", "is_img2dataset", "is_yolo_label", "open_folders"]
_LISTING_FORMAT = 2
_SIDECARS = {".txt": "txt", ".caption": "txt", ".json": "json"}  # by suffix, the field that each gives
_SHARE = r"-?([01]|[01]?\.\d+|\d(\.\d+)?e-\d+)"
_YOLO_LINE = re.compile(rf"(?=.*\.)\W*\d+(\.0*)?([\s,]+{_SHARE}){{4}}([\s,][-\d.e\s,]*)?")


class FolderShard(Shard):
    """The listing is kept as an annotation file in the cache, so no worker holds it."""

    seekable = True

    def __init__(self, folder: str, opening: Opening) -> None:
        self.path, self.tries = folder, opening.limits.network_tries
        listing = _Listing(folder, opening)
        entry = opening.cache.entry("folder", listing.identity(), listing.write)
        self.listing = AnnotationShard(str(entry / "rows.jsonl"), opening.limits, opening.cache)
        self.count = self.listing.count
        about = json.loads((entry / "about.json").read_bytes())
        self.class_names = about["class_names"]
        report(folder, *about["notes"])

    def get(self, row: int) -> Sample:
        listed = self.listing.get(row)
        entry = listed.fields
        origin = posixpath.join(self.path, entry["origin"]) if "origin" in entry else self.path
        sample = Sample(entry.get("key", str(row)), entry.get("fields", {}), origin, self.path)
        sample.class_names = self.class_names
        sample.error = BadSample(*entry["error"]) if "error" in entry else listed.error
        for field, name in entry.get("sidecars", {}).items():
            try:
                with open_file(posixpath.join(self.path, name), self.tries) as file:
                    sample.fields[field] = file.read()
            except OSError as error:
                sample.error = BadSample("missing_file", f"{name}: {error}")
        return sample


class _Listing:
    """Works out the samples of one split of a folder, in the order of their file names."""

    def __init__(self, folder: str, opening: Opening) -> None:
        self.folder, self.opening = folder, opening
        self.names = list_files(folder, opening.limits.network_tries)
        self.media = [name for name in self.names if has_suffix(name, MEDIA_SUFFIXES)]
        if not self.media:
            raise nothing_to_read(folder, self.names)
        self.downloaded = is_img2dataset(self.names)
        self.level: int | None
        self.level, self.splits = split_folders(self.media, wanted_split(opening)) or (None, {})
        self.wanted = self._choose_split()
        self.metadata = [name for name in self.names if is_metadata(name) and not self._in_other_split(name)]
        self.notes: list[str | None] = []
        self.class_names: dict[str, list[str]] = {}
        self.used: set[str] = set()
        self.sidecars = self._find_sidecars()
        self.unwanted = self._unwanted_sidecar()

    def identity(self) -> object:
        """All that the listing depends on. Sidecars are read when they are drawn."""
        digest = hashlib.sha256("\0".join(self.names).encode(errors="surrogateescape"))
        for name in self.metadata:
            path = posixpath.join(self.folder, name)
            digest.update(self._read(name) if is_url(path) else repr(stamp(path)).encode())
        return _LISTING_FORMAT, self.folder, self.wanted, self.unwanted, digest.hexdigest()

    def write(self, target: Path) -> None:
        target.mkdir()
        with (target / "rows.jsonl").open("w") as file:
            for entry in self._entries():
                name = entry["key"]
                found = self.sidecars.get(name, {}) | self.sidecars.get(posixpath.splitext(name)[0], {})
                found.pop(self.unwanted or "", None)
                self.used.update(found.values())
                if "fields" in entry and (label := self._label(name)):
                    entry["fields"] = _with_label(entry["fields"], label)
                file.write(json.dumps(entry | {"sidecars": found}, default=as_json) + "\n")
        unread = [name for name in self.names if name not in self.used and not self._in_other_split(name)]
        if self.downloaded:
            unread = [name for name in unread if not has_suffix(name, (".parquet",))]
        about = {"notes": [*self.notes, passed_over_note(unread)], "class_names": self.class_names}
        (target / "about.json").write_text(json.dumps(about))

    def _choose_split(self) -> str:
        wanted, asked = wanted_split(self.opening), self.opening.config.split
        if wanted == ALL or wanted in self.splits.values():
            return wanted
        present = set(self.splits.values())
        if not present:  # the whole folder may be one split: all its media lie in `train/`, say
            named = {split_in(parent, wanted) for parent in {posixpath.dirname(name) for name in self.media}}
            present = {split for split in named if split} if len(named) == 1 else set()
            if not asked or wanted in (present or {"train"}):
                return ALL
        raise missing_split(self.folder, wanted, present)

    def _split_of(self, name: str) -> str | None:
        return None if self.level is None else self.splits.get(folder_at(name, self.level) or "")

    def _in_other_split(self, name: str) -> bool:
        return self.wanted != ALL and self._split_of(name) not in (None, self.wanted)

    def _is_wanted(self, name: str) -> bool:
        return self.wanted in (ALL, self._split_of(name))

    def _entries(self) -> list[dict[str, Any]]:
        """A metadata file decides which of the media below it are samples. Elsewhere each file is one."""
        entries: list[dict[str, Any]] = []
        described: tuple[str, ...] = ()
        files = set(self.media)
        for name in self.metadata:
            if rows := self._metadata_entries(name, files):
                entries += [entry for entry in rows if "error" in entry or self._is_wanted(entry["key"])]
                described += (posixpath.join(posixpath.dirname(name), ""),)
        rest = [name for name in self.media if name not in self.used and not self._in_other_split(name)]
        unlisted = [name for name in rest if name.startswith(described)]
        loose = [name for name in rest if not name.startswith(described) and not self._is_wanted(name)]
        self.notes.append(passed_over_note(unlisted, ", which the metadata file does not name"))
        self.notes.append(passed_over_note(loose, ", which lie outside the folders of the splits"))
        self.used.update(rest)
        for name in rest:
            if self._is_wanted(name) and not name.startswith(described):
                entries.append(
                    {"key": name, "fields": {"video" if has_suffix(name, VIDEO_SUFFIXES) else "image": name}}
                )
        return sorted(entries, key=lambda entry: entry["key"])

    def _metadata_entries(self, name: str, files: set[str]) -> list[dict[str, Any]]:
        """Nothing for a file that is about something else, since no row names a medium."""
        entries, named = [], []
        for sample in read_metadata(posixpath.join(self.folder, name), self.opening):
            fields, media = link_media(sample.fields, posixpath.dirname(name), files)
            origin = sample.origin.removeprefix(posixpath.join(self.folder, ""))
            self.class_names |= sample.class_names
            named += media
            if media and not sample.error:
                entries.append({"key": media[0], "fields": fields, "origin": origin})
            else:
                error = sample.error or BadSample("no_media", f"no file is named among {', '.join(sample.fields)}")
                entries.append({"key": origin, "error": error.args, "origin": origin})
        if not named:
            return []
        self.used.update([name, *named])
        return entries

    def _find_sidecars(self) -> dict[str, dict[str, str]]:
        """For each name without its last suffix, the files that give fields."""
        found: dict[str, dict[str, str]] = {}
        for name in self.names:
            stem, suffix = posixpath.splitext(name)
            if field := _SIDECARS.get(suffix.lower()):
                found.setdefault(stem, {})[field] = name  # `.txt` sorts after `.caption`, and so wins
        return found

    def _unwanted_sidecar(self) -> str | None:
        """The field whose files are not about captions, judged by the first few."""
        stems = (stem for name in self.media for stem in (posixpath.splitext(name)[0], name))
        texts = (self.sidecars[stem]["txt"] for stem in stems if "txt" in self.sidecars.get(stem, {}))
        contents = [self._read(name).decode(errors="replace") for name in itertools.islice(texts, 8)]
        if "".join(contents).strip() and all(map(is_yolo_label, contents)):
            self.notes.append("its .txt files hold YOLO boxes and not captions; tools.prepare makes questions of them")
            return "txt"
        return "json" if contents and not self.downloaded else None  # beside captions, it is an editor's notes

    def _label(self, name: str) -> str | None:
        """The innermost folder, where that is not a split's or one of img2dataset's numbered ones."""
        folders = name.split("/")[:-1]
        if self.level is not None and self._split_of(name):
            del folders[self.level]
        return folders[-1] if folders and not self.downloaded else None

    def _read(self, name: str) -> bytes:
        try:
            with open_file(posixpath.join(self.folder, name), self.opening.limits.network_tries) as file:
                return file.read()
        except OSError:
            return b""  # reported when its sample is drawn


def open_folders(opening: Opening) -> list[Shard]:
    return [FolderShard(path.rstrip("/") or "/", opening) for path in opening.paths]


def is_img2dataset(names: list[str]) -> bool:
    """Its `files` output has numbered folders of pictures, each beside a parquet file that only describes them."""
    folders = {name.partition("/")[0] for name in names if "/" in name and has_suffix(name, MEDIA_SUFFIXES)}
    tables = {name.removesuffix(".parquet") for name in names if name.endswith(".parquet")}
    return bool(folders & tables) and all(table.isdecimal() for table in tables)


def is_yolo_label(text: str) -> bool:
    return all(_YOLO_LINE.fullmatch(line) for line in text.splitlines() if line.strip())


def nothing_to_read(folder: str, names: list[str]) -> DataError:
    packed = next((name for name in names if has_suffix(name, ARCHIVE_SUFFIXES)), None)
    advice = f". {packed} is an archive: {unpack_advice(packed)}" if packed else ""
    if not advice and any(has_suffix(name, (".csv", ".tsv")) for name in names):
        advice = ". tools.prepare converts a table"
    there = describe_files(names) or "nothing"
    return DataError(f"{folder} holds no images, videos, tars or tables that can be read. It holds {there}{advice}")


def _with_label(fields: dict[str, Any], label: str) -> dict[str, Any]:
    has_one = any(name.strip().lower() in ("label", "cls") for name in fields)
    return fields if has_one else fields | {"label": label}
