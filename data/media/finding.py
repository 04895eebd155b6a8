"""Finds a row's pictures or videos when no field has a conventional name for them."""

import os
import re
from collections.abc import Callable
from typing import Any

from ..row import Row, unpacked, words_of
from .kinds import is_held, medium_kind

_WORDS = {
    "image": {"image", "images", "img", "imgs", "picture", "pictures", "pic", "photo", "photos", "screenshot"},
    "video": {"video", "videos", "vid", "clip", "clips", "frames", "movie"},
    "audio": {"audio", "audios", "speech", "sound", "wav"},
}
_PLACE_WORDS = {"path", "paths", "file", "files", "filename", "filepath", "url", "urls", "uri", "dir", "folder"}
_CONTENT_WORDS = {"name", "names", "data", "bytes", "base", "b", "64", "list"}
_ID_WORDS = ({"id"}, {"ids"}, {"name"}, {"uid"}, {"key"})
# A file name in one of these is something said about a picture, or a picture that goes with something else.
_NOT_THE_INPUT = {
    *("caption", "captions", "txt", "text", "question", "answer", "answers", "prompt", "response", "completion"),
    *("label", "title", "rejected", "mask", "depth", "thumbnail", "thumb", "target", "output", "choices", "options"),
}


def kind_by_name(name: str) -> str | None:
    """The kind of medium that a name such as `img_path` or `videoURL` promises."""
    words = words_of(name)
    for kind, known in _WORDS.items():
        if words & known and words <= known | _PLACE_WORDS | _CONTENT_WORDS:
            return kind
    return None


def kind_of_id(name: str) -> str | None:
    """`image` for `image_id`, `video` for `video_name`, and so on."""
    words = words_of(name)
    return next((kind for kind, known in _WORDS.items() if words & known and words - known in _ID_WORDS), None)


def kind_of_field(name: str, value: Any, path_of: Callable[[str], str]) -> str | None:
    """The kind of medium that a field plainly holds. `path_of` gives the file that a relative path would name."""
    if isinstance(value, list):
        kind = kind_of_field(name, value[0], path_of) if value else None
        return "video" if kind == "image" and words_of(name) & _WORDS["video"] else kind
    kind = medium_kind(value)
    if kind and isinstance(value, str) and " " in value.strip():  # a sentence may end in a file's name
        named = kind_by_name(name) or words_of(name) & _PLACE_WORDS
        return kind if named or os.path.isfile(path_of(value)) else None
    return kind


def find_by_value(row: Row, kind: str, taken: set[str], path_of: Callable[[str], str]) -> list[str]:
    """The one field that holds this kind of medium, or numbered fields such as `image_1` and `image_2` in order.

    When several fields could be it, none is returned: the row is then refused with their names.
    """
    found = {}
    for name, value in row.items():
        spelling = row.spelled(name)
        if name in taken or name.startswith("json") or words_of(spelling) & _NOT_THE_INPUT:
            continue
        if (_stated_kind(spelling, value) or kind_of_field(spelling, value, path_of)) == kind:
            found[name] = value[0] if isinstance(value, list) else value
    if len(found) > 1 and len({re.sub(r"\d+", "0", name) for name in found}) == 1:
        return sorted(found, key=lambda name: (len(name), name))
    # Beside the content, or beside a local path, the other fields only say where it came from.
    for is_nearer in (is_held, lambda value: "://" not in str(value)):
        found = {name: value for name, value in found.items() if is_nearer(value)} or found
    if len(found) > 1 and len({os.path.basename(str(value)) for value in found.values()}) == 1:
        return [max(found, key=lambda name: len(str(found[name])))]  # a file's name beside its path
    return list(found) if len(found) == 1 else []


def _stated_kind(name: str, value: Any) -> str | None:
    """For values that do not show what they are: a folder of frames, a path with no suffix, a list in a cell."""
    kind = kind_by_name(name)
    if kind is None or not isinstance(value, str) or medium_kind(value):
        return None
    says_where = words_of(name) & _PLACE_WORDS or "/" in value or isinstance(unpacked(value), list)
    return kind if says_where else None
