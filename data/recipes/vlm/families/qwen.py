"""The Qwen-VL generations: their resizing and patch order without the stock processor's float work, and their boxes."""

from functools import lru_cache, partial
from typing import Any

import torch

from ....media.images import resize
from ....media.video_decode import Fit
from ...batch import Shown
from ..box_text import TokenBoxes
from ..settings import VLMData
from .stock import Inputs, StockFamily, check_aspect_ratio, video_metadata


class _QwenVL(StockFamily):
    processor_class: str
    budget_spans_video = False  # whether the processor counts a video's pixels over all frames, or for each

    @classmethod
    def claims(cls, processor: Any) -> bool:
        return any(kind.__name__ == cls.processor_class for kind in type(processor).__mro__)

    def set_budgets(self, config: VLMData) -> None:
        image, video = self.processor.image_processor, self.processor.video_processor
        self.patch, self.merge, self.depth = image.patch_size, image.merge_size, image.temporal_patch_size
        self.cell = self.patch * self.merge  # the side of the square that becomes one token
        # A checkpoint's own budgets can give one medium more tokens than a whole row may have.
        room = 3 * config.longest_example // 4 * self.cell**2
        video_room = room * self.depth // (1 if self.budget_spans_video else self._padded(config.frames))
        image.size = _bounds(image.size, config.min_pixels, config.max_pixels or min(room, image.size["longest_edge"]))
        video.size = _bounds(video.size, None, min(video_room, video.size["longest_edge"]))
        video.size = self._video_bounds(config)
        video.cap_pixels_per_frame = False

    def fit_image(self, pixels: torch.Tensor, config: VLMData) -> torch.Tensor:
        bounds = _bounds(self.processor.image_processor.size, None, config.max_pixels)
        size = _stock_size(self.cell, bounds["shortest_edge"], bounds["longest_edge"], 0, 1, *pixels.shape[1:])
        return resize(pixels, *size)

    def video_fit(self, config: VLMData) -> Fit:
        bounds, depth = self._video_bounds(config), self.depth if self.budget_spans_video else 0
        return partial(_stock_size, self.cell, bounds["shortest_edge"], bounds["longest_edge"], depth)

    def least_tokens(self, shown: Shown) -> int:
        frames, _, height, width = shown["frames"].shape
        return self._padded(frames) // self.depth * height * width // self.cell**2

    def encode(self, media: list[Shown], config: VLMData) -> tuple[list[str], list[Inputs]]:
        encoded = [self._image(shown) if shown["kind"] == "image" else self._video(shown) for shown in media]
        return [text for text, _ in encoded], [inputs for _, inputs in encoded]

    def collate(self, inputs: list[Inputs]) -> tuple[list[Inputs], Inputs]:
        names = sorted({name for each in inputs for name in each})
        joined = {name: torch.cat([each[name] for each in inputs if name in each]) for name in names}
        pixels = {name: joined.pop(name).movedim(3, 1) for name in names if name.startswith("pixel_values")}
        return [pixels] if pixels else [], joined

    def _image(self, picture: Shown) -> tuple[str, Inputs]:
        patches, grid = self._patches(picture["frames"], 1)
        text = self.processor.image_token * (patches.shape[0] // self.merge**2)
        return text, {"pixel_values": patches, "image_grid_thw": grid}

    def _video(self, clip: Shown) -> tuple[str, Inputs]:
        frames, metadata = clip["frames"], video_metadata(clip)
        seconds = torch.tensor([self.depth / metadata.sampled_fps])
        padding = frames[-1:].expand(self._padded(len(frames)) - len(frames), -1, -1, -1)
        patches, grid = self._patches(torch.cat([frames, padding]), self.depth)
        text = self.processor.replace_video_token({"video_grid_thw": grid, "video_metadata": [metadata]}, 0)
        return text, {"pixel_values_videos": patches, "video_grid_thw": grid, "second_per_grid_ts": seconds}

    def _patches(self, frames: torch.Tensor, depth: int) -> tuple[torch.Tensor, torch.Tensor]:
        """(T, 3, H, W) to (patches, depth, patch * patch, 3), and their grid.

        Colours stay last, so that a line of a patch is one run of bytes, which NumPy moves as a single item.
        """
        pixels = frames.numpy().transpose(0, 2, 3, 1)
        count, height, width, _ = pixels.shape
        rows, columns = height // self.cell, width // self.cell
        lines = pixels.ravel().view(f"V{3 * self.patch * pixels.itemsize}")
        cells = lines.reshape(count // depth, depth, rows, self.merge, self.patch, columns, self.merge)
        patches = cells.transpose(0, 2, 5, 3, 6, 1, 4).flatten().view(pixels.dtype).reshape(-1, depth, self.patch**2, 3)
        return torch.from_numpy(patches), _grid(count // depth, height // self.patch, width // self.patch)

    def _video_bounds(self, config: VLMData) -> Any:
        """Our `min_pixels` is for a frame and `video_max_pixels` for the video, so one of them must be converted."""
        least, most, frames = config.min_pixels, config.video_max_pixels, self._padded(config.frames)
        if self.budget_spans_video and least:
            least *= frames
        if not self.budget_spans_video and most:
            most //= frames
        return _bounds(self.processor.video_processor.size, least, most)

    def _padded(self, frames: int) -> int:
        return frames + -frames % self.depth


class Qwen2VL(_QwenVL):
    """Boxes run from 0 to 1000, between tokens of their own."""

    processor_class = "Qwen2VLProcessor"
    box_style = TokenBoxes()


class Qwen25VL(_QwenVL):
    """Boxes are JSON, in pixels of the resized picture."""

    processor_class = "Qwen2_5_VLProcessor"

    def box_frame(self, shown: Shown) -> tuple[int, int]:
        return shown["frames"].shape[3], shown["frames"].shape[2]


class Qwen3VL(_QwenVL):
    """Qwen3-VL and its successors, which share its processor. Boxes are JSON, from 0 to 1000."""

    processor_class = "Qwen3VLProcessor"
    budget_spans_video = True


@lru_cache(maxsize=1024)
def _grid(*sizes: int) -> torch.Tensor:
    """Shared among samples, so it must not be changed in place."""
    return torch.tensor([sizes])


def _bounds(size: Any, least: int | None, most: int | None) -> Any:
    """A processor's `size`, whose two "edges" are counts of pixels, with those that are given in their place."""
    most = most or size["longest_edge"]
    return type(size)(shortest_edge=min(least or size["shortest_edge"], most), longest_edge=most)


def _stock_size(cell: int, least: int, most: int, depth: int, frames: int, height: int, width: int) -> tuple[int, int]:
    """The stock rule for one picture or, with a temporal `depth`, for a whole video."""
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as smart_resize_video

    check_aspect_ratio(height, width)
    if depth:
        return smart_resize_video(max(frames, depth), height, width, depth, cell, least, most)
    return smart_resize(height, width, cell, least, most)
