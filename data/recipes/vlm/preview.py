"""An example as people look at it: its tokens and boxes for check.html, and a thumbnail for `samples/`."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers.decoders import DecodeStream

from ...media.images import resize
from ..base import Example
from ..batch import Shown
from ..masking import IGNORED
from .box_text import LabelledBox, find_boxes
from .families import StockFamily
from .vocabulary import Vocabulary


class Token(NamedTuple):
    text: str  # empty for a token that ends inside a character, whose last token holds it
    trained: bool
    kept_plain: bool  # part of a text that is spelled like a control token


def preview(example: Example, vocabulary: Vocabulary, family: StockFamily, titles: list[str]) -> dict[str, Any]:
    """`tokens` ends where the `branches` start, and `pieces` covers both. `titles` names the first branches."""
    ids, labels = example["input_ids"], example["labels"]
    tokens = _tokens(ids, labels, vocabulary)
    pieces = []
    for trained, run in itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != IGNORED):
        pieces.append((vocabulary.encoder.decode([token for token, _ in run], skip_special_tokens=False), trained))
    starts = list(itertools.accumulate(example["branches"], initial=len(ids) - sum(example["branches"])))
    branches = [
        (titles[index] if index < len(titles) else f"answer {index + 1}", tokens[start:end])
        for index, (start, end) in enumerate(itertools.pairwise(starts))
    ]
    boxes = find_boxes(vocabulary.decode(ids)) if any("boxes" in shown for shown in example["shown"]) else []
    media = [{**shown, "boxes": _boxes_on(shown, boxes, family)} for shown in example["shown"]]
    return {"pieces": pieces, "tokens": tokens[: starts[0]], "branches": branches, "media": media}


def thumbnail(shown: list[Shown]) -> np.ndarray | None:
    """The first medium, small, with up to four frames side by side.

    NumPy, since each tensor that leaves a worker costs a file descriptor.
    """
    if not shown:
        return None
    frames = shown[0]["frames"]
    frames = frames[:: -(-len(frames) // 4)]
    scale = min(1, 192 / max(frames.shape[2:]))
    small = resize(frames, max(1, round(frames.shape[2] * scale)), max(1, round(frames.shape[3] * scale)))
    return torch.cat(list(small), dim=2).permute(1, 2, 0).numpy()


def _tokens(ids: list[int], labels: list[int], vocabulary: Vocabulary) -> list[Token]:
    decoder = DecodeStream(skip_special_tokens=False)
    texts = [decoder.step(vocabulary.encoder, token) or "" for token in ids]
    spelled_out: set[int] = set()  # the characters of control tokens' names
    for match in vocabulary.controls.finditer("".join(texts)):
        spelled_out.update(range(*match.span()))
    tokens, start = [], 0
    for token, label, text in zip(ids, labels, texts, strict=True):
        in_a_name = not spelled_out.isdisjoint(range(start, start + len(text)))
        tokens.append(Token(text, label != IGNORED, in_a_name and token not in vocabulary.control_ids))
        start += len(text)
    return tokens


def _boxes_on(shown: Shown, boxes: list[LabelledBox], family: StockFamily) -> list[LabelledBox]:
    """Those of the decoded boxes that belong to this picture, in pixels of its `frames`."""
    frame, size = family.box_frame(shown), (shown["frames"].shape[3], shown["frames"].shape[2])
    return [
        LabelledBox(label or "", [value / frame[i % 2] * size[i % 2] for i, value in enumerate(coordinates)])
        for label, coordinates in boxes
        if coordinates in shown.get("boxes", [])
    ]
