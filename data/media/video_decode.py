"""Picks frames from a container by their real timestamps, and decodes no more than they need."""

import heapq
import math
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import av
import numpy as np

from ..errors import BadSample

# (frames, height, width) of the upright video to the (height, width) that the model takes
Fit = Callable[[int, int, int], tuple[int, int]]
_MOST_REORDERED = 8
_SLACK = 1e-4  # seconds, for comparing times that went through floats
# Playlist formats are left out: they would open whatever files or URLs they name.
_CONTAINERS = "mov,matroska,avi,gif,mpegts,mpeg,flv,ogg,asf,apng"


class Clip(NamedTuple):
    frames: Any  # uint8: an array of (T, H, W, 3) as decoded, and a tensor of (T, 3, H, W) in a recipe
    times: list[float]  # seconds since the video's first frame
    duration: float  # of the part that was sampled
    size: tuple[int, int]  # upright width and height, before scaling


@dataclass(frozen=True)
class FrameSampling:
    count: int = 8  # with `fps`, the most
    fps: float | None = None
    skip_short: bool = False
    start: float | None = None
    end: float | None = None
    seed: int | None = None  # None takes the middle of each span

    def window(self, duration: float) -> tuple[float, float, int]:
        """The start and end of the part to sample, and how many frames it gives."""
        start, end = max(0.0, self.start or 0.0), duration if self.end is None else min(self.end, duration)
        if start >= end:
            raise BadSample(
                "bad_time_range", f"start {self.start} and end {self.end} leave nothing of a video of {duration:.2f} s"
            )
        return start, end, min(self.count, max(1, round((end - start) * self.fps))) if self.fps else self.count

    def spots(self, count: int, start: float, end: float) -> list[float]:
        """One point in each of `count` equal spans."""
        rng = random.Random(self.seed)
        return [
            start + (end - start) * (span + (0.5 if self.seed is None else rng.random())) / count
            for span in range(count)
        ]

    def among(self, available: int, count: int) -> list[int]:
        """Indices into `available` frames. Too few are padded with the last."""
        if available >= count:
            bounds = [span * available // count for span in range(count + 1)]
            spans = zip(bounds, bounds[1:], self.spots(count, 0, count), strict=False)
            return [low + int(spot % 1 * (high - low)) for low, high, spot in spans]
        if self.skip_short or not available:
            raise BadSample("short_video", f"it has {available} frames, and {count} are wanted")
        return [min(index, available - 1) for index in range(count)]


def decode_clip(file: IO[bytes], sampling: FrameSampling, fit: Fit | None, megapixels: float) -> Clip:
    with av.open(file, "r", options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore") as container:
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise BadSample("bad_video", "it has no video stream that can be decoded")
        stream = container.streams.video[0]
        if stream.width * stream.height > megapixels * 1e6:
            raise BadSample(
                "too_large", f"its frames are {stream.width} x {stream.height}, over data.limits.image_megapixels"
            )
        player = _Player(container, stream)
        first = player.showing
        start, end, count = sampling.window(player.duration())
        turns = round(first.frame.rotation / 90) % 4
        width, height = (
            (first.frame.height, first.frame.width) if turns % 2 else (first.frame.width, first.frame.height)
        )
        size = fit(count, height, width) if fit else (height, width)
        scaler = av.video.reformatter.VideoReformatter()

        def convert(shot: _Shot) -> tuple[float, np.ndarray]:
            stored = size if turns % 2 else size[::-1]
            return shot.time, np.rot90(
                scaler.reformat(shot.frame, *stored, "rgb24", interpolation="BICUBIC").to_ndarray(), turns
            )

        if (end - start) * player.rate < 2 * count:  # few enough that times could hit one frame twice
            shots = list(player.between(start, end))
            chosen = [convert(shots[index]) for index in sampling.among(len(shots), count)]
        else:
            chosen = [convert(player.at(spot, start, end)) for spot in sampling.spots(count, start, end)]
    return Clip(np.stack([pixels for _, pixels in chosen]), [time for time, _ in chosen], end - start, (width, height))


class _Shot(NamedTuple):
    time: float
    frame: Any


class _Player:
    """Moves forward through a video. `showing` is the current frame and `coming` the one after it."""

    showing: _Shot
    coming: _Shot | None

    def __init__(self, container: Any, stream: Any) -> None:
        self.container, self.stream, self.codec = container, stream, stream.codec_context
        self.codec.thread_count = 1  # the loader's workers already fill the cores
        self.tick, self.rate = float(stream.time_base), float(stream.average_rate or stream.guessed_rate or 25)
        self.is_avi = container.format.name == "avi"
        self.origin: int | None = None
        self.wanted = -math.inf
        self._start()

    def duration(self) -> float:
        if self.stream.duration:
            return self.stream.duration * self.tick
        # The header says nothing, or may count a longer audio track: find the last packet, decoding none.
        if self.container.duration:
            self.container.seek(round(self.container.duration / 1e6 / self.tick), stream=self.stream)
        ends = [
            self._seconds(p.pts) + ((p.duration or 0) * self.tick or 1 / self.rate)
            for p in self.container.demux(self.stream)
            if p.pts is not None
        ]
        self._seek(0)
        return max(ends, default=(self.coming or self.showing).time + 1 / self.rate)

    def at(self, time: float, start: float, end: float) -> _Shot:
        """The frame that is on screen at `time`, or the first one after `start`."""
        self.wanted = time
        if self.coming and self._worth_seeking(time):
            self._seek(time)
        while self.coming and (
            self.coming.time <= time or (self.showing.time < start - _SLACK and self.coming.time < end)
        ):
            self.showing, self.coming = self.coming, next(self.shots, None)
        if not self.coming and time > self.showing.time + max(2.0, 0.1 * end) and self.stream.frames > 2:
            raise BadSample("bad_video", f"it is truncated: its frames end at {self.showing.time:.1f} s of {end:.1f} s")
        return self.showing

    def between(self, start: float, end: float) -> Iterator[_Shot]:
        yield self.at(start, start, end)
        while self.coming and self.coming.time < end - _SLACK:
            self.showing, self.coming = self.coming, next(self.shots, None)
            yield self.showing

    def _worth_seeking(self, time: float) -> bool:
        assert self.coming and self.origin is not None
        if self.container.format.name in ("gif", "apng") or time <= self.coming.time:
            return False
        entries = self.stream.index_entries
        key = entries.search_timestamp(self.origin + int(time / self.tick))
        if key >= 0 and self._seconds(entries[key].timestamp) > self.coming.time:
            return True
        return not len(entries) and time - self.coming.time > 5  # with no index, a long jump is worth a search

    def _seek(self, time: float) -> None:
        """An index holds decode times, or lies: back off until the first frame is not late."""
        assert self.origin is not None
        for margin in (0, 0.25, 1, 4, 16, 64, math.inf):
            early = time - margin <= 0
            self.container.seek(
                min(0, self.origin) if early else self.origin + int((time - margin) / self.tick), stream=self.stream
            )
            if self._start(must=early) and (early or self.showing.time <= time):
                return

    def _start(self, must: bool = True) -> bool:
        self.shots = self._decode()
        first = next(self.shots, None)
        if first is None and must:
            raise BadSample("bad_video", "no frame of it can be decoded")
        if first:
            self.showing, self.coming = first, next(self.shots, None)
        return first is not None

    def _decode(self) -> Iterator[_Shot]:
        # AVI stores no presentation times, so with B-frames the right stamps come attached to the wrong frames.
        stamped = _with_stamps_sorted(self._frames()) if self.is_avi and self.codec.has_b_frames else self._frames()
        reached_key = self.origin is None
        for stamp, frame in stamped:
            self.origin = stamp if self.origin is None else self.origin
            reached_key = reached_key or frame.key_frame or stamp == self.origin
            if reached_key:  # after a seek, frames before the key frame lack what they refer to
                yield _Shot(self._seconds(stamp), frame)

    def _frames(self) -> Iterator[tuple[int, Any]]:
        latest, stamp = -math.inf, 0
        for packet in self.container.demux(self.stream):
            time = self._seconds(packet.pts) if packet.pts is not None and self.origin is not None else math.inf
            # A frame that nothing refers to can go undecoded once a later one is known to come in time.
            overtaken = time < latest <= self.wanted and not self.is_avi
            self.codec.skip_frame = "NONREF" if overtaken else "DEFAULT"
            latest = max(latest, time) if time < math.inf else latest
            for frame in packet.decode():
                stamp = stamp + round(1 / self.rate / self.tick) if frame.pts is None else frame.pts
                yield stamp, frame

    def _seconds(self, stamp: int) -> float:
        return (stamp - (self.origin or 0)) * self.tick


def _with_stamps_sorted(stamped: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    stamps: list[int] = []
    frames: deque[Any] = deque()
    for stamp, frame in stamped:
        heapq.heappush(stamps, stamp)
        frames.append(frame)
        if len(frames) > _MOST_REORDERED:
            yield heapq.heappop(stamps), frames.popleft()
    yield from zip(sorted(stamps), frames, strict=True)
