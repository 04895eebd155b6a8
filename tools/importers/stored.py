"""How a whole row is stored: as JSON, with its media beside it or inside it."""

import base64
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from .item import MARK, mark_for

_FIELDS_OF = {"image": ("image", "images"), "video": ("video", "videos")}


class Stored(NamedTuple):
    kind: str  # "image" or "video"
    suffix: str
    content: bytes


def as_members(row: dict[str, Any], media: Sequence[Stored]) -> dict[str, bytes]:
    """A lone medium is `jpg`, as other readers expect. Several are `0.jpg`, `1.mp4` and so on, named in the row."""
    if (rest := _without_lone_medium(row, media)) is not None:
        return {media[0].suffix: media[0].content, "json": json.dumps(rest).encode()}
    digits = len(str(len(media) - 1))
    names = [f"{index:0{digits}d}.{medium.suffix}" for index, medium in enumerate(media)]
    members = {name: medium.content for name, medium in zip(names, media, strict=True)}
    return members | {"json": json.dumps(_filled(row, names)).encode()}


def as_arrow_row(row: dict[str, Any], media: Sequence[Stored], column: str) -> tuple[bytes | None, str]:
    """The values of the `image` or `video` column and of `json`. Media that do not fit the column become data URIs."""
    if (rest := _without_lone_medium(row, media)) is not None and media[0].kind == column:
        return media[0].content, json.dumps(rest)
    uris = [f"data:{kind}/{suffix};base64,{base64.b64encode(content).decode()}" for kind, suffix, content in media]
    return None, json.dumps(_filled(row, uris))


def _without_lone_medium(row: dict[str, Any], media: Sequence[Stored]) -> dict[str, Any] | None:
    """The rest of a row that has one medium, in one field at its top."""
    if len(media) != 1:
        return None
    for name in _FIELDS_OF[media[0].kind]:
        if row.get(name) in (mark_for(0), [mark_for(0)]):
            rest = {other: value for other, value in row.items() if other != name}
            return rest if _filled(rest, [""]) == rest else None
    return None


def _filled(value: Any, names: Sequence[str]) -> Any:
    if isinstance(value, list):
        return [_filled(item, names) for item in value]
    if isinstance(value, dict):
        return {key: _filled(item, names) for key, item in value.items()}
    return MARK.sub(lambda mark: names[int(mark[1])], value) if isinstance(value, str) else value
