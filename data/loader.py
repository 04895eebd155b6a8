"""Batches from any source, outside the training loop."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from PIL import Image

from .media.images import decode_image, image_of, to_tensor
from .recipes.base import Batch, Example, Recipe
from .recipes.tokens import has_codes, read_codes
from .sample import Sample
from .settings import DataConfig, Limits, SourceConfig
from .stream.stream import Stream


def make_loader(
    path: str | list[str], transform: Callable[[Image.Image], Any] | None = None, batch_size: int = 32,
    *, shuffle: bool = False, seed: int = 0, num_workers: int = 0, **source: Any,
) -> "Loader":  # fmt: skip
    """Batches of `images`, `captions`, `labels` and `keys`: one pass in stored order, or the endless stream
    with `shuffle`.

    `transform` gets an upright RGB Pillow image; without one, images are (3, H, W) uint8. They are stacked
    where their shapes agree. Other keywords are a source's settings, such as `root` or `split`.

    Token shards give `codes`, (B, h, w) int64, in place of `images`: the first stored view, or with `shuffle` any.
    """
    sources = [SourceConfig(path, **source)]
    config = DataConfig(train=sources, num_workers=num_workers)
    return Loader(Stream(config, _Plain(transform, config.limits), seed=seed, batch_size=batch_size), shuffle)


class Loader:
    """Can be iterated more than once. A shuffled one goes on where it stopped."""

    def __init__(self, stream: Stream, shuffle: bool) -> None:
        self.stream, self.shuffle = stream, shuffle

    def __iter__(self) -> Iterator[Batch]:
        stream = self.stream
        batches = stream.batches() if self.shuffle else stream.one_pass(stream.train, stream.batch_size)
        return (batch for batch in batches if batch["keys"])


class _Plain(Recipe):
    def __init__(self, transform: Callable[[Image.Image], Any] | None, limits: Limits) -> None:
        self.transform, self.limits = transform or to_tensor, limits

    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        captions = sample.captions() or [""]
        example: Example = {"caption": rng.choice(captions) if train else captions[0], "label": sample.label()}
        if has_codes(sample):
            example["codes"] = read_codes(sample, rng if train else None)
            if not isinstance(sample.find("image"), bytes):  # its key may still name the picture that it came from
                return [example]
        if sample.find("image") is None and sample.find("video") is not None:
            from .media.video import FrameSampling, read_video

            frames = read_video(
                sample.find("video"), sample, FrameSampling(), self.limits, rng if train else None
            ).frames
            images = [self.transform(Image.fromarray(frame)) for frame in frames]
            return [example | {"image": _stacked(images)}]
        return [example | {"image": self.transform(decode_image(image_of(sample), self.limits))}]

    def collate(self, examples: list[Example]) -> Batch:
        batch: Batch = {
            "captions": [example["caption"] for example in examples],
            "labels": [example["label"] for example in examples],
        }
        for name, field in (("images", "image"), ("codes", "codes")):
            if any(field in example for example in examples):
                batch[name] = _stacked([example.get(field) for example in examples])
        return batch


def _stacked(images: list[Any]) -> Any:
    alike = all(isinstance(image, torch.Tensor) and image.shape == images[0].shape for image in images)
    return torch.stack(images) if alike else images
