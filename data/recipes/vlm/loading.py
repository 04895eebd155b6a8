"""Decodes one row's media, each once, to what the model sees. The result is kept in `Media.loaded`."""

import itertools
import random
from collections.abc import Iterator
from functools import partial

import torch

from ...media.images import decode_pixels, resize
from ...media.locate import locate
from ...media.video import FrameSampling, read_video
from ...sample import Sample
from ..base import different_pictures
from ..batch import Shown
from .augment import Boxes, augment
from .conversation import Media, media_of
from .dialects import read_conversation
from .families import StockFamily
from .families.stock import check_aspect_ratio
from .settings import VLMData


class MediaLoader:
    def __init__(self, family: StockFamily, sample: Sample, config: VLMData, rng: random.Random, train: bool) -> None:
        self.family, self.sample, self.config, self.rng, self.train = family, sample, config, rng, train

    def load(self, item: Media) -> Shown:
        if item.loaded is None:
            item.loaded = self._decode(item, self.sample)
            self.augment(item, [])
        return item.loaded

    def decode_all(self, media: list[Media]) -> None:
        """Without augmentation, for a caller that must see the pictures first."""
        for item in media:
            if item.loaded is None:
                item.loaded = self._decode(item, self.sample)

    def augment(self, item: Media, boxes: Boxes) -> Boxes:
        """Returns where the boxes are afterwards."""
        if self.train and self.config.augment:
            item.loaded["frames"], boxes = augment(item.loaded["frames"], self.config.augment, self.rng, boxes)
        return boxes

    def augment_colours(self, item: Media) -> None:
        """Only those steps that leave everything in its place."""
        if self.train and "randaugment" in self.config.augment:
            item.loaded["frames"], _ = augment(item.loaded["frames"], ["randaugment"], self.rng, [[0, 0, 1, 1]])

    def swap(self, media: list[Media], others: Iterator[Sample]) -> None:
        """The shuffled control. Other rows' media take the size of this row's, so that no token changes."""
        self.decode_all(media)
        for kind, candidates in zip(("image", "video"), itertools.tee(others), strict=True):
            own = [item.loaded for item in media if item.kind == kind]
            found = different_pictures([shown["frames"] for shown in own], candidates, partial(self._frames_of, kind))
            for shown, frames in zip(own, itertools.cycle(found), strict=False):
                count, _, height, width = shown["frames"].shape
                spread = [index * len(frames) // count for index in range(count)]
                shown["frames"] = resize(frames[spread], height, width)

    def _frames_of(self, kind: str, other: Sample) -> Iterator[torch.Tensor]:
        for item in media_of(read_conversation(other, needs_answer=False).turns):
            if item.kind == kind:
                yield self._decode(item, other)["frames"]

    def _decode(self, item: Media, sample: Sample) -> Shown:
        if item.kind == "video":
            return self._decode_video(item, sample)
        pixels, size = decode_pixels(locate(item.value, sample), self.config.limits)
        check_aspect_ratio(*pixels.shape[1:])
        return Shown(kind="image", frames=self.family.fit_image(pixels, self.config)[None], size=size, times=None)

    def _decode_video(self, item: Media, sample: Sample) -> Shown:
        config = self.config
        rate = config.fps if config.frame_sampling == "fps" else None
        sampling = FrameSampling(config.frames, rate, config.skip_short_videos, item.start, item.end)
        draws = self.rng if self.train and config.frame_sampling == "random" else None
        fit, saved_rate = self.family.video_fit(config), item.fps or config.frame_folder_fps
        clip = read_video(item.value, sample, sampling, config.limits, draws, fit, saved_rate)
        frames = torch.from_numpy(clip.frames).permute(0, 3, 1, 2)
        if not self.train and config.val_control == "shuffle_frames":
            frames = frames[_another_order(len(frames), self.rng)]
        return Shown(kind="video", frames=frames, size=clip.size, times=clip.times, duration=clip.duration)


def _another_order(count: int, rng: random.Random) -> list[int]:
    """A short clip often draws its own order, which would be no control."""
    order = rng.sample(range(count), count)
    return order[::-1] if order == sorted(order) else order
