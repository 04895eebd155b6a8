"""The VLM recipe's settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from ...errors import DataError
from ...settings import EDITABLE, Count, DataConfig, Positive, SourceConfig

Rate = Annotated[float, (1e-6, None)]
Sampling = Literal["random", "middle", "fps"]
BoxConvention = Literal["pixels", "norm1000", "norm1"]
Reads = Literal["answers", "pairs", "prompts"]
PROMPTS = (
    "Describe this in one sentence.",
    "Write a short caption for this.",
    "What does this show? Keep it brief.",
    "Give a one-line description of what you see.",
    "Sum up the scene in a few words.",
    "Caption this briefly.",
    "In a sentence, what is shown here?",
    "Say briefly what can be seen.",
    "Write one line that could stand under this.",
    "Tell me in short what is going on here.",
    "Put the main content into one sentence.",
    "How would you describe this in a few words?",
)


@dataclass
class VLMSource(SourceConfig):
    system: str | None = None  # Overrides `data.system`.
    prompts: list[str] | None = None  # Overrides `data.prompts`.
    min_caption_tokens: Count | None = None  # Overrides `data.min_caption_tokens`.
    max_caption_tokens: Positive | None = None  # Overrides `data.max_caption_tokens`.
    max_pixels: Positive | None = None  # Overrides `data.max_pixels`.
    video_max_pixels: Positive | None = None  # Overrides `data.video_max_pixels`.
    frames: Positive | None = None  # Overrides `data.frames`.
    frame_sampling: Sampling | None = None  # Overrides `data.frame_sampling`.
    fps: Rate | None = None  # Overrides `data.fps`.
    frame_folder_fps: Rate | None = None  # Overrides `data.frame_folder_fps`.
    skip_short_videos: bool | None = None  # Overrides `data.skip_short_videos`.
    state_frame_times: bool | None = None  # Overrides `data.state_frame_times`.
    media_turn: bool | None = None  # Overrides `data.media_turn`.
    shuffle_qa: bool | None = None  # Overrides `data.shuffle_qa`.
    augment: list[Literal["crop", "flip", "randaugment"]] | None = None  # Overrides `data.augment`.
    captions: Literal["random", "all"] | None = None  # Overrides `data.captions`.
    independent_questions: bool | None = None  # Overrides `data.independent_questions`.
    box_convention: BoxConvention | None = None  # Overrides `data.box_convention`.
    scores: list[str] | None = field(default=None, metadata=EDITABLE)  # Overrides `metrics.scores`.


@dataclass
class VLMData(DataConfig):
    train: Sequence[VLMSource] = field(default_factory=list)
    val: Sequence[VLMSource] = field(default_factory=list)
    system: str = "You are a helpful assistant."  # The system message of rows without one; empty for none.
    # Requests for a caption. Validation uses the first.
    prompts: list[str] = field(default_factory=lambda: list(PROMPTS))
    # One of a row's captions, drawn anew each time; or all of them, after a picture that is computed once.
    captions: Literal["random", "all"] = "random"
    # Ask each question of a `QA` or `texts` row by itself, after media that are computed once.
    independent_questions: bool = False
    # What boxes that are already in the text are measured in, to have them converted. Null: they stay as they are.
    box_convention: BoxConvention | None = None
    enable_thinking: bool | None = None  # The chat template's switch of that name. Null: the template's default.
    min_caption_tokens: Count = 2  # Shorter captions are skipped and counted.
    max_caption_tokens: Positive = 127  # So are longer ones.
    max_length: Positive = 8192  # Tokens a sample, media included.
    # `cut` drops late turns, or the end of the first answer; never media tokens.
    too_long: Literal["cut", "skip"] = "cut"
    pack_tokens: Positive | None = None  # Fill each row with samples up to this many tokens.
    max_pixels: Positive | None = None  # The pixel budget of an image. Null: the processor's, within `max_length`.
    min_pixels: Positive | None = None  # Qwen-VL enlarges smaller images and frames to this. Null: the processor's.
    video_max_pixels: Positive | None = None  # The budget of all frames of a video. Null: the processor's.
    frames: Positive = 8  # Frames a video; with `fps` sampling, the most.
    frame_sampling: Sampling = "random"  # One frame from each equal span, random or central; or central at a rate.
    fps: Rate = 1.0  # That rate. A long video gets `frames`, spread over all of it.
    frame_folder_fps: Rate = 1.0  # The rate at which a folder or list of frames was saved.
    skip_short_videos: bool = False  # Skip a video with too few frames, instead of repeating its last.
    state_frame_times: bool = False  # Follow each video with a sentence that gives its frame count and times.
    media_turn: bool = False  # Put the first turn's media in a user turn of their own.
    shuffle_qa: bool = False  # Reorder a row's question and answer pairs in training.
    # The same for all frames of a clip.
    augment: list[Literal["crop", "flip", "randaugment"]] = field(default_factory=list)
    # Validate with the media of other rows, or with frames out of order.
    val_control: Literal["shuffle_media", "shuffle_frames"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for config in (self, *map(self.for_source, (*self.train, *self.val))):
            if not config.prompts:
                raise DataError("data.prompts needs at least one prompt")
            if config.min_caption_tokens > config.max_caption_tokens:
                raise DataError("data.min_caption_tokens is above data.max_caption_tokens")

    @property
    def longest_example(self) -> int:
        """In tokens. An example is never split, so it must also fit a packed row."""
        return min(self.max_length, self.pack_tokens or self.max_length)
