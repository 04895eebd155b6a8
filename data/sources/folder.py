"""A folder of images or videos, flat or one folder a class, with optional same-name `.txt` captions."""

import hashlib
import json
import posixpath
from pathlib import Path

from ..errors import BadSample, DataError
from ..sample import IMAGE_TYPES, VIDEO_TYPES, Sample
from .annotations import AnnotationShard
from .base import Opening, Shard
from .paths import has_suffix, list_files, open_file

_IMAGES, _VIDEOS = (tuple(f".{name}" for name in types) for types in (IMAGE_TYPES, VIDEO_TYPES))
MEDIA_SUFFIXES = _IMAGES + _VIDEOS


class FolderShard(Shard):
    """The listing is kept as an annotation file in the cache, so no worker holds it."""

    seekable = True

    def __init__(self, folder: str, opening: Opening) -> None:
        self.path, self.tries = folder, opening.limits.network_tries
        names = list_files(folder, self.tries)
        media = [name for name in names if has_suffix(name, MEDIA_SUFFIXES)]
        if not media:
            there = ", ".join(names[:5]) or "nothing"
            raise DataError(f"{folder} holds no images, videos, tars or Arrow files. It holds {there}")
        captions = {name[:-4]: name for name in names if has_suffix(name, (".txt",))}

        def write(target: Path) -> None:
            with target.open("w") as file:
                for name in media:
                    sidecar = captions.get(posixpath.splitext(name)[0]) or captions.get(name)
                    file.write(json.dumps({"file": name, "sidecar": sidecar}) + "\n")

        digest = hashlib.sha256("\0".join(names).encode(errors="surrogateescape")).hexdigest()
        self.listing = AnnotationShard(str(opening.cache.entry("folder", digest, write)), opening.limits, opening.cache)
        self.count = len(media)

    def get(self, row: int) -> Sample:
        entry = self.listing.get(row).fields
        name = entry["file"]
        sample = Sample(name, {"video" if has_suffix(name, _VIDEOS) else "image": name}, self.path, self.path)
        if "/" in name:
            sample.fields["label"] = name.split("/")[-2]
        if entry["sidecar"]:
            try:
                with open_file(posixpath.join(self.path, entry["sidecar"]), self.tries) as file:
                    sample.fields["txt"] = file.read()
            except OSError as error:
                sample.error = BadSample("missing_file", f"{entry['sidecar']}: {error}")
        return sample


def open_folders(opening: Opening) -> list[Shard]:
    return [FolderShard(path.rstrip("/") or "/", opening) for path in opening.paths]
