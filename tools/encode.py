"""Encode a whole source into token shards: `KEY.codes.npy` (h, w), with `txt`, `cls` and `json` beside it."""

import io
import json
import random
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from data import Stream, TokenizerRecipe
from data.recipes.base import Batch, Example
from data.sample import Sample
from data.sources.writers import ShardWriter, shard_key
from data.stream.stream import counted
from training import RunError, command

from .jobs import open_trained, parser_for, split_overrides
from .staging import staged


class _WithText(TokenizerRecipe):
    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        about = {"key": sample.key, "captions": sample.captions(), "label": sample.label()}
        return [example | {"about": about} for example in super().examples(sample, rng, train)]

    def collate(self, examples: list[Example]) -> Batch:
        return super().collate(examples) | {"about": [example["about"] for example in examples]}


def main() -> None:
    parser = parser_for("encode", __doc__)
    parser.add_argument("model", help="a tokenizer: an export, a run folder or a .pt file")
    parser.add_argument("source")
    parser.add_argument("output", type=Path)
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="such as data.image_size=256 or data.train.0.split=val"
    )
    parser.add_argument("--shard-size", type=int, default=10_000)
    parser.add_argument("--overwrite", action="store_true", help="replace earlier shards in OUTPUT")
    arguments = parser.parse_intermixed_args()
    if split_overrides(arguments.overrides)[0] or arguments.shard_size < 1:
        parser.error("give one source, one output folder and a positive shard size")
    source = ["data.val=[]", f"data.train=[{json.dumps(arguments.source)}]"]
    config, _, task = open_trained(arguments.model, [*source, *arguments.overrides])
    if config.task != "tokenizer":
        raise RunError(f"{arguments.model} is not an image tokenizer")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = task.tokenizer.to(device)
    stream = Stream(config.data, _WithText(config.data, config.model.downsampling), seed=0, batch_size=1)
    kind, skipped = np.uint16 if tokenizer.codebook_size <= 1 << 16 else np.int32, 0
    with (
        staged(arguments.output, arguments.overwrite, ("*.tar", "shards.json")) as folder,
        ShardWriter(folder, arguments.shard_size) as shards,
        tqdm(total=stream.train[0].size, unit="image", disable=None) as bar,
    ):
        for batch in stream.one_pass(stream.train, config.eval.batch_size or config.train.micro_batch_size):
            skipped += batch["skipped"]
            bar.update(len(batch["keys"]) + batch["skipped"])
            codes = tokenizer.encode(batch["images"].to(device) / 127.5 - 1).cpu().numpy() if batch["keys"] else []
            for grid, about in zip(codes, batch.get("about", []), strict=True):
                np.save(buffer := io.BytesIO(), grid.astype(kind))
                members = {"codes.npy": buffer.getvalue(), "json": json.dumps(about).encode()}
                members |= {"txt": about["captions"][0].encode()} if about["captions"] else {}
                members |= {} if about["label"] is None else {"cls": str(about["label"]).encode()}
                shards.write(shard_key(about["key"]), members)
    print(f"{shards.count} samples in {counted(len(shards.counts), 'shard')} in {arguments.output}; {skipped} skipped")


if __name__ == "__main__":
    command(main)
