"""Masked text beside a square picture, for the image-conditioned BERT."""

import copy
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import torch

from ..errors import BadSample, DataError
from ..media.images import decode_pixels, image_of, resize, stack
from ..sample import Sample
from ..settings import DataConfig, Fraction, Positive, SourceConfig
from ..sources import open_sources
from ..stream.shuffle import permute
from .base import Batch, Example, Recipe, first_different
from .masking import IGNORED, mask_tokens

Degrees = Annotated[float, (0, 180)]
_LONGEST_WORD = 100  # characters; WordPiece makes one unknown token of a longer word


@dataclass
class MLMSource(SourceConfig):
    rotation: Degrees | None = None  # Overrides `data.rotation`.
    mask_rate: Fraction | None = None  # Overrides `data.mask_rate`.


@dataclass
class MLMData(DataConfig):
    train: Sequence[MLMSource] = field(default_factory=list)
    val: Sequence[MLMSource] = field(default_factory=list)
    # Which of a row's captions to use; `all` makes a sample of each.
    captions: Literal["first", "random", "all"] = "first"
    # Tokens a text, special ones included. Longer ones are cut between words.
    max_length: Annotated[int, (3, None)] = 64
    masking: Literal["token", "word"] = "word"  # What is chosen for masking.
    mask_rate: Fraction = 0.15  # The share that is chosen.
    image_size: Positive = 512  # Pictures are resized to this square, without cropping.
    rotation: Degrees = 20.0  # The largest random rotation in training.


class MLMRecipe(Recipe):
    """`MLMBatch` in batch.py lists a batch's fields."""

    def __init__(self, config: MLMData, tokenizer: Any, images: bool = True) -> None:
        if tokenizer.mask_token_id is None or tokenizer.pad_token_id is None or not tokenizer.is_fast:
            raise DataError(f"the tokenizer {tokenizer.name_or_path} must be a fast one with mask and padding tokens")
        self.config, self.tokenizer, self.images = config, tokenizer, images
        self.one_example_a_sample = config.captions != "all"
        self.shuffles_media = images
        self.encoder = copy.deepcopy(tokenizer.backend_tokenizer)
        self.encoder.encode_special_tokens = True  # "[MASK]" in a caption stays text
        self.encoder.no_padding()
        self.encoder.no_truncation()
        self.special_ids = set(tokenizer.all_special_ids)
        self.ordinary_ids = [index for index in range(len(tokenizer)) if index not in self.special_ids]

    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        config, captions = self.config.for_source(sample.config), sample.captions()
        if not captions:
            raise sample.lacks("text", "no_text")
        if config.captions != "all":
            captions = [rng.choice(captions) if train and config.captions == "random" else captions[0]]
        examples = [self._mask(text, config, rng) for text in captions]
        picture = self.picture(sample) if self.images else {}
        largest_angle = config.rotation if train else 0
        return [example | picture | {"angle": rng.uniform(-1, 1) * largest_angle} for example in examples]

    def shuffled_examples(self, sample: Sample, others: Iterator[Sample], rng: random.Random) -> list[Example]:
        """Validation reads each text twice: with its own picture, and with that of another row."""
        examples = self.examples(sample, rng, train=False)
        try:
            other = first_different(examples[0]["image"], others, lambda row: [self.picture(row)["image"]])
        except BadSample:
            return examples  # a source with one picture has no control, and is validated all the same
        return [example | {"other_image": other} for example in examples]

    def picture(self, sample: Sample) -> Example:
        side = self.config.image_size
        pixels, size = decode_pixels(image_of(sample), self.config.limits, side)
        return {"image": resize(pixels, side, side, "bilinear"), "size": size}

    def collate(self, examples: list[Example]) -> Batch:
        longest, pad = max(len(example["labels"]) for example in examples), self.tokenizer.pad_token_id
        batch: Batch = {
            name: torch.tensor([e[name] + [fill] * (longest - len(e[name])) for e in examples])
            for name, fill in (("clean_ids", pad), ("masked_ids", pad), ("labels", IGNORED), ("word_ids", -1))
        }
        batch["attention_mask"] = torch.arange(longest) < torch.tensor([[len(e["labels"])] for e in examples])
        batch["targets"] = (batch["labels"].flatten() != IGNORED).nonzero()[:, 0]
        batch["texts"] = [example["text"] for example in examples]
        if self.images:
            batch["images"] = stack([example["image"] for example in examples])
            if any(example["angle"] for example in examples):
                batch["angles"] = torch.tensor([example["angle"] for example in examples])
            if any("other_image" in example for example in examples):
                batch["other_images"] = stack([e["other_image" if "other_image" in e else "image"] for e in examples])
        return batch

    def preview(self, example: Example) -> dict[str, Any]:
        from torchvision.transforms.v2.functional import rotate

        runs = itertools.groupby(
            zip(example["masked_ids"], example["labels"], strict=True), lambda pair: pair[1] != IGNORED
        )
        pieces = [(self.tokenizer.decode([token for token, _ in run]) + " ", trained) for trained, run in runs]
        target = self.tokenizer.decode([label for label in example["labels"] if label != IGNORED])
        media = []
        if self.images:
            frames = rotate(example["image"], example["angle"])[None]
            media.append({"kind": "image", "size": example["size"], "frames": frames})
        return {
            "pieces": pieces,
            "text": self.tokenizer.decode(example["masked_ids"]),
            "target": target,
            "media": media,
        }

    def _mask(self, text: str, config: MLMData, rng: random.Random) -> Example:
        notes = []
        if len(text) > _LONGEST_WORD * config.max_length:  # the tokenizer would take gigabytes for a huge row
            text, notes = text[: _LONGEST_WORD * config.max_length], ["cut/text"]
        encoding = self.encoder.encode(text, add_special_tokens=False)
        room = config.max_length - self.encoder.num_special_tokens_to_add(False)
        if len(encoding) > room:
            keep = encoding.word_ids.index(encoding.word_ids[room])
            if not keep:
                raise BadSample("too_long", f"the first word of {text!r:.60} is over data.max_length")
            text, notes = text[: encoding.offsets[keep - 1][1]], ["cut/text"]
            encoding.truncate(keep)
        encoding = self.encoder.post_process(encoding)
        ids = encoding.ids
        words = [
            -1 if word is None or token in self.special_ids else word
            for token, word in zip(ids, encoding.word_ids, strict=True)
        ]
        if max(words, default=-1) < 0:
            raise BadSample("no_text", f"{text!r:.60} has no token that the vocabulary knows")
        masked, labels = mask_tokens(
            ids, words, config.mask_rate, config.masking == "word", self.tokenizer.mask_token_id, self.ordinary_ids, rng
        )
        counts = {
            "tokens": len(ids),
            "targets": len(ids) - labels.count(IGNORED),
            "text_tokens": len(ids) - words.count(-1),
        }
        return {
            "text": text,
            "clean_ids": ids,
            "masked_ids": masked,
            "labels": labels,
            "word_ids": words,
            "counts": counts,
            "notes": notes,
        }


def text_corpus(config: DataConfig, rows: int | None = None) -> Iterator[str]:
    """The captions of the training sources, with no picture decoded. `rows` caps each source."""
    found, problem = False, BadSample("no_text", "it is empty")
    for source in open_sources(config.train, "train", config):
        size = source.size or 0
        spread = source.seekable and rows is not None and rows < size
        samples = (source.get(permute(index, size, 0)) for index in range(size)) if spread else source
        for sample in itertools.islice(samples, rows):
            try:
                if not (captions := sample.captions()):
                    raise sample.lacks("text", "no_text")
            except BadSample as bad:  # training counts and reports it
                problem = bad
                continue
            if not source.held_out(sample):
                found = True
                yield from captions
    if not found:
        raise DataError(f"data.train has no text: {problem.detail}")
