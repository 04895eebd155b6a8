"""Tells by its value whether a field holds a picture, a video or a sound. Nothing is decoded."""

import base64
import re
from typing import Any

IMAGE_TYPES = (
    *("jpg", "jpeg", "png", "webp", "bmp", "tif", "tiff", "ppm", "avif", "gif"),
    *("jfif", "jpe", "heic", "heif", "jp2", "pgm"),
)
VIDEO_TYPES = ("mp4", "webm", "mkv", "avi", "mov", "m4v", "mpg", "mpeg", "flv", "wmv", "ogv", "3gp")
_AUDIO_TYPES = ("wav", "mp3", "flac", "ogg", "oga", "opus", "m4a", "aac", "wma", "aiff")
_UNDECODABLE_IMAGE_TYPES = ("svg", "dcm", "jxl", "psd", "exr")  # media all the same, so they must not vanish
KIND_OF_SUFFIX = (
    dict.fromkeys(IMAGE_TYPES + _UNDECODABLE_IMAGE_TYPES, "image")
    | dict.fromkeys(VIDEO_TYPES, "video")
    | dict.fromkeys(_AUDIO_TYPES, "audio")
)
_SIGNATURE = re.compile(
    rb"(?P<image>\xff\xd8\xff|\x89PNG|GIF8[79]a|BM....\0\0\0\0|II\*\0|MM\0\*|P[56]\s\d+\s\d|RIFF....WEBP"
    rb"|....ftyp(?:avi[fs]|hei[cx]|mif1)|\0\0\0\x0cjP)"
    rb"|(?P<audio>RIFF....WAVE|fLaC|ID3[\x02-\x04]|OggS\0|....ftypM4A)"
    rb"|(?P<video>....ftyp|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01|\0\0\x01[\xb3\xba])",
    re.DOTALL,
)
_BASE64_START = re.compile(r"[A-Za-z0-9+/_-]{40}")


def medium_kind(value: Any) -> str | None:
    """`image`, `video` or `audio` for a file's bytes, base64, a data URI, or a path or URL with a media suffix."""
    if isinstance(value, bytes):
        found = _SIGNATURE.match(value)
        return found.lastgroup if found else None
    if isinstance(value, dict):  # the structs that `datasets` stores
        if "sampling_rate" in value and "array" in value:
            return "audio"
        return medium_kind(value.get("bytes")) or medium_kind(value.get("path") or value.get("url"))
    if not isinstance(value, str):
        return None
    if value.startswith("data:") and value[5:10] in ("image", "video", "audio"):
        return value[5:10]
    return _kind_of_path(value) or _kind_of_base64(value)


def is_base64_medium(text: str) -> bool:
    return _kind_of_base64(text) is not None and _kind_of_path(text) is None


def decode_base64(text: str) -> bytes:
    """In either alphabet, with or without padding."""
    return base64.b64decode(text.replace("-", "+").replace("_", "/") + "==")


def is_held(value: Any) -> bool:
    """Whether a medium's content is in the row itself, and not in a file that the row names."""
    if isinstance(value, dict):
        return bool(value.get("bytes"))
    if isinstance(value, str):
        return value.startswith("data:") or is_base64_medium(value)
    return isinstance(value, bytes)


def _kind_of_path(text: str) -> str | None:
    if "." not in text or len(text) > 4096:
        return None
    if "://" in text:
        text = text.partition("?")[0].partition("#")[0]
    stem, _, suffix = text.strip().rpartition(".")
    return KIND_OF_SUFFIX.get(suffix.lower()) if stem and "\n" not in stem else None


def _kind_of_base64(text: str) -> str | None:
    start = _BASE64_START.match(text) if len(text) > 64 else None
    return medium_kind(decode_base64(start.group())) if start else None
