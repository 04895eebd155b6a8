"""Writes stream states as a release stores them: `python -m tests.released.make_cursors CHECKOUT FILE.jsonl`.

CHECKOUT is a clone at the released commit, and only its stream runs. Each line has a case's sources and settings, the
state after some micro-batches, and the micro-batches with which the release itself went on.
"""

import itertools
import json
import random
import sys
import tempfile
from pathlib import Path

from tests.support.server import serve
from tests.support.shapes import KINDS, write_shards


def draw_case(number):
    rng = random.Random(number)
    kinds = [KINDS[number % len(KINDS)], *rng.sample(KINDS, number // len(KINDS) % 2)]
    weighted = len(kinds) > 1 and rng.random() < 0.5
    sources = [
        {
            "kind": kind,
            "sizes": [rng.randint(4, 25) for _ in range(rng.randint(1, 6))],
            "weight": rng.randint(1, 3) if weighted else None,
            "holdout": 0.3 if kind == "jsonl" else 0.0,
        }
        for kind in kinds
    ]
    settings = {
        "lanes": rng.choice([2, 4]),
        "shuffle_block": rng.randint(2, 9),
        "interleave": rng.randint(1, 3),
        "group_by_length": rng.choice([0, 0, 2]),
        "one_source_batches": rng.random() < 0.3,
    }
    recipe = {"token_budget": rng.choice([None, 14]), "copies": rng.choice([1, 1, 2])}
    return {"sources": sources, "settings": settings, "recipe": recipe, "consumed": rng.randint(3, 15)}


def run_case(case, folder, url):
    from data import Stream
    from data.recipe import Recipe
    from data.settings import DataConfig, SourceConfig

    class Keys(Recipe):
        token_budget = case["recipe"]["token_budget"]

        def examples(self, sample, rng, train):
            tokens = len(sample.captions()[0])
            return [{"draw": rng.random(), "counts": {"tokens": tokens}} for _ in range(case["recipe"]["copies"])]

        def collate(self, examples):
            return {"draws": [example["draw"] for example in examples]}

    sources = []
    for name, source in zip("ab", case["sources"], strict=False):
        paths = write_shards(folder, url, source["kind"], source["sizes"], name)
        sources.append(SourceConfig(paths, name, source["weight"], holdout=source["holdout"]))
    config = DataConfig(train=sources, num_workers=0, cache_dir=str(folder / "cache"), **case["settings"])
    stream = Stream(config, Keys(), seed=0, batch_size=3)
    batches = stream.batches()
    list(itertools.islice(batches, case["consumed"]))
    state = stream.state()
    following = [[" ".join(batch["keys"]), round(sum(batch["draws"]), 4)] for batch in itertools.islice(batches, 24)]
    held_out = " ".join(key for batch in stream.validation(8) for key in batch["keys"])
    return case | {"state": state, "following": following, "held_out": held_out}


if __name__ == "__main__":
    sys.path.insert(0, sys.argv[1])
    with open(sys.argv[2], "w") as output:
        for number in range(2 * len(KINDS)):
            with tempfile.TemporaryDirectory() as scratch, serve(Path(scratch)) as server:
                print(json.dumps(run_case(draw_case(number), Path(scratch), server.url)), file=output)
