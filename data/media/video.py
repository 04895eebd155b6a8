"""Frames from whatever a row calls a video: a file, a URL, bytes, or a folder or list of pictures."""

import dataclasses
import io
import math
import os
import posixpath
import random
import re
from typing import Any

import av
import numpy as np

from ..errors import BadSample, DataError
from ..sample import IMAGE_TYPES, Sample
from ..settings import Limits
from ..sources.paths import has_suffix, is_http, is_url, list_files, open_file
from .guarded import call_guarded
from .images import decode_image, looks_like_picture, resize, to_tensor
from .locate import locate, name_of, read_media
from .video_decode import Clip, Fit, FrameSampling, decode_clip

__all__ = ["Clip", "FrameSampling", "frames_in", "read_video"]


def read_video(
    value: Any, sample: Sample, sampling: FrameSampling, limits: Limits,
    rng: random.Random | None = None, fit: Fit | None = None, folder_fps: float = 1.0,
) -> Clip:  # fmt: skip
    """With `rng`, a random frame from each span; without, the central one. `fit` must survive pickling."""
    sampling = dataclasses.replace(sampling, seed=rng.getrandbits(32) if rng else None)
    places = [locate(item, sample) for item in (value if isinstance(value, list) else [value])]
    if len(places) > 1:
        return _from_pictures(places, sampling, limits, fit, folder_fps)
    place = places[0]
    try:
        if isinstance(place, str) and (pictures := frames_in(place, limits)):
            return _from_pictures([*pictures], sampling, limits, fit, folder_fps)
        clip = _from_container(place, sampling, limits, fit)
        return clip or _from_pictures(
            [place], dataclasses.replace(sampling, start=None, end=None), limits, fit, folder_fps
        )
    except BadSample as bad:
        raise BadSample(bad.reason, f"{name_of(place)}: {bad.detail}") from None


def _from_container(place: bytes | str, sampling: FrameSampling, limits: Limits, fit: Fit | None) -> Clip | None:
    """None if the content is a still picture, whatever its name says."""
    for _ in range(limits.media_tries):
        try:
            return call_guarded(_decode, (place, sampling, limits, fit), limits.video_seconds)
        except ChildProcessError:
            problem = BadSample("bad_video", "the decoder crashed")
        except TimeoutError:
            if isinstance(place, str) and is_url(place):  # it may be the network, which is waited for and never a skip
                return _from_container(read_media(place, limits), sampling, limits, fit)
            raise BadSample(
                "video_timeout", f"decoding took over {limits.video_seconds:g} s (data.limits.video_seconds)"
            ) from None
        except BadSample as bad:
            if bad.reason != "unreadable_file":
                raise
            problem = bad
    raise problem


class _Nameless(io.RawIOBase):
    """Hides the file's name from FFmpeg, so that the content chooses the reader, and keeps a read error from
    being lost in it.
    """

    def __init__(self, file: Any) -> None:
        self.file = file
        self.failure: Exception | None = None

    def read(self, size: int = -1) -> bytes:
        return self._pass_on(self.file.read, size) or b""

    def seek(self, offset: int, whence: int = 0) -> int:
        return -1 if offset < 0 and not whence else self._pass_on(self.file.seek, offset, whence) or 0

    def tell(self) -> int:
        return self.file.tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _pass_on(self, method: Any, *arguments: int) -> Any:
        try:
            return None if self.failure else method(*arguments)
        except (DataError, OSError) as error:
            self.failure = error
            return None


def _decode(place: bytes | str, sampling: FrameSampling, limits: Limits, fit: Fit | None) -> Clip | None:
    try:
        with io.BytesIO(place) if isinstance(place, bytes) else open_file(place, limits.network_tries) as file:
            if looks_like_picture(file.read(16)):
                return None
            file.seek(0)
            source: Any = _Nameless(file)
            try:
                return decode_clip(source, sampling, fit, limits.image_megapixels)
            finally:
                if source.failure:
                    raise source.failure
    except av.FFmpegError as error:
        raise BadSample("bad_video", f"cannot decode it ({error.strerror})") from None
    except OSError as error:
        raise BadSample(
            "missing_file" if isinstance(error, FileNotFoundError) else "unreadable_file", error.strerror or str(error)
        ) from None


def frames_in(place: str, limits: Limits) -> list[str]:
    """A folder's frames, in the order of the numbers in their names. Empty for anything else."""
    if not (os.path.isdir(place) or (is_url(place) and not is_http(place) and "." not in posixpath.basename(place))):
        return []
    names = [
        name
        for name in list_files(place, limits.network_tries)
        if has_suffix(name, tuple(f".{t}" for t in IMAGE_TYPES))
    ]
    if not names and not is_url(place):
        raise BadSample("bad_video", "the folder holds no frames")
    names.sort(key=lambda name: [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)])
    return [posixpath.join(place, name) for name in names]


def _from_pictures(
    places: list[bytes | str], sampling: FrameSampling, limits: Limits, fit: Fit | None, fps: float
) -> Clip:
    start, end, count = sampling.window(len(places) / fps)
    first = min(math.ceil(start * fps - 1e-6), len(places) - 1)
    indices = [first + index for index in sampling.among(max(1, math.ceil(end * fps - 1e-6) - first), count)]
    pictures = {index: decode_image(places[index], limits) for index in set(indices)}
    width, height = pictures[indices[0]].size
    size = fit(count, height, width) if fit else (height, width)
    frames = np.stack([resize(to_tensor(pictures[index]), *size).permute(1, 2, 0).numpy() for index in indices])
    return Clip(frames, [index / fps for index in indices], end - start, (width, height))
