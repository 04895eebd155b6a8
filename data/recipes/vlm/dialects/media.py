"""The pictures and videos of a row, of a turn and of a typed part, with their time ranges and frame rates."""

import math
from typing import Any

from ....errors import BadSample
from ....media.finding import kind_by_name
from ....media.kinds import medium_kind
from ....row import Row, is_empty
from ....sample import Sample
from ..conversation import Media, Turn

_RATES = ("sample_fps", "fps", "frame_rate", "video_fps", "frames_per_second", "framerate")


def row_media(sample: Sample) -> list[Media]:
    """The row's own media, pictures first."""
    media = []
    for kind in ("image", "video"):
        if (value := sample.find(kind)) is not None:
            media += _media_in(sample.row, sample.roles[kind][0], kind, value)
    return media


def media_in_turn(entry: Row, turn: Turn) -> list[Media]:
    """Media in a field beside the turn's text, as Ollama's `images`. The turn's own tags, if any, say where they go."""
    media = []
    for name, value in entry.items():
        kind = kind_by_name(entry.spelled(name))
        if kind in ("image", "video") and isinstance(value, str | bytes | list | dict) and not is_empty(value):
            media += _media_in(entry, name, kind, entry[name])
    if media and all(turn.text.count(f"<{kind}>") == sum(m.kind == kind for m in media) for kind in ("image", "video")):
        for item in media:
            _put_at_tag(turn, item)
        return []
    return media


def medium_in_part(part: Row, kind: str) -> Media:
    """A part of the type `image`, `image_url`, `video` or `video_url`. One with no value is a placeholder."""
    plain = kind.removesuffix("_url")
    name = part.first(
        kind, plain, f"{plain}_url", "value", "path", "url", "content", "source", "data", "base64", "bytes"
    )
    value = None if name is None or is_empty(part[name]) else _place(part, name, part[name])
    part.take("index")  # the Cauldron's placeholders count themselves
    return _video(part, value) if plain == "video" else Media("image", value)


def medium_in_blob(part: Row, name: str) -> Media:
    """Gemini's `inline_data` and `file_data`, whose MIME type gives the kind."""
    blob = part.open(name, part[name])
    kind = str(blob.take("mime_type", "mimetype")).partition("/")[0]
    value = blob.take("data", "file_uri", "fileuri")
    if kind not in ("image", "video") or is_empty(value):
        raise BadSample("bad_media", f"{part.path_of(name)} needs the MIME type of an image or a video, and its data")
    return _video(part, value) if kind == "video" else Media("image", value)


def _media_in(owner: Row, name: str, kind: str, value: Any) -> list[Media]:
    values = [item for item in (value if isinstance(value, list) else [value]) if not is_empty(item)]
    if kind == "image":
        return [Media("image", _place(owner, name, item)) for item in values]
    if isinstance(value, list) and all(map(_is_frame, values)):
        values = [values]
    return [_video(owner, _place(owner, name, item)) for item in values]


def _place(owner: Row, name: str, value: Any) -> Any:
    """The bytes or the path inside a struct such as `{bytes, path}` or `{url}`."""
    if not isinstance(value, dict):
        return value
    struct = owner.open(name, value)
    names = [name for name in ("bytes", "data", "path", "url", "src") if not is_empty(struct.get(name))]
    if not names:
        fields = ", ".join(map(struct.path_of, struct))
        raise BadSample("bad_media", f"{owner.path_of(name)} has no bytes, path or url; it has {fields}")
    return struct[names[0]]


def _video(fields: Row, value: Any) -> Media:
    start, end = (_number(fields, name, f"video_{name}") for name in ("start", "end"))
    # Beside a video file, `fps` describes the file, whose own timestamps are used.
    is_frames = value is None or isinstance(value, list) or (isinstance(value, str) and not medium_kind(value))
    fps = _number(fields, *_RATES) if is_frames else None
    if fps is not None and fps <= 0:
        raise BadSample("bad_time_range", f"{fields.first(*_RATES)} must be above 0, not {fps:g}")
    return Media("video", value, start, end, fps=fps)


def _is_frame(value: Any) -> bool:
    """A GIF is not one, since it may move."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    is_gif = value[:4] == b"GIF8" if isinstance(value, bytes) else str(value)[-4:].lower() == ".gif"
    return medium_kind(value) == "image" and not is_gif


def _number(fields: Row, *names: str) -> float | None:
    value = fields.take(*names)
    try:
        return None if value is None or not math.isfinite(float(value)) else float(value)
    except (TypeError, ValueError):
        unit = "frames a second" if names == _RATES else "seconds"
        raise BadSample("bad_time_range", f"{fields.first(*names)} must be {unit}, not {value!r:.40}") from None


def _put_at_tag(turn: Turn, item: Media) -> None:
    for index, part in enumerate(turn.parts):
        if isinstance(part, str) and f"<{item.kind}>" in part:
            before, _, after = part.partition(f"<{item.kind}>")
            turn.parts[index : index + 1] = [piece for piece in (before, item, after.removeprefix("\n")) if piece]
            return
