"""Run a config's real data pipeline without loading any weights, and show what the model would see."""

import copy
import itertools
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from data import DataError, Stream
from data.recipes.base import Batch, Example, Recipe, Skip
from data.sample import Sample
from data.sources.base import Source
from data.stream.lane import too_many_skips
from data.stream.stream import counted, skip_log
from training import command

from .jobs import open_config, parser_for
from .page import MOST_ON_PAGE, render_page, small_jpeg

_TIMED_SAMPLES = 512


class _Describing(Recipe):
    """Runs a recipe, and keeps only the description of each example."""

    def __init__(self, recipe: Recipe, train: bool, source: Source, pictures: int) -> None:
        self.recipe, self.train, self.source, self.pictures = recipe, train, source, pictures

    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        if self.train and self.source.held_out(sample):
            return []
        return [self._describe(example) for example in self.recipe.examples(sample, rng, self.train)]

    def collate(self, examples: list[Example]) -> Batch:
        return {"described": examples}

    def _describe(self, example: Example) -> Example:
        view, self.pictures = self.recipe.preview(example), self.pictures - 1
        media = [
            {
                "kind": item["kind"],
                "width": item["size"][0],
                "height": item["size"][1],
                "times": item.get("times") or [],
            }
            | {
                "frames": [small_jpeg(frame) for frame in item["frames"]] if self.pictures >= 0 else [],
                "seen_as": item["frames"].shape[:1:-1],
            }
            for item in view["media"]
        ]
        text = view.get("text", "".join(piece for piece, _ in view["pieces"]))
        target = view.get("target", "".join(piece for piece, trained in view["pieces"] if trained))
        return {
            "text": text,
            "target": target,
            "media": media,
            "pieces": view["pieces"],
            "notes": example.get("notes", []),
            "tokens": example["counts"]["tokens"],
        }


def read_samples(stream: Stream, train: bool, wanted: int | None, keep_text: bool) -> tuple[list[Example], list[Skip]]:
    """Up to `wanted` samples, shared among the sources, from at most one pass."""
    sources = sorted(stream.train if train else stream.validation_sources, key=lambda source: source.size or 1 << 62)
    samples: list[Example] = []
    skips: list[Skip] = []
    for done, source in enumerate(sources):
        quota = None if wanted is None else -(-(wanted - len(samples)) // (len(sources) - done))
        pictures, mine = -(-MOST_ON_PAGE // len(sources)), 0
        describing = copy.copy(stream)
        describing.recipe = _Describing(stream.recipe, train, source, pictures)
        with closing(describing.one_pass([source], 1 if quota else 16, held_out=not train)) as batches:
            for batch in batches if quota != 0 else ():
                skips += batch["skips"]
                for sample in batch.get("described", [])[: quota and quota - mine]:
                    mine += 1
                    kept = (
                        sample
                        if mine <= pictures or keep_text
                        else {name: sample[name] for name in ("source", "notes", "tokens")}
                    )
                    samples.append(kept | {"on_page": mine <= pictures})
                if mine == quota or (
                    not mine and quota and sum(s.source == source.name for s in skips) >= stream.config.max_skipped.run
                ):
                    break
    return samples, skips


def loader_speed(stream: Stream, samples: int) -> float:
    """Samples a second of the training stream, once its workers have started."""
    with closing(stream.batches()) as batches:
        next(batches)
        started = time.perf_counter()
        counts = [len(batch["keys"]) for batch in itertools.islice(batches, max(2, samples // stream.batch_size))]
        return sum(counts) / (time.perf_counter() - started)


def summary(stream: Stream, config: Any, samples: list[Example], skips: list[Skip]) -> list[str]:
    train = config.train
    total = (
        train.steps * train.global_batch_size
        if train.steps is not None
        else round((train.epochs or 0) * stream.epoch_size())
    )
    lines = stream.describe(total).splitlines()
    lines.append(
        f"read {len(samples)} samples: "
        + ", ".join(f"{n} from {name}" for name, n in Counter(s["source"] for s in samples).items())
    )
    for title, counts in (
        ("skipped", Counter(skip.reason for skip in skips)),
        ("shortened", Counter(n for s in samples for n in s["notes"])),
    ):
        lines.append(
            f"{title} {counts.total()}"
            + ": " * bool(counts)
            + ", ".join(f"{n} {reason}" for reason, n in counts.most_common())
        )
    if samples:
        lengths = np.percentile([sample["tokens"] for sample in samples], [0, 50, 90, 99, 100])
        lines.append(
            "tokens a sample: "
            + ", ".join(
                f"{name} {n:.0f}" for name, n in zip(("min", "median", "p90", "p99", "max"), lengths, strict=True)
            )
        )
    return lines


@contextmanager
def _skips_unlogged() -> Iterator[None]:
    """This tool lists them itself."""
    skip_log.disabled = True
    try:
        yield
    finally:
        skip_log.disabled = False


@_skips_unlogged()
def main() -> None:
    parser = parser_for("check", __doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--samples", type=int, default=256, metavar="N", help="how many samples to read (default 256)")
    parser.add_argument("--full", action="store_true", help="read one whole pass, and list every bad row")
    parser.add_argument("--split", choices=("train", "val"), default="train")
    parser.add_argument(
        "--json", action="store_true", help="print the samples and skip counts as JSON, and nothing else"
    )
    parser.add_argument(
        "--html", type=Path, help="where the page goes (default: check.html in the run folder; none with --json)"
    )
    arguments = parser.parse_intermixed_args()
    if arguments.samples < 1:
        parser.error("--samples must be at least 1; --full reads everything")
    script, config = open_config(arguments.config, arguments.overrides)
    stream = Stream(
        config.data,
        script.build_recipe(config),
        seed=config.seed,
        batch_size=config.train.micro_batch_size,
        probe=False,
    )
    train = arguments.split == "train"
    if not (stream.train if train else stream.validates):
        raise DataError(f"data.{arguments.split} lists no source")
    samples, skips = read_samples(stream, train, None if arguments.full else arguments.samples, arguments.json)

    for skip in skips:
        print(f"bad row: {skip}", file=sys.stderr if arguments.json else sys.stdout)
    if arguments.json:
        rows = [
            {name: sample[name] for name in ("key", "source", "text", "target")}
            | {
                "media": [
                    {name: item[name] for name in ("kind", "width", "height", "times")} for item in sample["media"]
                ]
            }
            for sample in samples
        ]
        print(json.dumps({"samples": rows, "skipped": Counter(skip.reason for skip in skips)}))
    for name in {skip.source for skip in skips} - {sample["source"] for sample in samples}:
        raise too_many_skips(f"source {name} gave no usable sample", [skip for skip in skips if skip.source == name])
    if not samples:
        raise DataError(f"data.{arguments.split} has no samples")
    if arguments.json and not arguments.html:
        return
    stream.probe()
    lines = summary(stream, config, samples, skips)
    if not arguments.json:
        print("\n".join(lines))
        if train:
            lines.append(
                f"loader: {loader_speed(stream, min(len(samples), _TIMED_SAMPLES)):.0f} samples/s with "
                f"{counted(stream.workers, 'worker')}"
            )
            print(lines[-1])
    page = arguments.html or Path(config.output_dir) / "check.html"
    page.parent.mkdir(parents=True, exist_ok=True)
    page.write_text(
        render_page(arguments.config, lines, [s for s in samples if s["on_page"]], skips),
        encoding="utf-8",
        errors="replace",
    )
    print(f"samples as the model sees them: {page}", file=sys.stderr)


if __name__ == "__main__":
    command(main)
