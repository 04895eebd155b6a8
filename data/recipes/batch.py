"""The fields of examples and batches, for all three jobs. This is the one place that documents them.

An example is what a recipe makes of a sample, and is never split across micro-batches. A batch is a plain dict.
Tensors in plain dicts and lists are moved to the device. Any other container stays on the host, so no key is special:
a recipe that wants tensors left there puts them in a `UserDict`, as the VLM's does with `host`.

In the shapes, B counts a batch's examples and T its tokens.
"""

from typing import Any, Literal, NotRequired, TypedDict

import numpy as np
from torch import Tensor


class ExampleFields(TypedDict):
    """What the stream reads from any recipe's example. The recipe adds whatever its own `collate` needs."""

    counts: NotRequired[dict[str, int]]  # by unit, such as `tokens` or `targets`: what a loss term is divided by
    notes: NotRequired[list[str]]  # events to count in the log, such as `cut/text`
    key: NotRequired[str]  # its sample's; set by the stream
    source: NotRequired[str]  # likewise


class BatchFields(TypedDict):
    """What every batch has. A validation batch whose samples were all bad has nothing else, and empty lists."""

    keys: list[str]  # each example's sample key
    sources: list[str]  # and its source's name
    counts: dict[str, list[int]]  # each example's `counts`, and `samples`, which is 1 for each
    index: NotRequired[int]  # in training: the micro-batch's number in the run
    skips: NotRequired[list[Any]]  # in validation: the bad samples that were left out
    skipped: NotRequired[int]  # and their number
    number: NotRequired[int]  # in validation: the batch's number in the pass
    rows_read: NotRequired[list[int]]  # and the numbers of the rows that it was made from, bad ones included
    positions: NotRequired[list[tuple[int, int]]]  # and for each example, its row's number and its place in that row


class TokenizerBatch(BatchFields):
    images: Tensor  # (B, 3, S, S) uint8


class MLMBatch(BatchFields):
    """Here T is the length of the longest text, and shorter ones are padded."""

    texts: list[str]
    clean_ids: Tensor  # (B, T)
    masked_ids: Tensor  # (B, T), what the model reads
    labels: Tensor  # (B, T), the clean id where a token was chosen for masking and -100 elsewhere
    word_ids: Tensor  # (B, T), the word that each token belongs to, and -1 for special tokens
    attention_mask: Tensor  # (B, T) bool
    targets: Tensor  # the positions of the labels in the flattened batch
    images: NotRequired[Tensor]  # (B, 3, S, S) uint8, unless the model reads text only
    angles: NotRequired[Tensor]  # (B,), in training: the degrees by which the device turns each picture
    other_images: NotRequired[Tensor]  # like `images`, in validation: pictures of other rows, for the shuffled control


class Shown(TypedDict):
    """A picture or video as the model sees it: resized and augmented, but not yet cut into patches."""

    kind: Literal["image", "video"]
    frames: Tensor  # (frames, 3, H, W) uint8; a picture has one
    size: tuple[int, int]  # the original's upright width and height
    times: list[float] | None  # of a video's frames, in seconds
    duration: NotRequired[float]  # of the part of a video that was sampled
    boxes: NotRequired[list[list[float]]]  # the coordinates in the text that belong to it


class VLMExample(ExampleFields):
    """One prompt with any number of answers. Where `VLMHost` has a field for prompts, an example has its own entry."""

    input_ids: list[int]
    labels: list[int]
    branches: list[int]
    inputs: list[dict[str, Tensor]]  # its media in the family's form
    shown: list[Shown]
    question: str  # the last one
    answer: str  # the last one, without its reasoning
    row: dict[str, Any]


class VLMHost(TypedDict):
    """The part of a VLM batch from which the model works out its layout. It stays on the host, in a `UserDict`.

    Examples lie end to end, without padding. One with several answers is a tree: a shared prefix, and then a branch
    for each answer. The prefix holds all media and no labels. A branch may begin with unlabelled tokens, such as its
    own question, and a label on its first token is predicted from the last token of the prefix.
    """

    input_ids: Tensor  # (T,)
    labels: Tensor  # (T,), a trained token's own id and -100 elsewhere; not shifted
    lengths: list[int]  # each example's tokens
    branches: list[list[int]]  # the tokens of each example's branches; [] if it is no tree. A pair is chosen, rejected
    media: dict[str, Tensor]  # what describes the pixels' layout, such as Qwen-VL's `image_grid_thw`
    media_owners: list[int]  # the example of each entry of the batch's `media`; for Qwen-VL, of each medium
    pack_tokens: int | None  # `data.pack_tokens`, which padding must keep to as well

    # The rest is there in validation and with `reads="prompts"`, with an entry for each example.
    prompt_ids: NotRequired[list[list[int]]]  # the template's generation prompt for the last answer
    prompt_length: NotRequired[list[int]]  # the tokens in front of that answer's first trained one
    question: NotRequired[list[str]]
    references: NotRequired[list[list[str]]]  # right answers, without reasoning; boxes are in the model's convention
    choices: NotRequired[list[dict[str, str] | None]]  # {letter: text} of a multiple-choice question
    scores: NotRequired[list[list[str] | None]]  # the source's own `scores`
    # For each medium: the width and height that the model's box coordinates span, then the original's.
    box_frames: NotRequired[list[list[tuple[int, int, int, int]]]]
    thumbnails: NotRequired[list[np.ndarray | None]]  # the first medium, small, as (H, W, 3) uint8
    control_ids: NotRequired[list[int]]  # one list for the batch: the tokens to leave out of a decoded answer


class VLMBatch(BatchFields):
    """Its `counts` are `samples`, `tokens`, `targets` and `answers` (a tree's branches, or else 1)."""

    host: VLMHost
    media: list[dict[str, Tensor]]  # the processor's pixel inputs, uint8 where the device can normalise them
    rows: list[dict[str, Any]]  # each example's own fields, whole, apart from the bytes of its media
