"""Media in fields that no reader used, told apart from fields that only say where a used medium came from."""

import os
import posixpath
from collections.abc import Iterator
from typing import Any

from ..row import unpacked, words_of
from ..sample import Sample
from .finding import kind_by_name, kind_of_field
from .kinds import KIND_OF_SUFFIX, is_held, medium_kind

_LINK_WORDS = {"url", "uri", "link", "source", "src", "origin", "original"}
_ORIGIN_WORDS = _LINK_WORDS | {
    *("file", "filename", "filepath", "fname", "name", "path", "id", "key", "orig"),
    *("caption", "captions", "txt", "text", "title", "alt", "description"),
}
_ANOTHER_MEDIUM = {"mask", "depth", "second", "other", "extra", "ref", "reference", "target", "rejected", "2"}


def unused_media(sample: Sample, used: list[Any]) -> Iterator[tuple[str, str]]:
    """The path and the kind of each. `used` holds the values of the media that were loaded."""
    used = [frame for value in used for frame in (value if isinstance(value, list) else [value])]
    for item in sample.row.unused():
        if isinstance(item.value, int | float):
            continue
        for path, name, value in _leaves(item.path, item.name, item.value):
            kind = _kind_of(name, value, sample, bool(used))
            if kind and not sample.row.ignores(path) and not _only_recalls(path, value, kind, used, sample):
                yield path, kind


def _leaves(path: str, name: str, value: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(value, str) and value.startswith("["):
        value = unpacked(value)
    if isinstance(value, list):
        for item in value:
            if not isinstance(item, int | float):
                yield from _leaves(path, name, item)
    elif isinstance(value, dict) and not (value.keys() & {"bytes", "sampling_rate"} and medium_kind(value)):
        for inner, item in value.items():
            yield from _leaves(f"{path}.{inner}", str(inner), item)
    else:
        yield path, name, value


def _kind_of(name: str, value: Any, sample: Sample, has_media: bool) -> str | None:
    if isinstance(value, bytes) and (kind := KIND_OF_SUFFIX.get(name.lower().rpartition(".")[2])):
        return kind
    if kind := kind_of_field(name, value, sample.path_of):
        return kind
    if isinstance(value, str) and (kind := kind_by_name(name)):  # its name says what its value does not
        is_place = "/" in value and " " not in value
        return kind if is_place and (kind == "audio" or not has_media) else None
    return None


def _only_recalls(path: str, value: Any, kind: str, used: list[Any], sample: Sample) -> bool:
    """Whether the field repeats a used medium, or records its origin as img2dataset's `url` does."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if kind == "audio" or not used:
        return False
    if value in used:
        return True
    if not isinstance(value, str) or is_held(value):
        return False
    words = words_of(path)
    if any(isinstance(other, str) and _same_file(value, other) for other in used):
        return not words & _ANOTHER_MEDIUM
    holds_content = bool(sample.row.members) or any(map(is_held, used))
    if "://" in value:
        return bool(holds_content or words & _LINK_WORDS) and not (words & _ANOTHER_MEDIUM and "." not in path)
    if not holds_content:  # an identifier or a caption may look like a file's name
        is_label = words & {"id", "key", "caption", "title", "alt", "source", "original", "orig"}
        return bool(is_label) and not words & _ANOTHER_MEDIUM and not os.path.exists(sample.path_of(value))
    if words & _ANOTHER_MEDIUM:
        return False
    if (
        path.lower().removeprefix("json.") in ("file", "image", "images", "img", "video", "videos")
        and sample.row.members
    ):
        return True
    if value == sample.key or _is_copy(sample.path_of(value), used):
        return True
    says_origin = "." in path or words & _ORIGIN_WORDS or kind_by_name(path)
    return bool(says_origin) and (_is_own_name(value, sample) or not os.path.exists(sample.path_of(value)))


def _same_file(first: str, second: str) -> bool:
    """`a.jpg`, `images/a.jpg` and `https://host/a.jpg` are one file; `images/a.jpg` and `masks/a.jpg` are two."""
    paths = [posixpath.normpath(path.partition("?")[0].replace("\\", "/")) for path in (first, second)]
    if "://" in first or "://" in second:
        paths = [posixpath.basename(path) for path in paths]
    shorter, longer = sorted(paths, key=len)
    return longer == shorter or longer.endswith("/" + shorter)


def _is_copy(file: str, used: list[Any]) -> bool:
    return os.path.isfile(file) and os.path.getsize(file) in [len(value) for value in used if isinstance(value, bytes)]


def _is_own_name(path: str, sample: Sample) -> bool:
    return posixpath.splitext(posixpath.basename(path))[0] == posixpath.splitext(posixpath.basename(sample.key))[0]
