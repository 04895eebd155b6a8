"""Token shards, which `tools.encode` writes: reading their codes, and the recipe of a class-conditional generator.

A sample has `codes.npy`, of shape (h, w) or (views, h, w). Its `json` has the `tokenizer`'s fingerprint and the
`image_size`, so a shard stays identified wherever it is copied.
"""

import io
import os
import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..errors import BadSample, DataError
from ..sample import Sample
from ..settings import EDITABLE, Positive
from ..sources.paths import localise
from ..sources.shard_index import read_index
from .base import Batch, Example, Recipe
from .tokenizer import TokenizerData, TokenizerRecipe

CODES = "codes.npy"


def has_codes(sample: Sample) -> bool:
    return CODES in sample.row


def read_codes(sample: Sample, rng: random.Random | None = None) -> torch.Tensor:
    """(h, w) int64: a random one of the stored views, or the first (the plain centre crop) with no `rng`."""
    try:
        views = np.lib.format.read_array(io.BytesIO(sample.row[CODES]), allow_pickle=False)
    except (ValueError, TypeError, EOFError) as error:
        raise BadSample("bad_codes", f"{CODES} is not a NumPy array ({error})") from None
    if views.dtype.kind not in "iu" or views.ndim not in (2, 3) or not views.size:
        raise BadSample("bad_codes", f"{CODES} holds {views.dtype} of shape {views.shape}, not (h, w) integers")
    if views.ndim == 3:
        views = views[rng.randrange(len(views)) if rng else 0]
    return torch.from_numpy(views.astype(np.int64))


@dataclass
class TokenData(TokenizerData):
    # How many classes the labels number from 0, or their names, or a folder of token shards, whose index lists them.
    # Null: the folder of the first training source.
    classes: Positive | list[str] | str | None = field(default=None, metadata=EDITABLE)
    # Accept shards that do not say which tokenizer wrote them.
    trust_unmarked_shards: bool = field(default=False, metadata=EDITABLE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.classes is None and self.train and isinstance(self.train[0].path, str):
            self.classes = self.train[0].path  # recorded, since a tool may replace the sources

    def class_names(self) -> list[str]:
        if isinstance(self.classes, int):
            return [str(number) for number in range(self.classes)]
        names = self.classes
        if isinstance(names, str):
            folder = localise(names)
            index = None if os.path.isfile(folder) else read_index(folder, self.limits.network_tries)
            if not index or not index.about.get("classes"):
                raise DataError(
                    f"{names} is not a folder of labelled token shards: write them with tools.encode, "
                    "or set data.classes to the number or the names of the classes"
                )
            names = index.about["classes"]
        if not names or len(set(names)) < len(names):
            raise DataError("data.classes must name at least one class, and each only once")
        return list(names)


class TokenRecipe(Recipe):
    """A batch has `labels` (B,), and `codes` (B, h, w) from token shards or `images` (B, 3, S, S) uint8 from pictures.

    `fingerprint`, `grid` and `codebook_size` describe the tokenizer, and shards of any other are refused.
    """

    def __init__(self, config: TokenData, fingerprint: str, grid: tuple[int, int], codebook_size: int) -> None:
        self.config, self.fingerprint, self.grid, self.codebook_size = config, fingerprint, grid, codebook_size
        self.pictures = TokenizerRecipe(config, 1, tokens=grid[0] * grid[1])
        self.classes = config.class_names()
        self._numbers = {name: number for number, name in enumerate(self.classes)}
        for source in (*config.train, *config.val):  # each sample is checked too, but this comes before any work
            folder = os.path.expanduser(source.path) if isinstance(source.path, str) else ""
            if os.path.isdir(folder) and (index := read_index(folder)):
                self._require_own(folder, index.about.get("tokenizer", {}).get("fingerprint"))

    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        if not has_codes(sample):
            return [self.pictures.examples(sample, rng, train)[0] | {"label": self._label(sample)}]
        codes = read_codes(sample, rng if train else None)
        self._check_origin(sample, codes)
        return [{"codes": codes, "label": self._label(sample), "counts": {"tokens": codes.numel()}}]

    def collate(self, examples: list[Example]) -> Batch:
        labels = {"labels": torch.tensor([example["label"] for example in examples])}
        codes = [example["codes"] for example in examples if "codes" in example]
        if codes and len(codes) < len(examples):
            raise DataError("the sources of data.train, or of data.val, must be all token shards or all pictures")
        return labels | ({"codes": torch.stack(codes)} if codes else self.pictures.collate(examples))

    def preview(self, example: Example) -> dict[str, Any]:
        pieces = [(f"{self.classes[example['label']]}: ", False)]
        if "codes" not in example:
            return self.pictures.preview(example) | {"pieces": pieces}
        return {"pieces": [*pieces, (" ".join(map(str, example["codes"].flatten().tolist())), True)], "media": []}

    def class_number(self, label: int | str) -> int | None:
        """Text is a class's name, and an integer is its number."""
        if isinstance(label, str):
            return self._numbers.get(label)
        return label if isinstance(label, int) and 0 <= label < len(self.classes) else None

    def _label(self, sample: Sample) -> int:
        label = sample.label()
        if has_codes(sample) and not sample.config.label_field and "label" in sample.row:
            label = sample.row["label"]  # unlike `cls`, the `json` tells the folder "7" from the number 7
        if label is None or label == -1:  # the Hub's mark for a withheld label
            raise sample.lacks("label", "no_label")
        number = self.class_number(label)
        if number is None:
            raise DataError(
                f"{sample.origin}: sample {sample.key!r} has the label {label!r}, which is not among the "
                f"{len(self.classes)} of data.classes ({', '.join(self.classes[:5])}, ...)"
            )
        return number

    def _require_own(self, origin: str, written_by: str | None) -> None:
        if written_by not in (None, self.fingerprint):
            raise DataError(
                f"{origin} was written by another tokenizer ({written_by}, and this one is {self.fingerprint}): "
                "name that tokenizer, or encode the pictures again"
            )

    def _check_origin(self, sample: Sample, codes: torch.Tensor) -> None:
        """A mismatch is the whole source's, so it ends the run."""
        written_by, side = sample.row.follow("json.tokenizer"), sample.row.follow("json.image_size")
        if written_by is None and not self.config.trust_unmarked_shards:
            raise DataError(
                f"{sample.origin} does not say which tokenizer wrote it: encode the pictures again, "
                "or set data.trust_unmarked_shards=true if you are sure that it was this one"
            )
        self._require_own(sample.origin, written_by)
        if side not in (None, self.config.image_size):
            raise DataError(f"{sample.origin} was encoded at {side} px: set data.image_size={side}")
        if codes.shape != self.grid or codes.min() < 0 or codes.max() >= self.codebook_size:
            raise DataError(
                f"{sample.origin} has {tuple(codes.shape)} codes up to {int(codes.max())}, and at data.image_size="
                f"{self.config.image_size} this tokenizer gives {self.grid} codes below {self.codebook_size}"
            )
