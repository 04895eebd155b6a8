"""A sample of a WebDataset shard: its media members, and how the fields of its `json` member relate to them."""

import re
from collections.abc import Iterator
from typing import Any

from ..row import Row, is_empty, unpacked
from .kinds import KIND_OF_SUFFIX

_MEDIA_FIELDS = {"image", "images", "img", "video", "videos", *KIND_OF_SUFFIX}


def media_members(row: Row) -> dict[str, str]:
    """The kind of each member with a name such as `jpg` or `left.png`, in stored order."""
    return {
        name: kind
        for name, value in row.items()
        if isinstance(value, bytes) and (kind := KIND_OF_SUFFIX.get(name.rpartition(".")[2]))
    }


def member_name(row: Row, path: str) -> str | None:
    """The member that a path stands for: `0.jpg` is that member, and `KEY.jpg` is the member `jpg`."""
    name = path.replace("\\", "/").rpartition("/")[2].lower()
    return next((found for found in (name, name.partition(".")[2]) if isinstance(row.peek(found), bytes)), None)


def merge_json(row: Row, inner: dict[str, Any]) -> None:
    """Add the fields of `json` to the row. One that a member overrules is kept as `json.NAME`.

    A `json` that names every member says where each goes. In any other, `image` recalls where the file once lay.
    """
    row.used.add("json")
    row.placed = any("." in name for name in row.members) and _names_every_member(row, inner)
    overruled = {*row, *_MEDIA_FIELDS} if row.members and not row.placed else set(row)
    for spelling, value in inner.items():
        if not is_empty(value):
            row.add(f"json.{spelling}" if spelling.strip().lower() in overruled else spelling, value)


def in_stored_order(names: list[str]) -> list[str]:
    """Writers sort members by name, which puts `10.jpg` before `2.jpg`. Only that is undone."""
    numbered = len({re.sub(r"\d+", "0", name.rpartition(".")[0]) for name in names}) == 1
    if numbered and names == sorted(names):
        return sorted(names, key=lambda name: len(name.rpartition(".")[0]))
    return names


def _names_every_member(row: Row, inner: dict[str, Any]) -> bool:
    texts = list(_strings(inner))
    if {text.lower() for text in texts} >= set(row.members):
        return True
    paths = inner.get("images") or inner.get("image")  # by their former paths, such as `pictures/KEY.left.jpg`
    return isinstance(paths, list) and len(paths) > 1 and all(member_name(row, str(path)) for path in paths)


def _strings(value: Any) -> Iterator[str]:
    value = unpacked(value)
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
