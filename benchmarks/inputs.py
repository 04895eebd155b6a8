"""The benchmarks' data, real where a path was given and generated otherwise, and their Qwen3-VL."""

import argparse
import io
import itertools
import json
import random
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

from data.recipes.vlm.settings import PROMPTS
from data.sources.demo import WORDS
from models.vlm.tiny import tiny_model, tiny_processor
from tools.importers import Options, read_items

SYSTEM, PROMPT = "You are a helpful assistant.", PROMPTS[0]


def _shape(
    layers: int, width: int, mlp: int, heads: int, kv_heads: int, vocabulary: int, depth: int, tower: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The sizes of a Qwen3-VL's language model, and of its vision tower of that `depth` and width."""
    text = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "vocab_size": vocabulary}
    text |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": width // heads}
    vision = {"depth": depth, "hidden_size": tower, "intermediate_size": 4 * tower, "num_heads": tower // 64}
    deepstack = [depth * quarter // 4 - 1 for quarter in (1, 2, 3)]
    return text, vision | {"num_position_embeddings": 2304, "deepstack_visual_indexes": deepstack}


SHAPES = {
    "8b": _shape(18, 768, 2304, 12, 3, 16_000, 16, 192),  # the 8B model's proportions, at a size that a CPU trains
    "122m": _shape(28, 384, 1152, 6, 3, 151_936, 24, 192),  # the real vocabulary, so the head is half the weights
    "2b": _shape(28, 2048, 6144, 16, 8, 151_936, 24, 1024),  # the real 2B model's sizes, for a GPU
}


class Inputs:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.folder, self.options = folder, options
        self.rounds: int = options.rounds
        self.count = 16 if options.small else 512
        self.batch_size: int = options.batch_size or (32 if options.shape == "2b" and not options.small else 8)
        self.figures: dict[str, Any] = {}  # for --json, by benchmark

    @cached_property
    def captioned(self) -> list[tuple[bytes, str]]:
        """JPEGs of up to 300 px, with a caption each."""
        if self.options.captions:
            items = (item for item in read_items(self.options.captions, Options()) if item.captions)
            return [
                (item.path.read_bytes(), " ".join(item.captions[0].split()))
                for item in itertools.islice(items, self.count)
            ]
        return [
            (_picture(seed, [(300, 200), (300, 225), (225, 300)][seed % 3]), _words(seed, 8, 14))
            for seed in range(self.count)
        ]

    @cached_property
    def photos(self) -> list[tuple[bytes, str]]:
        """JPEGs of about 500 px, with the same captions."""
        paths = sorted(self.options.photos.glob("*.jp*g")) if self.options.photos else []
        pictures = [path.read_bytes() for path in paths[: self.count]] or [
            _picture(seed, (500, 375)) for seed in range(min(64, self.count))
        ]
        return [
            (picture, caption)
            for picture, (_, caption) in zip(itertools.cycle(pictures), self.captioned[: self.count // 2], strict=False)
        ]

    @cached_property
    def answers(self) -> list[tuple[str, str]]:
        """Questions with long answers."""
        if self.options.answers:
            return [(row["QA"][0]["q"], row["QA"][0]["a"]) for row in json.loads(self.options.answers.read_bytes())]
        return [(_words(seed, 8, 20), _words(-seed - 1, 60, 230)) for seed in range(self.count)]

    @cached_property
    def five_captions(self) -> list[dict[str, Any]]:
        """Rows of a picture's bytes and its five captions."""
        if not self.options.five_captions:
            return [
                {"image": picture, "captions": [_words(5 * seed + more, 8, 14) for more in range(5)]}
                for seed, (picture, _) in enumerate(self.captioned)
            ]
        found: dict[Path, list[str]] = {}
        for item in read_items(self.options.five_captions, Options()):
            found.setdefault(item.path, []).extend(" ".join(caption.split()) for caption in item.captions)
        full = [(path, captions[:5]) for path, captions in found.items() if len(set(captions[:5])) == 5]
        return [{"image": path.read_bytes(), "captions": captions} for path, captions in full[: self.count]]

    @cached_property
    def pairs(self) -> list[dict[str, Any]]:
        """Rows of a picture's bytes, a question, and a chosen and a rejected answer."""
        if not self.options.pairs:
            return [
                {"image": picture, "question": PROMPT, "chosen": caption, "rejected": _words(-seed - 1, 8, 14)}
                for seed, (picture, caption) in enumerate(self.captioned)
            ]
        rows = map(json.loads, self.options.pairs.read_bytes().splitlines()[: self.count])
        return [
            {"image": (self.options.pairs.parent / row["image"]).read_bytes()}
            | {name: " ".join(row[name].split()) for name in ("question", "chosen", "rejected")}
            for row in rows
        ]

    @cached_property
    def clips(self) -> list[Path]:
        if self.options.videos:
            return sorted(self.options.videos.iterdir())[:16]
        return [
            write_clip(self.folder / f"clip{seed}.mp4", 8, (320, 240), seed)
            for seed in range(2 if self.options.small else 8)
        ]

    @cached_property
    def qwen(self) -> str:
        """A random Qwen3-VL of `--shape`. Its tokenizer is trained on the texts, so lengths are as a real one's."""
        texts = [
            SYSTEM,
            PROMPT,
            "system\nuser\nassistant\n",
            *(text for _, text in self.captioned),
            *itertools.chain(*self.answers),
            *(caption for row in self.five_captions for caption in row["captions"]),
            *(row[name] for row in self.pairs for name in ("question", "chosen", "rejected")),
        ]
        processor = tiny_processor("qwen3_vl", 16, texts)
        processor.image_processor.size.longest_edge = 256 * 256
        torch.manual_seed(0)
        text, vision = ({}, {}) if self.options.small else SHAPES[self.options.shape]
        for part in (processor, tiny_model("qwen3_vl", processor, text, vision | {"patch_size": 16})):
            part.save_pretrained(self.folder / "qwen")
        return str(self.folder / "qwen")

    def conversations(self, name: str, long_share: float) -> Path:
        """A file of one-turn rows, of which that share has long answers."""
        rows = []
        for index, (picture, caption) in enumerate(self.captioned):
            is_long = index % 2 < 2 * long_share
            question, answer = self.answers[index % len(self.answers)] if is_long else (PROMPT, caption)
            rows.append({"image": picture, "QA": [{"q": question, "a": answer}]})
        return self.write_rows(name, rows)

    def write_rows(self, name: str, rows: list[dict[str, Any]]) -> Path:
        """A file of these rows, numbered, with their pictures beside it."""
        lines = []
        for index, row in enumerate(rows):
            (self.folder / f"{name}{index}.jpg").write_bytes(row["image"])
            lines.append(json.dumps(row | {"id": index, "image": f"{name}{index}.jpg"}) + "\n")
        (self.folder / f"{name}.jsonl").write_text("".join(lines))
        return self.folder / f"{name}.jsonl"


def messages_of(question: str, answer: str) -> list[dict[str, object]]:
    return [
        {"role": "system", "content": [{"type": "text", "text": SYSTEM}]},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]


def as_jpeg(image: Image.Image) -> bytes:
    image.convert("RGB").save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def write_clip(path: Path, seconds: int, size: Sequence[int], seed: int = 0) -> Path:
    """A panning texture in H.264 at 25 frames a second, with the encoder's usual key-frame interval and B-frames."""
    texture = np.asarray(Image.open(io.BytesIO(_picture(seed, (size[0], size[1])))))
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libx264", rate=25, width=size[0], height=size[1], options={"preset": "superfast"}
        )
        for index in range(25 * seconds):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(texture, index, axis=1), format="rgb24")))
        container.mux(stream.encode())
    return path


def _picture(seed: int, size: tuple[int, int]) -> bytes:
    """Noise at several scales, which compresses about as a photograph does."""
    rng = np.random.default_rng(seed)
    layers = [
        np.asarray(Image.fromarray(rng.integers(0, 256, (side, side, 3), dtype=np.uint8)).resize(size))
        for side in (4, 16, 96)
    ]
    return as_jpeg(Image.fromarray(np.mean(layers, axis=0).astype(np.uint8)))


def _words(seed: int, fewest: int, most: int) -> str:
    rng = random.Random(str(seed))
    return " ".join(rng.choices(WORDS, k=rng.randint(fewest, most))) + "."
