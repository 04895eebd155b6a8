"""Write WebDataset shards or Arrow files, split into training and validation.

INPUT is a folder of images or videos with optional same-name .txt captions, a CSV or TSV table, JSON Lines,
COCO's captions JSON, a folder with ICDAR's gt_NAME.txt files, or SynthText's gt.mat.
"""

import argparse
import io
import itertools
import json
import os
import sqlite3
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from PIL import Image
from tqdm import tqdm

from data import BadSample, DataError
from data.media.images import decode_image
from data.media.locate import read_media
from data.media.video import FrameSampling, read_video
from data.sample import VIDEO_TYPES, Sample
from data.settings import Limits
from data.sources.paths import has_suffix
from data.sources.writers import ArrowWriter, ShardWriter, shard_key
from data.stream.shuffle import hashed
from training import command

from .importers import Item, Options, read_items
from .jobs import parser_for
from .staging import staged

T = TypeVar("T")
_KEPT_AS_IS = {b"\xff\xd8\xff": "jpg", b"\x89PN": "png", b"RIF": "webp"}


class Catalogue:
    """Gathers each file's captions, shuffles and splits, in SQLite so that memory stays flat."""

    def __init__(self, path: Path, seed: int) -> None:
        self.seed, self.database = seed, sqlite3.connect(path)
        self.database.executescript(
            "PRAGMA journal_mode=OFF; CREATE TABLE rows (name, path, captions, label, grp, lot, place, key)"
        )

    def add(self, item: Item) -> None:
        group = item.group or item.name
        lots = [hashed(self.seed, *salt) >> 1 for salt in ((group,), (item.name, "order"))]
        row = (item.name, str(item.path), json.dumps(item.captions), item.label, group, *lots, shard_key(item.name))
        self.database.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def count(self, column: str = "name") -> int:
        return self.database.execute(f"SELECT COUNT(DISTINCT {column}) FROM rows").fetchone()[0]

    def samples(self, share: float, last: int | None) -> Iterator[tuple[str, str, Item]]:
        """Split, key and item for each file, in seeded order."""
        groups = self.count("grp")
        held = last if last is not None else min(groups - 1, max(share > 0, round(share * groups)))
        if held >= groups > 0:
            raise DataError(f"--val-last {last} leaves none of the {groups} files for training")
        order = "lot" if last is None else "grp DESC"
        self.database.executescript(f"""
            CREATE TABLE val AS SELECT grp FROM rows GROUP BY grp ORDER BY {order} LIMIT {max(0, held)};
            CREATE TABLE clashes AS SELECT key FROM rows GROUP BY key HAVING COUNT(DISTINCT name) > 1;
        """)
        rows = self.database.execute(
            "SELECT name, path, captions, label, grp IN val, key, key IN clashes, "
            "place FROM rows ORDER BY place, name, rowid"
        )
        for _, same in itertools.groupby(rows, lambda row: row[0]):
            group = list(same)
            name, path, _, label, validates, key, clashes, place = group[0]
            captions = [
                text
                for row in group
                for caption in json.loads(row[2])
                if (text := " ".join(caption.replace("\0", "").split()))
            ]
            yield (
                "val" if validates else "train",
                f"{key}_{place:x}" if clashes else key,
                Item(name, Path(path), captions, label),
            )

    def close(self) -> None:
        self.database.close()


def load_media(path: Path, max_side: int | None) -> tuple[str, bytes]:
    """The member's suffix and bytes. Every file is decoded once, so that training meets no broken one."""
    limits = Limits()
    data = read_media(str(path), limits)
    if has_suffix(path.name, tuple(f".{name}" for name in VIDEO_TYPES)):
        read_video(data, Sample("", {}, ""), FrameSampling(count=1), limits)
        return path.suffix[1:].lower(), data
    image = decode_image(data, limits)
    if data[:3] in _KEPT_AS_IS and max(image.size) <= (max_side or sys.maxsize):
        return _KEPT_AS_IS[data[:3]], data
    image.thumbnail((max_side or sys.maxsize,) * 2, Image.Resampling.LANCZOS)
    image.save(buffer := io.BytesIO(), "JPEG", quality=95)
    return "jpg", buffer.getvalue()


def in_parallel(function: Callable[[T], Any], values: Iterable[T], workers: int) -> Iterator[tuple[T, "Future[Any]"]]:
    """In order, and never far ahead. The decoders release the interpreter lock, so threads are enough."""
    with ThreadPoolExecutor(workers) as pool:
        running: deque[tuple[T, Future[Any]]] = deque()
        for value in values:
            running.append((value, pool.submit(function, value)))
            if len(running) > 4 * workers:
                yield running.popleft()
        yield from running


def prepare(arguments: argparse.Namespace, folder: Path, name: str) -> tuple[dict[str, int], int]:
    """Returns the samples written to each split, and how many things were skipped."""
    options = Options(arguments.media, arguments.media_column, arguments.text_column, arguments.encoding)
    writers: dict[str, Any] = {}
    problems, first_problem = 0, ""
    with ExitStack() as stack:
        catalogue = stack.enter_context(closing(Catalogue(folder / ".catalogue", arguments.seed)))

        def skip(where: object, problem: str) -> None:
            nonlocal problems, first_problem
            problems, first_problem = problems + 1, first_problem or f"{where}: {problem}"
            with (folder / "skipped.txt").open("a", encoding="utf-8", errors="replace") as file:
                print(f"{where}: {problem}", file=file)
            if problems <= 10:
                tqdm.write(f"skipped {where}: {problem}", file=sys.stderr)

        for item in tqdm(read_items(arguments.input, options), "listing", unit=" rows", disable=None, leave=False):
            skip(item.name, item.problem) if item.problem else catalogue.add(item)
        load = partial(load_media, max_side=arguments.max_side)
        loaded = in_parallel(
            lambda sample: load(sample[2].path), catalogue.samples(arguments.val, arguments.val_last), arguments.workers
        )
        for (split, key, item), outcome in tqdm(loaded, "writing", catalogue.count(), unit=" files", disable=None):
            try:
                suffix, data = outcome.result()
            except BadSample as bad:
                skip(item.path, bad.detail)
                continue
            kind = "video" if suffix in VIDEO_TYPES else "image"
            if split not in writers:
                arrow = arguments.format == "arrow"
                writer = (
                    ArrowWriter(folder / f"{name}_{split}.arrow", split, kind)
                    if arrow
                    else ShardWriter(folder / split, arguments.shard_size)
                )
                writers[split] = stack.enter_context(writer)
            _write(writers[split], key, item, kind, suffix, data)
    if not writers:
        raise DataError(f"{arguments.input} gave no sample. {first_problem}")
    return {split: writers[split].count for split in sorted(writers)}, problems


def _write(writer: ArrowWriter | ShardWriter, key: str, item: Item, kind: str, suffix: str, data: bytes) -> None:
    if isinstance(writer, ArrowWriter):
        if kind != writer.media:
            raise DataError(f"{item.path}: an Arrow file holds images or videos, not both; use --format wds")
        writer.write(item.name, data, item.captions, item.label)
        return
    members = {suffix: data, "json": json.dumps({"file": item.name, "captions": item.captions}).encode()}
    members |= {"txt": item.captions[0].encode()} if item.captions else {}
    writer.write(key, members | ({} if item.label is None else {"cls": item.label.encode()}))


def main() -> None:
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
    parser.add_argument("--encoding", help="of a table or ground truth that is not UTF-8 or UTF-16")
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
    if (
        not 0 <= arguments.val < 1
        or (arguments.val_last or 0) < 0
        or min(arguments.shard_size, arguments.workers, arguments.max_side or 1) < 1
    ):
        parser.error("--val must be from 0 to below 1, and counts must be positive")
    name = arguments.name or arguments.output.resolve().name
    patterns = (
        [f"{name}_{{}}.arrow"]
        if arguments.format == "arrow"
        else ["{}/" + "[0-9]" * 5 + ".tar", "{}/shards.*", "{}/*.offsets"]
    )
    with staged(
        arguments.output,
        arguments.overwrite,
        [pattern.format(split) for pattern in patterns for split in ("train", "val")],
    ) as folder:
        counts, problems = prepare(arguments, folder, name)
        (arguments.output / "skipped.txt").unlink(missing_ok=True)
    for split, count in counts.items():
        print(
            f"{split}: {count} samples in "
            f"{arguments.output / (f'{name}_{split}.arrow' if arguments.format == 'arrow' else split)}"
        )
    if problems:
        print(f"skipped: {problems}, listed in {arguments.output / 'skipped.txt'}")


if __name__ == "__main__":
    command(main)
