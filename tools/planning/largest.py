"""The largest micro-batch that a config's settings allow, made of drawn rows by the job's own recipe."""

import math
import random
from contextlib import closing
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from data import Sample, VLMRecipe
from data.recipes.base import Batch, Example, Skip, attempt, make_batch
from training import Job, RunError

_LARGE_PICTURE = 4096**2  # pixels, where no setting limits them
_PROBE_WORDS = 8


@dataclass
class Rows:
    """Draws rows with as many pixels and tokens as the settings let through. `folder` takes the picture files."""

    config: Any
    recipe: Any
    folder: Path
    images: int = 1

    def __post_init__(self) -> None:
        data = self.config.data
        if not data.train:
            raise RunError("data.train lists no source. Its files need not exist, but its settings count")
        choices = [(source, media) for source in data.train for media in self._media(data.for_source(source))]
        if isinstance(self.recipe, VLMRecipe):
            tokens = [_tokens(self._example(source, media, words=1)) for source, media in choices]
            self.source, self.media = choices[tokens.index(max(tokens))]
            self.longest = self._filled(self.recipe.max_length)
        else:
            self.source, self.media = choices[0]
            self.longest = self._example(self.source, self.media, getattr(data, "max_length", _PROBE_WORDS))

    def describe(self) -> str:
        if "video" in self.media:
            return "a video"
        return {0: "text alone", 1: "a picture"}.get(self.images, f"{self.images} pictures")

    def batch(self, rows: int, pack_tokens: int | None) -> Batch:
        """`rows` samples, or that many rows packed with samples."""
        examples = [self.longest]
        if pack_tokens:
            whole, rest = divmod(pack_tokens, _tokens(self.longest))
            examples = [self.longest] * whole
            if rest >= _tokens(self._example(self.source, self.media, words=1)) or not whole:
                examples.append(self._filled(rest, total=rest))
        return make_batch(self.recipe, examples * rows) | {"index": 0}

    def _media(self, settings: Any) -> list[dict[str, Any]]:
        """A source is taken to hold videos if one of their settings was changed."""
        side = getattr(settings, "image_size", None)
        pixels = side**2 if side else getattr(settings, "max_pixels", None) or _LARGE_PICTURE
        media: list[dict[str, Any]] = [{"image": [self._picture(pixels)] * self.images} if self.images else {}]
        defaults = {item.name: item.default for item in fields(self.config.data)}
        if any(
            getattr(settings, key) != defaults[key] for key in defaults.keys() & {"video_max_pixels", "frames", "fps"}
        ):
            frame = self._picture((settings.video_max_pixels or _LARGE_PICTURE) // settings.frames)
            frames = math.ceil(settings.frames * max(1, settings.frame_folder_fps / settings.fps))
            media.append({"video": [frame] * frames})
        return media

    def _picture(self, pixels: int) -> str:
        side = math.isqrt(pixels) + 32  # a little over the budget, to be scaled down to it
        path = self.folder / f"{side}.jpg"
        if not path.exists():
            Image.new("RGB", (side, side)).save(path)
        return path.name

    def _filled(self, length: int, total: int | None = None) -> Example:
        """With `length` tokens from the start to the end of an answer, and at most `total` in all."""
        short, longer = (self._example(self.source, self.media, words) for words in (1, 1 + _PROBE_WORDS))
        for_each_word = (_tokens(longer) - _tokens(short)) / _PROBE_WORDS
        answers = short["counts"]["answers"]
        in_one_answer = (length - _tokens(short)) * answers
        in_all = (total or self.recipe.token_budget or math.inf) - _tokens(short)
        return self._example(self.source, self.media, 1 + max(0, int(min(in_one_answer, in_all) / for_each_word)))

    def _example(self, source: Any, media: dict[str, Any], words: int) -> Example:
        text, reads = " ".join(["a"] * words), getattr(self.recipe, "reads", None)
        rows: dict[str | None, dict[str, Any]] = {
            None: {"caption": text},
            "answers": {"QA": [{"q": "What?", "a": text}]},
            "pairs": {"question": "What?", "chosen": f"Yes {text}", "rejected": f"No {text}"},
            "prompts": {"QA": [{"q": text, "a": "a"}]},
        }
        if len(media.get("image", ())) == 1:
            media = {"image": media["image"][0]}
        plain = type(source)(**{item.name: getattr(source, item.name) for item in fields(source) if _shapes(item.name)})
        sample = Sample("drawn", rows[reads] | media, "tools.plan", str(self.folder), source="drawn", config=plain)
        outcome = attempt(self.recipe, sample, random.Random(0), train=True)
        if isinstance(outcome, Skip):
            raise RunError(
                f"the recipe refuses a row drawn to the config's limits ({outcome.reason}: {outcome.detail}). "
                "Plan with your own rows instead: --from-data 100"
            )
        return outcome[0]


def _shapes(setting: str) -> bool:
    """Whether a source's setting says how large its rows may be, and not where their fields and files are."""
    return setting != "root" and not setting.endswith(("_field", "_fields"))


def _tokens(example: Example) -> int:
    return example["counts"]["tokens"]


def largest_in_data(job: Job, config: Any, recipe: Any, count: int) -> Batch:
    """The one with the most tokens among a run's first `count` micro-batches."""
    stream = job.build_stream(config, recipe, seed=config.seed, batch_size=config.train.micro_batch_size)
    with closing(stream.batches()) as batches:
        return max(islice(batches, count), key=lambda batch: sum(batch["counts"].get("tokens", [0])))
