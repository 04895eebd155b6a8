"""From what a row says about a picture or clip (bytes, base64, a path, a URL) to where its content is."""

import os
from typing import Any

from ..errors import BadSample
from ..sample import Sample
from ..settings import Limits
from ..sources.archives import archive_hint
from ..sources.paths import is_url, open_file
from .kinds import decode_base64, is_base64_medium


def locate(value: Any, sample: Sample) -> bytes | str:
    """The bytes themselves, or a full path or URL."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise BadSample("bad_media", f"expected a path or bytes, found {value!r:.80}")
    if value.startswith("data:") or is_base64_medium(value):
        try:
            return decode_base64(value.rpartition(",")[2])
        except ValueError as error:
            raise BadSample("bad_media", f"{value:.24}... is not valid base64 ({error})") from None
    path = value.strip().removeprefix("file://")
    if is_url(path):
        if not sample.config.allow_urls:
            raise BadSample("url_not_allowed", f"{path} is a URL; the source's allow_urls=true fetches it")
        return path
    if sample.row.placed and (member := sample.member(path)):
        return member
    if os.path.exists(as_written := sample.path_of(value)):
        return as_written
    if member := sample.member(path):
        return member
    place = sample.path_of(path.replace("\\", "/"))
    if not is_url(place) and not os.path.exists(place) and (hint := archive_hint(sample.path_of(""))):
        raise BadSample("missing_file", f"{place} (No such file or directory){hint}")
    return place


def read_media(place: bytes | str, limits: Limits) -> bytes:
    """A network fault is retried until it passes or ends the run. Only a file that is not there is skipped."""
    if isinstance(place, bytes):
        return place
    problem: object = None
    for _ in range(limits.media_tries):
        try:
            if not is_url(place) and os.path.exists(place) and not os.path.isfile(place):
                raise FileNotFoundError("it is not a regular file")
            with open_file(place, limits.network_tries) as file:
                return file.read()
        except FileNotFoundError as error:
            raise BadSample("missing_file", f"{place} ({error.strerror or error})") from None
        except (OSError, UnicodeError) as error:
            problem = error
    raise BadSample("unreadable_file", f"{place} ({problem})")


def name_of(place: object) -> str:
    return place if isinstance(place, str) else "the data"
