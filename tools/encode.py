"""Encode a whole source into token shards: `KEY.codes.npy`, with `txt`, `cls` and `json` beside it.

Start it with `accelerate launch -m` to share the work among processes. After a kill the same command continues.
"""

import argparse
import dataclasses
import io
import json
import random
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from data import Recipe, Sample, TokenizerData, TokenizerRecipe
from data.errors import redact
from data.recipes.base import Batch, Example
from models.tokenizer.network import VisualTokenizer
from training import RunError, command
from training.ranks import Ranks

from .jobs import open_model, parser_for, split_overrides
from .token_shards import Encoded, TokenShards


class Views(Recipe):
    """Fixed crops of each picture: the centre, the four corners, then seeded places. Their mirror images follow."""

    def __init__(self, config: TokenizerData, crops: int, zoom: float, flip: bool) -> None:
        self.side, self.crops, self.flip = config.image_size, crops, flip
        enlarged = round(self.side * zoom) if crops > 1 else self.side
        self.squares = TokenizerRecipe(dataclasses.replace(config, image_size=enlarged), 1)

    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        square = self.squares.examples(sample, rng, train=False)[0]["image"]
        spare = square.shape[1] - self.side
        corners = [(spare // 2, spare // 2), (0, 0), (0, spare), (spare, 0), (spare, spare)]
        corners += [(rng.randint(0, spare), rng.randint(0, spare)) for _ in range(self.crops - len(corners))]
        views = [square[:, top : top + self.side, left : left + self.side] for top, left in corners[: self.crops]]
        if self.flip:
            views += [view.flip(2) for view in views]
        about = {"key": sample.key, "captions": sample.captions(), "label": sample.label()}
        names = sample.class_names.get(sample.config.label_field or "label")
        return [{"views": torch.stack(views), "about": about, "class_names": names}]

    def collate(self, examples: list[Example]) -> Batch:
        lists = {name: [example[name] for example in examples] for name in ("about", "class_names")}
        return lists | {"views": torch.stack([example["views"] for example in examples], dim=1)}  # (V, B, 3, S, S)


def encode_batch(batch: Batch, tokenizer: VisualTokenizer, device: torch.device) -> list[Encoded]:
    if not batch["keys"]:
        return []
    codes = torch.stack([tokenizer.encode(view.to(device) / 127.5 - 1) for view in batch["views"]], dim=1)
    arrays = codes.cpu().numpy().astype(np.uint16 if tokenizer.codebook_size <= 1 << 16 else np.int32)
    encoded = []
    for index, views in enumerate(arrays):
        np.save(buffer := io.BytesIO(), views[0] if len(views) == 1 else views)
        row, _ = batch["positions"][index]
        encoded.append(Encoded(row, buffer.getvalue(), batch["about"][index], batch["class_names"][index]))
    return encoded


def in_stored_order(
    batches: Iterator[Batch], tokenizer: VisualTokenizer, ranks: Ranks
) -> Iterator[tuple[list[Encoded], int]]:
    """Each process encodes one batch at a time. Yields the samples of all of them, and how many rows are then read."""
    while True:
        batch = next(batches, None)
        mine = None if batch is None else (encode_batch(batch, tokenizer, ranks.device), batch["rows_read"].stop)
        shares = [share for share in ranks.gather(mine) if share is not None]
        if not shares:
            return
        yield [sample for samples, _ in shares for sample in samples], max(rows for _, rows in shares)


def parse_arguments() -> argparse.Namespace:
    parser = parser_for("encode", __doc__)
    parser.add_argument("model", help="a tokenizer: an export, a run folder or a .pt file")
    parser.add_argument("source")
    parser.add_argument("output", type=Path)
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="such as data.image_size=256 or data.train.0.split=val"
    )
    parser.add_argument("--flip", action="store_true", help="also encode the mirror image of each crop")
    parser.add_argument("--crops", type=int, default=1, help="crops of each picture; 5 with --flip are LlamaGen's ten")
    parser.add_argument("--zoom", type=float, default=1.1, help="with several crops, enlarge the picture by this first")
    parser.add_argument("--shard-size", type=int, default=10_000)
    parser.add_argument("--overwrite", action="store_true", help="replace earlier shards in OUTPUT")
    arguments = parser.parse_intermixed_args()
    if split_overrides(arguments.overrides)[0] or arguments.shard_size < 1:
        parser.error("give one source, one output folder and a positive shard size")
    if arguments.crops < 1 or not 1 < arguments.zoom < 10:
        parser.error("--crops must be at least 1, and --zoom between 1 and 10")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    ranks = Ranks()
    only_the_source = ["data.val=[]", f"data.train=[{json.dumps(arguments.source)}]"]
    with ranks.one_per_node_first():
        job, (config, _, task) = open_model(arguments.model, [*only_the_source, *arguments.overrides], arguments.job)
        if not isinstance(config.data, TokenizerData) or not hasattr(task, "tokenizer"):
            raise RunError(f"{arguments.model} is not an image tokenizer")
        recipe = Views(config.data, arguments.crops, arguments.zoom, arguments.flip)
        stream = job.build_stream(config, recipe, seed=0, batch_size=1, rank=ranks.rank, world_size=ranks.size)
    tokenizer, source = task.tokenizer.to(ranks.device), stream.train[0]
    shards_read = [shard for shard in source.shards if shard.path.endswith(".tar")]
    if any(Path(shard.path).parent.resolve() == arguments.output.resolve() for shard in shards_read):
        raise RunError(f"{arguments.output} holds the source's own shards: choose another output folder")
    about: dict[str, Any] = {
        "tokenizer": {
            "fingerprint": tokenizer.fingerprint(),
            "architecture": tokenizer.config.architecture,
            "codebook_size": tokenizer.codebook_size,
            "grid": tokenizer.config.grid(config.data.image_size),
        },
        "image_size": config.data.image_size,
        "views": {
            "crops": arguments.crops,
            "zoom": arguments.zoom if arguments.crops > 1 else 1,
            "flip": arguments.flip,
        },
    }
    reading = source.identity | {"settings": redact(repr(source.config))}
    shards = TokenShards(arguments.output, arguments.shard_size, about, reading)

    with ExitStack() as stack:  # only the main process writes, so the shards are the same on any number of them
        rows_done = ranks.on_main(lambda: stack.enter_context(shards.opened(arguments.overwrite)))
        batch_size = config.eval.batch_size or config.train.micro_batch_size
        batches = stack.enter_context(closing(stream.one_pass(stream.train, batch_size, leave_out=range(rows_done))))
        bar = tqdm(total=source.size, initial=rows_done, unit=" rows", disable=None if ranks.is_main else True)
        with bar:
            for samples, rows_read in in_stored_order(batches, tokenizer, ranks):
                ranks.on_main(lambda samples=samples: shards.write(samples))  # type: ignore[misc]
                bar.update(max(0, rows_read - rows_done))
                rows_done = max(rows_done, rows_read)
        counts = ranks.on_main(lambda: shards.finish(tokenizer_path=arguments.model))
    ranks.close()
    if ranks.is_main:
        files = "1 shard" if len(counts) == 1 else f"{len(counts):,} shards"
        print(f"{sum(counts)} samples in {files} in {arguments.output}; {rows_done - sum(counts)} skipped")


if __name__ == "__main__":
    command(main)
