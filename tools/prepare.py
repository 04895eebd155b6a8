"""Write WebDataset shards or Arrow files, split into training and validation.

INPUT is a folder of images or videos, or a file of rows in any layout that training reads (CSV, TSV, JSON, parquet or
Arrow). It may also be COCO's or Karpathy's captions, boxes in COCO's, Pascal VOC's or YOLO's form, a folder with
ICDAR's gt_NAME.txt files, or SynthText's gt.mat.
"""

import argparse
import dataclasses
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from data import BadSample, DataError
from training import command

from .importers import Options, read_items
from .jobs import parser_for
from .preparing.catalogue import Catalogue
from .preparing.media import load_item
from .preparing.outputs import ArrowFiles, Shards
from .staging import staged

T = TypeVar("T")
SKIPPED_FILE = "skipped.txt"


class Skipped:
    """Lists what is left out in a file, and prints the first few."""

    def __init__(self, path: Path) -> None:
        self.path, self.count, self.first = path, 0, ""

    def add(self, where: object, problem: str) -> None:
        line = f"{where}: {problem}"
        self.count, self.first = self.count + 1, self.first or line
        with self.path.open("a", encoding="utf-8", errors="replace") as file:
            print(line, file=file)
        if self.count <= 10:
            tqdm.write(f"skipped {line}", file=sys.stderr)


def in_parallel(function: Callable[[T], Any], values: Iterable[T], workers: int) -> Iterator[tuple[T, "Future[Any]"]]:
    """In order, and never far ahead. The decoders release the interpreter lock, so threads are enough."""
    with ThreadPoolExecutor(workers) as pool:
        running: deque[tuple[T, Future[Any]]] = deque()
        for value in values:
            running.append((value, pool.submit(function, value)))
            if len(running) > 4 * workers:
                yield running.popleft()
        yield from running


def prepare(arguments: argparse.Namespace, folder: Path) -> list[str]:
    """List the input, split it, and write it into `folder`. Returns the lines of a summary."""
    options = Options(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)})
    skipped, kept_large = Skipped(folder / SKIPPED_FILE), 0
    with ExitStack() as stack:
        catalogue = stack.enter_context(closing(Catalogue(folder / ".catalogue", arguments.seed)))
        for item in tqdm(read_items(arguments.input, options), "listing", unit=" rows", disable=None, leave=False):
            if item.problem:
                skipped.add(item.name, item.problem)
            else:
                catalogue.add(item)
        catalogue.split(arguments.val, arguments.val_last)

        output: ArrowFiles | Shards
        if arguments.format == "arrow":
            output = ArrowFiles(folder, arguments.name, catalogue.rows > 0, stack)
        else:
            output = Shards(folder, arguments.shard_size, stack)
        total, samples = catalogue.count(), catalogue.samples()
        loading = in_parallel(lambda planned: load_item(planned.item, arguments.max_side), samples, arguments.workers)
        for planned, outcome in tqdm(loading, "writing", total, unit=" samples", disable=None):
            try:
                loaded = outcome.result()
            except BadSample as bad:
                skipped.add(planned.item.name, bad.detail)
            else:
                output.write(planned, loaded)
                kept_large += loaded.kept_large
    (folder / ".catalogue").unlink()
    counts = {split: writer.count for split, writer in output.writers.items() if writer.count}
    if not counts:
        raise DataError(f"{arguments.input} gave no sample. {skipped.first or 'It has no rows'}")
    output.describe()
    summary = [
        f"{split}: {count} samples in {arguments.output / output.place(split)}" for split, count in counts.items()
    ]
    if kept_large:
        summary.append(f"not shrunk, because their rows hold coordinates: {kept_large}")
    if skipped.count:
        summary.append(f"skipped: {skipped.count}, listed in {arguments.output / SKIPPED_FILE}")
    return summary


def parse_arguments() -> argparse.Namespace:
    parser = parser_for("prepare", __doc__)
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=Path, help="gets train/ and val/ shards, or NAME_train.arrow and NAME_val.arrow")
    parser.add_argument("--format", choices=("wds", "arrow"), default="wds")
    parser.add_argument("--name", help="NAME of the Arrow files (default: the output folder's)")
    parser.add_argument(
        "--media", type=Path, help="the folder of the files that INPUT names (default: found beside it)"
    )
    parser.add_argument("--media-column", help="the column or field with the file name: a name, or a number from 1")
    parser.add_argument("--text-column", help="the column or field with the caption")
    parser.add_argument("--question-column", help="the column or field with the question")
    parser.add_argument("--answer-column", help="the column or field with the answer")
    parser.add_argument(
        "--ignore-column",
        dest="ignore_columns",
        action="append",
        default=[],
        metavar="NAME",
        help="leave out this column or field on purpose; may be repeated",
    )
    parser.add_argument("--config", help="the configuration to read, in a clone of a Hub dataset")
    parser.add_argument("--encoding", help="of a table or ground truth that is not UTF-8 or UTF-16")
    boxes = parser.add_argument_group("questions about boxes")
    boxes.add_argument(
        "--find", choices=("both", "all", "class"), default="both", help="ask for all objects, for each class, or both"
    )
    boxes.add_argument(
        "--absent", type=int, default=1, metavar="N", help="also ask for N classes that are not there (default 1)"
    )
    boxes.add_argument(
        "--box-frame",
        choices=("auto", "upright", "stored"),
        default="auto",
        help="whether boxes were drawn after or before a picture's EXIF rotation (default: by the stated size)",
    )
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument(
        "--val", type=float, default=0.05, metavar="SHARE", help="the share of files that validate (default 0.05)"
    )
    sizes.add_argument("--val-last", type=int, metavar="N", help="instead, the last N files by sorted name")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--max-side", type=int, metavar="PIXELS", help="shrink larger images to this; videos are copied"
    )
    parser.add_argument("--shard-size", type=int, default=5000, metavar="SAMPLES")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count() or 1))
    parser.add_argument("--overwrite", action="store_true", help="replace what an earlier call wrote to OUTPUT")
    arguments = parser.parse_args()
    positive = arguments.shard_size, arguments.workers, arguments.max_side or 1
    if not 0 <= arguments.val < 1 or min(positive) < 1 or min(arguments.val_last or 0, arguments.absent) < 0:
        parser.error("--val must be from 0 to below 1, and counts must be positive")
    arguments.name = arguments.name or arguments.output.resolve().name
    return arguments


def main() -> None:
    arguments = parse_arguments()
    products = ArrowFiles.products(arguments.name) if arguments.format == "arrow" else Shards.products()
    with staged(arguments.output, arguments.overwrite, products) as folder:
        summary = prepare(arguments, folder)
        (arguments.output / SKIPPED_FILE).unlink(missing_ok=True)
    print("\n".join(summary))


if __name__ == "__main__":
    command(main)
