"""Decoded pictures and clips to a model's pixel inputs, still uint8, and to the text that stands for them.

The budgets are also written into the processor, so that an export preprocesses as training did.
"""

import math
from functools import partial
from typing import Any

import torch

from ...errors import BadSample, DataError
from ...media.images import resize
from ...media.video import Clip
from ...media.video_decode import Fit
from .dialects import Media
from .settings import VLMData

Inputs = dict[str, torch.Tensor]


def pixels_for(processor: Any, config: VLMData) -> "StockPixels":
    return (QwenPixels if type(processor).__name__.startswith("Qwen") else StockPixels)(processor, config)


class StockPixels:
    """Any processor, called with its normalisation switched off."""

    def __init__(self, processor: Any, config: VLMData) -> None:
        self.processor, self.max_pixels = processor, config.max_pixels
        # Without a video token of its own, a model gets a clip's frames as images.
        token = getattr(processor, "video_token", None)
        self.takes_video = hasattr(processor, "video_processor") and token in processor.tokenizer.get_added_vocab()
        if self.takes_video:
            video, by_rate = processor.video_processor, config.frame_sampling == "fps"
            video.do_sample_frames, video.max_frames = True, config.frames
            video.num_frames, video.fps = (None, config.fps) if by_rate else (config.frames, None)
        self._set_budgets(config)

    def _set_budgets(self, config: VLMData) -> None:
        image = self.processor.image_processor
        if config.min_pixels:
            raise DataError("data.min_pixels only applies to Qwen-VL")
        for name, value in self._tiling(config.max_pixels).items():
            setattr(image, name, type(image.size)(**value) if name == "size" else value)
        if config.max_pixels and hasattr(image, "image_grid_pinpoints"):
            grids = sorted(image.image_grid_pinpoints, key=math.prod)
            image.image_grid_pinpoints = [
                grid for grid in image.image_grid_pinpoints if math.prod(grid) <= config.max_pixels
            ] or grids[:1]
        # uint8 is only handed over where normalising on the device gives the processor's own result.
        probe = torch.arange(3 * 40 * 56).remainder(251).byte().view(3, 40, 56)
        stock, raw = (image([[probe]], return_tensors="pt", **options)["pixel_values"] for options in ({}, _RAW))
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (image.image_mean, image.image_std))
        self.raw = (
            raw.ndim > 3 and raw.shape[-3] == 3 and torch.allclose((raw.byte() / 255 - mean) / std, stock, atol=1e-4)
        )

    def _tiling(self, max_pixels: int | None) -> dict[str, Any]:
        """SmolVLM and Idefics enlarge every picture to a grid of tiles, so their budget is a number of tiles."""
        tile = getattr(self.processor.image_processor, "max_image_size", None)
        if not max_pixels or not tile:
            return {}
        across = max(1, math.isqrt(max_pixels) // tile["longest_edge"])
        return {"size": {"longest_edge": across * tile["longest_edge"]}, "do_image_splitting": across > 1}

    def fit_image(self, pixels: torch.Tensor, config: VLMData) -> torch.Tensor:
        """Bring a picture, (3, H, W), within the budget."""
        _check_shape(*pixels.shape[1:])
        tiled = hasattr(self.processor.image_processor, "image_grid_pinpoints") and config.max_pixels == self.max_pixels
        if tiled or self._tiling(config.max_pixels):
            return pixels
        return resize(pixels, *_shrink(config.max_pixels, 1, *pixels.shape[1:]))

    def video_fit(self, config: VLMData) -> Fit:
        size = self.processor.video_processor.size if self.takes_video else {}
        return (
            partial(_fixed, size["height"], size["width"])
            if size.get("height")
            else partial(_shrink, config.video_max_pixels)
        )

    def encode(self, media: list[Media], config: VLMData) -> tuple[list[str], list[Inputs]]:
        """Each medium's text, and the sample's inputs."""
        options = _RAW if self.raw else {}
        images = [item.loaded for item in media if item.kind == "image"]
        calls = [
            (
                "video",
                {"videos": [item.loaded.frames], "video_metadata": [_metadata(item.loaded)], "do_sample_frames": False},
            )
            for item in media
            if item.kind == "video"
        ]
        texts: dict[str, list[str]] = {"image": [], "video": []}
        inputs = []
        for kind, arguments in (
            [("image", {"images": [images], **self._tiling(config.max_pixels)})] if images else []
        ) + calls:
            placeholders = getattr(self.processor, f"{kind}_token") * (len(images) if kind == "image" else 1)
            output = self.processor(text=[placeholders], return_text_replacement_offsets=True, **arguments, **options)
            texts[kind] += [entry["replacement"] for entry in output["text_replacement_offsets"][0]]
            tensors = {name: _tensor(value) for name, value in output.items() if name not in _TEXT_INPUTS}
            inputs.append(
                {name: t.byte() if self.raw and name.startswith("pixel_values") else t for name, t in tensors.items()}
            )
        return [texts[item.kind].pop(0) for item in media], inputs

    def collate(self, inputs: list[Inputs]) -> tuple[list[Inputs], Inputs]:
        """What goes to the device, and what stays on the host."""
        return inputs, {}


class QwenPixels(StockPixels):
    """Qwen-VL's resizing and patch order, without the stock processor's float work."""

    def _set_budgets(self, config: VLMData) -> None:
        image, video = self.processor.image_processor, self.processor.video_processor
        self.patch, self.merge, self.depth = image.patch_size, image.merge_size, image.temporal_patch_size
        self.factor = self.patch * self.merge
        # Qwen3-VL's processor counts a video's pixels over all frames; earlier ones count them for each.
        self.whole_video = not type(video).__name__.startswith("Qwen2")
        # A checkpoint's own budgets can give one medium more tokens than a whole row may have.
        room = 3 * min(config.max_length, config.pack_tokens or config.max_length) // 4 * self.factor**2
        video_room = room * self.depth // (1 if self.whole_video else self._padded(config.frames))
        image.size = self._size(
            image.size, config.min_pixels, config.max_pixels or min(room, image.size["longest_edge"])
        )
        video.size = self._size(video.size, None, min(video_room, video.size["longest_edge"]))
        video.size = self._video_size(config)
        video.cap_pixels_per_frame = False

    def _size(self, size: Any, least: int | None, most: int | None) -> Any:
        most = most or size["longest_edge"]
        return type(size)(shortest_edge=min(least or size["shortest_edge"], most), longest_edge=most)

    def _video_size(self, config: VLMData) -> Any:
        least, most, frames = config.min_pixels, config.video_max_pixels, self._padded(config.frames)
        least, most = (least and least * frames, most) if self.whole_video else (least, most and most // frames)
        return self._size(self.processor.video_processor.size, least, most)

    def _padded(self, frames: int) -> int:
        return frames + -frames % self.depth

    def fit_image(self, pixels: torch.Tensor, config: VLMData) -> torch.Tensor:
        size = self._size(self.processor.image_processor.size, None, config.max_pixels)
        return resize(
            pixels, *_qwen_size(self.factor, size["shortest_edge"], size["longest_edge"], 0, 1, *pixels.shape[1:])
        )

    def video_fit(self, config: VLMData) -> Fit:
        size = self._video_size(config)
        return partial(
            _qwen_size, self.factor, size["shortest_edge"], size["longest_edge"], self.depth * self.whole_video
        )

    def encode(self, media: list[Media], config: VLMData) -> tuple[list[str], list[Inputs]]:
        texts, inputs = [], []
        for item in media:
            if item.kind == "image":
                patches, grid = self._patches(item.loaded[None], 1)
                texts.append(self.processor.image_token * (len(patches) // self.merge**2))
                inputs.append({"pixel_values": patches, "image_grid_thw": grid})
                continue
            frames, metadata = item.loaded.frames, _metadata(item.loaded)
            seconds = torch.tensor([self.depth / metadata.sampled_fps])
            last = frames[-1:].expand(self._padded(len(frames)) - len(frames), -1, -1, -1)
            patches, grid = self._patches(torch.cat([frames, last]), self.depth)
            texts.append(self.processor.replace_video_token({"video_grid_thw": grid, "video_metadata": [metadata]}, 0))
            inputs.append({"pixel_values_videos": patches, "video_grid_thw": grid, "second_per_grid_ts": seconds})
        return texts, inputs

    def _patches(self, frames: torch.Tensor, depth: int) -> tuple[torch.Tensor, torch.Tensor]:
        """(T, 3, H, W) to (patches, depth, patch * patch, 3).

        Colours stay last, so whole rows of a patch move at once.
        """
        count, _, height, width = frames.shape
        rows, columns = height // self.factor, width // self.factor
        cells = frames.permute(0, 2, 3, 1).reshape(
            count // depth, depth, rows, self.merge, self.patch, columns, self.merge, self.patch * 3
        )
        patches = cells.permute(0, 2, 5, 3, 6, 1, 4, 7).reshape(-1, depth, self.patch**2, 3)
        return patches, torch.tensor([[count // depth, height // self.patch, width // self.patch]])

    def collate(self, inputs: list[Inputs]) -> tuple[list[Inputs], Inputs]:
        merged = {
            name: torch.cat([each[name] for each in inputs if name in each])
            for name in sorted({n for each in inputs for n in each})
        }
        pixels: Inputs = {
            name: merged.pop(name).movedim(3, 1) for name in ("pixel_values", "pixel_values_videos") if name in merged
        }
        return [pixels] if pixels else [], merged


_RAW = {"do_rescale": False, "do_normalize": False}
_TEXT_INPUTS = (
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "mm_token_type_ids",
    "text_replacement_offsets",
    "video_metadata",
)


def _tensor(value: Any) -> torch.Tensor:
    return torch.stack([_tensor(item) for item in value]) if isinstance(value, list | tuple) else torch.as_tensor(value)


def _metadata(clip: Clip) -> Any:
    """Processors want frame numbers and a rate, so the true times go in as milliseconds."""
    from transformers.video_utils import VideoMetadata

    milliseconds = [round(time * 1000) for time in clip.times]
    return VideoMetadata(
        max(1, round(clip.duration * 1000)), fps=1000, duration=clip.duration, frames_indices=milliseconds
    )


def _check_shape(height: int, width: int) -> None:
    if max(height, width) > 200 * min(height, width):
        raise BadSample("bad_aspect_ratio", f"the picture is {width} x {height}")


def _fixed(height: int, width: int, *_: int) -> tuple[int, int]:
    return height, width


def _shrink(budget: int | None, frames: int, height: int, width: int) -> tuple[int, int]:
    scale = min(1, math.sqrt(budget / (frames * height * width))) if budget else 1
    return max(1, int(height * scale)), max(1, int(width * scale))


def _qwen_size(factor: int, least: int, most: int, depth: int, frames: int, height: int, width: int) -> tuple[int, int]:
    """The stock rule for one picture or, with a temporal `depth`, for a whole video."""
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as smart_resize_video

    _check_shape(height, width)
    if depth:
        return smart_resize_video(max(frames, depth), height, width, depth, factor, least, most)
    return smart_resize(height, width, factor, least, most)
