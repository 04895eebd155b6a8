"""The validation controls change the media and nothing else."""

import pytest
import torch

from data import Stream
from tests.support import files
from tests.support.vlm import batch_of, recipe_for


def validated(parts, path, control, batch_size=1, ranks=1):
    """Each sample's tokens and pixels, by its key; and the skips."""
    overrides = f"data.val=[{path}]", f"data.val_control={control}", "data.num_workers=0", "data.frames=2"
    recipe, config = recipe_for(parts.qwen("qwen3_vl"), *overrides)
    seen, skips, collate = {}, [], recipe.collate

    def keep(examples):
        seen.update({e["key"]: (e["input_ids"], [shown["frames"] for shown in e["shown"]]) for e in examples})
        return collate(examples)

    recipe.collate = keep
    for rank in range(ranks):
        stream = Stream(config.data, recipe, seed=0, batch_size=1, rank=rank, world_size=ranks, probe=False)
        skips += [skip.reason for batch in stream.validation(batch_size) for skip in batch["skips"]]
    return seen, skips


@pytest.mark.parametrize("name", ["by_position.tar", "in_order.tar.gz"])
def test_every_sample_gets_another_picture_on_any_batch_size_and_processes(parts, tmp_path, name):
    # Nine rows hold the same pixels, in two file formats, and lie side by side.
    copies = [{"png" if n % 2 else "bmp": files.jpeg(0, kind="PNG" if n % 2 else "BMP")} for n in range(9)]
    media = [*copies, {"jpg": files.jpeg(1)}, {"jpg": files.jpeg(2, (32, 64))}]
    path = files.write_tar(tmp_path / name, [(f"k{n}", each | {"txt": b"red blue"}) for n, each in enumerate(media)])
    plain, _ = validated(parts, path, "null")
    one, _ = validated(parts, path, "shuffle_media")
    two, _ = validated(parts, path, "shuffle_media", batch_size=4, ranks=2)
    assert len(plain) == len(one) == len(two) == 11
    for key, (ids, (own,)) in plain.items():
        assert (
            one[key][0] == ids and not torch.equal(one[key][1][0], own) and torch.equal(one[key][1][0], two[key][1][0])
        )


def test_videos_are_swapped_for_videos_and_a_picture_without_another_is_skipped(parts, corpus, tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.jpg").write_bytes(files.jpeg(number))
    media = [{"video": ["0.jpg"] * 2}, {"video": ["1.jpg"] * 2}, {"image": "2.jpg"}, {}]
    rows = [{"id": n, **each, "QA": [{"q": "What?", "a": "red"}]} for n, each in enumerate(media)]
    files.write_jsonl(tmp_path / "rows.jsonl", rows)
    plain, _ = validated(parts, tmp_path / "rows.jsonl", "null")
    shuffled, skips = validated(parts, tmp_path / "rows.jsonl", "shuffle_media")
    assert torch.equal(shuffled["0"][1][0], plain["1"][1][0]) and torch.equal(shuffled["1"][1][0], plain["0"][1][0])
    assert shuffled["3"] == plain["3"] and skips == ["no_other_media"]


def test_shuffled_frames_are_the_same_frames_in_another_order(parts, corpus):
    for frames in (2, 8):
        plain, mixed = (
            batch_of(
                recipe_for(parts.qwen("qwen3_vl"), f"data.val_control={control}", f"data.frames={frames}")[0],
                [{"video": "clip.mp4", "caption": "red blue"}],
                corpus,
            )
            for control in ("null", "shuffle_frames")
        )
        pixels = [batch["media"][0]["pixel_values_videos"] for batch in (plain, mixed)]
        assert torch.equal(plain["host"]["input_ids"], mixed["host"]["input_ids"])
        assert not torch.equal(*pixels) and pixels[0].sum() == pixels[1].sum()
