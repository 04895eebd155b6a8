"""Any family, through its own processor: decoded media to pixel inputs, and to the text that stands for them.

The budgets are also written into the processor, so that an export preprocesses as training did.
"""

import math
from functools import partial
from typing import Any

import torch

from ....errors import BadSample, DataError
from ....media.images import resize
from ....media.video_decode import Fit
from ...batch import Shown
from ..box_text import BoxStyle, JsonBoxes
from ..settings import VLMData

Inputs = dict[str, torch.Tensor]
_NOT_NORMALISED = {"do_rescale": False, "do_normalize": False}
_TEXT_INPUTS = (
    "input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "text_replacement_offsets", "video_metadata",
)  # fmt: skip


class StockFamily:
    """Calls the processor with its normalisation switched off, so that pixels travel as uint8."""

    box_style: BoxStyle = JsonBoxes()

    @classmethod
    def claims(cls, processor: Any) -> bool:
        """Whether this is the processor's family."""
        return True

    def __init__(self, processor: Any, config: VLMData) -> None:
        self.processor, self.config = processor, config
        # Without a video token of its own, a model gets a clip's frames as images.
        token = getattr(processor, "video_token", None)
        self.takes_video = hasattr(processor, "video_processor") and token in processor.tokenizer.get_added_vocab()
        if self.takes_video:
            video, by_rate = processor.video_processor, config.frame_sampling == "fps"
            video.do_sample_frames, video.max_frames = True, config.frames
            video.num_frames, video.fps = (None, config.fps) if by_rate else (config.frames, None)
        self.set_budgets(config)

    def set_budgets(self, config: VLMData) -> None:
        """Write the run's pixel budgets into the processor."""
        if config.min_pixels:
            raise DataError("data.min_pixels only applies to Qwen-VL")
        self._options = _NOT_NORMALISED if self._device_can_normalise() else {}

    def box_frame(self, shown: Shown) -> tuple[int, int]:
        """The width and height that box coordinates span."""
        return 1000, 1000

    def fit_image(self, pixels: torch.Tensor, config: VLMData) -> torch.Tensor:
        """Bring a picture, (3, H, W), within the budget."""
        return resize(pixels, *_shrink(config.max_pixels, 1, *pixels.shape[1:]))

    def fixed_frame_size(self) -> tuple[int, int] | None:
        """The height and width of every video frame, if the model has only one size."""
        size = self.processor.video_processor.size if self.takes_video else {}
        return (size["height"], size["width"]) if size.get("height") else None

    def video_fit(self, config: VLMData) -> Fit:
        if size := self.fixed_frame_size():
            return partial(_fixed, *size)
        return partial(_shrink, config.video_max_pixels)

    def least_tokens(self, shown: Shown) -> int:
        """A lower bound on a medium's tokens, by which decoding stops in a row that is far too long."""
        return len(shown["frames"])

    def image_options(self, config: VLMData) -> dict[str, Any]:
        """The processor's arguments for one source's pictures."""
        return {}

    def encode(self, media: list[Shown], config: VLMData) -> tuple[list[str], list[Inputs]]:
        """The text that takes the place of each medium's placeholder, and the sample's pixel inputs."""
        texts: dict[str, list[str]] = {"image": [], "video": []}
        inputs = []
        if images := [shown["frames"][0] for shown in media if shown["kind"] == "image"]:
            placeholders = self.processor.image_token * len(images)
            texts["image"], tensors = self._process(placeholders, images=[images], **self.image_options(config))
            inputs.append(tensors)
        for clip in (shown for shown in media if shown["kind"] == "video"):
            text, tensors = self._process(
                self.processor.video_token,
                videos=[clip["frames"]],
                video_metadata=[video_metadata(clip)],
                do_sample_frames=False,
            )
            texts["video"] += text
            inputs.append(tensors)
        return [texts[shown["kind"]].pop(0) for shown in media], inputs

    def collate(self, inputs: list[Inputs]) -> tuple[list[Inputs], Inputs]:
        """What goes to the device, and what stays on the host."""
        return inputs, {}

    def _process(self, placeholders: str, **media: Any) -> tuple[list[str], Inputs]:
        output = self.processor(text=[placeholders], return_text_replacement_offsets=True, **media, **self._options)
        tensors = {name: _tensor(value) for name, value in output.items() if name not in _TEXT_INPUTS}
        for name in tensors:
            if self._options and name.startswith("pixel_values"):
                tensors[name] = tensors[name].byte()
        return [entry["replacement"] for entry in output["text_replacement_offsets"][0]], tensors

    def _device_can_normalise(self) -> bool:
        """Whether normalising uint8 pixels on the device gives the processor's own result."""
        image = self.processor.image_processor
        probe = torch.arange(3 * 40 * 56).remainder(251).byte().view(3, 40, 56)
        stock = image([[probe]], return_tensors="pt")["pixel_values"]
        raw = image([[probe]], return_tensors="pt", **_NOT_NORMALISED)["pixel_values"]
        if raw.ndim <= 3 or raw.shape[-3] != 3:
            return False
        mean, std = torch.tensor(image.image_mean).view(3, 1, 1), torch.tensor(image.image_std).view(3, 1, 1)
        return torch.allclose((raw.byte() / 255 - mean) / std, stock, atol=1e-4)


def video_metadata(clip: Shown) -> Any:
    """Processors want frame numbers and a rate, so the true times go in as milliseconds."""
    from transformers.video_utils import VideoMetadata

    milliseconds, duration = [round(time * 1000) for time in clip["times"] or ()], clip["duration"]
    return VideoMetadata(max(1, round(duration * 1000)), fps=1000, duration=duration, frames_indices=milliseconds)


def check_aspect_ratio(height: int, width: int) -> None:
    if max(height, width) > 200 * min(height, width):
        raise BadSample("bad_aspect_ratio", f"the picture is {width} x {height}")


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, list | tuple):
        return torch.stack([_tensor(item) for item in value])
    return torch.as_tensor(value)


def _fixed(height: int, width: int, *_: int) -> tuple[int, int]:
    return height, width


def _shrink(budget: int | None, frames: int, height: int, width: int) -> tuple[int, int]:
    scale = min(1, math.sqrt(budget / (frames * height * width))) if budget else 1
    return max(1, int(height * scale)), max(1, int(width * scale))
