"""Boxes in the tokens cover their object in the pixels, in each family's own convention."""

import io
import json
import random
import re

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from data import BadSample
from data.recipes.base import make_batch
from tests.support.vlm import example_of, reading, recipe_for, target_of, text_of

FAMILIES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")


@pytest.fixture(scope="module")
def recipes(parts):
    return {family: recipe_for(parts.qwen(family), "data.system=''")[0] for family in FAMILIES}


def painted(size, box=(0, 0, 1, 1), orientation=1):
    """A black picture with a white box. With an orientation, it is stored turned, and shown as described."""
    image, exif = Image.new("RGB", size), Image.Exif()
    ImageDraw.Draw(image).rectangle((box[0], box[1], box[2] - 1, box[3] - 1), "white")
    exif[0x0112] = orientation
    turn = {1: 0, 3: 180, 6: 90, 8: 270}[orientation]
    image.rotate(turn, expand=True).save(stored := io.BytesIO(), "PNG", exif=exif)
    assert ImageOps.exif_transpose(Image.open(stored)).tobytes() == image.tobytes()
    return stored.getvalue()


def row_of(pictures, question, answer, **objects):
    turns = [
        {"role": "user", "content": "<image>" * len(pictures) + question},
        {"role": "assistant", "content": answer},
    ]
    return {"images": pictures, "messages": turns} | ({"objects": objects} if objects else {})


def pixels_of(recipe, example):
    """The pictures, put together again from the patches that the model gets."""
    batch, side = make_batch(recipe, [example]), recipe.processor.image_processor.patch_size
    grids = batch["host"]["media"]["image_grid_thw"]
    patches = batch["media"][0]["pixel_values"][:, 0, 0].split(grids.prod(1).tolist())
    for each, (_, rows, columns) in zip(patches, grids.tolist(), strict=True):
        cells = each.reshape(rows // 2, columns // 2, 2, 2, side, side)
        yield cells.permute(0, 2, 4, 1, 3, 5).reshape(rows * side, columns * side).numpy()


def random_box(rng, size):
    width, height = (rng.randint(side // 4, side // 2) for side in size)
    left, top = rng.randint(0, size[0] - width), rng.randint(0, size[1] - height)
    return [left, top, left + width, top + height]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_box_covers_its_rectangle_after_any_budget_crop_and_flip(recipes, family):
    recipe, rng = recipes[family], random.Random(family)
    for seed in range(60):
        sizes = [(rng.randint(60, 400), rng.randint(60, 400)) for _ in range(rng.randint(1, 3))]
        boxes = [random_box(rng, size) for size in sizes]
        pictures = [painted(size, box, rng.choice((1, 3, 6, 8))) for size, box in zip(sizes, boxes, strict=True)]
        order = rng.sample(range(len(sizes)), len(sizes))
        source = {"max_pixels": rng.randint(4096, 60000), "augment": rng.sample(["crop", "flip"], rng.randint(0, 2))}
        if len(sizes) == 1 and seed % 2:
            row = row_of(pictures, "Find it.", json.dumps([{"bbox_2d": boxes[0]}]))
            source["box_convention"] = "pixels"
        else:
            row = row_of(pictures, "Find it.", "<bbox>" * len(sizes), bbox=[boxes[i] for i in order], image_id=order)
        example = example_of(recipe, row, "", train=True, seed=seed, **source)

        numbers = re.findall(r"\d+", target_of(recipe, example).replace("_2d", ""))
        seen, previews = list(pixels_of(recipe, example)), recipe.preview(example)["media"]
        for index, written in zip(order, np.array(numbers, float).reshape(-1, 4), strict=True):
            height, width = seen[index].shape
            in_pixels = written if family == "qwen2_5_vl" else written / 1000 * [width, height, width, height]
            ys, xs = np.nonzero(seen[index] > 127)
            white = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
            assert np.abs(in_pixels - white).max() <= 1.5, (seed, source)
            assert np.allclose([coordinates for _, coordinates in previews[index]["boxes"]], [in_pixels])


@pytest.mark.parametrize(
    ("family", "question", "answer"),
    [
        (
            "qwen2_vl",
            "Find every <|object_ref_start|>猫<|object_ref_end|>.",
            "<|object_ref_start|>猫<|object_ref_end|><|box_start|>(100,200),(500,1000)<|box_end|>"
            '<|object_ref_start|>6" eye<|object_ref_end|><|box_start|>(250,500)<|box_end|>',
        ),
        (
            "qwen2_5_vl",
            "Find every 猫.",
            '[{"bbox_2d": [10, 10, 48, 48], "label": "猫"}, {"point_2d": [24, 24], "label": "6\\" eye"}]',
        ),
        (
            "qwen3_vl",
            "Find every 猫.",
            '[{"bbox_2d": [100, 200, 500, 1000], "label": "猫"}, {"point_2d": [250, 500], "label": "6\\" eye"}]',
        ),
    ],
)
def test_each_family_gets_its_usual_text(recipes, family, question, answer):
    recipe, picture, refs = recipes[family], [painted((200, 100))], ["猫", "猫", '6" eye']
    asked, tags = "Find every <ref-object>.", "<ref-object><bbox>\n<ref-object><bbox>"
    for objects in (
        {"bbox": [[20, 20, 100, 100], [50, 50]]},
        {"bbox": [[0.1, 0.2, 0.5, 1], [0.25, 0.5]], "bbox_type": "norm1"},
    ):
        row = row_of(picture, asked, tags, ref=refs, **objects)
        example = example_of(recipe, row, "", max_pixels=5200)
        assert (example["question"], target_of(recipe, example)) == (question, answer + "<|im_end|>")
        assert example["box_frames"] == [(96, 48, 200, 100) if family == "qwen2_5_vl" else (1000, 1000, 200, 100)]
    assert example_of(reading(recipe, "prompts"), row, "", max_pixels=5200)["references"] == [answer]
    assert example_of(recipe, row_of(picture, asked, "[]", ref=["猫"], bbox=[]), "")["references"] == ["[]"]


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
def test_tags_inside_the_author_s_json_leave_it_valid(recipes, family):
    answer = '{"bbox_2d": <bbox>, "label": "<ref-object>"}'
    row = row_of([painted((200, 100))], "Find it.", answer, ref=['6" eye'], bbox=[[20, 20, 100, 100]])
    assert json.loads(example_of(recipes[family], row, "")["answer"]) == {
        "bbox_2d": [100, 200, 500, 1000],
        "label": '6" eye',
    }


@pytest.mark.parametrize(
    ("convention", "given", "expected"),
    [
        ("pixels", 'It is at {"bbox_2d":[20,20,100,100]}, 20 m off.', 'It is at {"bbox_2d":[10,10,48,48]}, 20 m off.'),
        ("norm1000", "<|box_start|>(100,200),(500,1000)<|box_end|>", "<|box_start|>(10,10),(48,48)<|box_end|>"),
        ("norm1", "{'point_2d': [0.25, 0.5]}", "{'point_2d': [24, 24]}"),
    ],
)
def test_boxes_in_the_text_are_converted_from_a_stated_convention(recipes, convention, given, expected):
    row = row_of([painted((200, 100))], given, given)
    example = example_of(recipes["qwen2_5_vl"], row, "", max_pixels=5200, box_convention=convention)
    assert example["question"] == example["answer"] == expected


def test_boxes_in_reasoning_and_calls_are_converted_too(parts):
    recipe = recipe_for(parts.qwen("qwen3_5"), "data.box_convention=pixels")[0]
    row, box = row_of([painted((200, 100))], "Zoom.", ""), {"bbox_2d": [20, 20, 100, 100]}
    call = {"type": "function", "function": {"name": "zoom", "arguments": box}}
    row["messages"][1] |= {"reasoning_content": json.dumps(box), "tool_calls": [call]}
    assert text_of(recipe, example_of(recipe, row, "")).count("[100, 200, 500, 1000]") == 2


@pytest.mark.parametrize(
    ("family", "box", "fits"),
    [
        ("qwen3_vl", [100, 200, 500, 1000], True),
        ("qwen3_vl", [100, 200, 1500, 900], False),
        ("qwen3_vl", [0.1, 0.2, 0.5, 1], False),
        ("qwen2_5_vl", [20, 20, 100, 100], False),
    ],
)
def test_boxes_without_a_convention_stay_unmoved_and_are_warned_of_if_they_cannot_fit(
    recipes, caplog, family, box, fits
):
    recipe, answer = reading(recipes[family], "answers"), json.dumps([{"bbox_2d": box}])
    row = row_of([painted((200, 100), (20, 20, 100, 100))], "Find it.", answer)
    plain = example_of(recipe, row, "", max_pixels=5200)
    for seed in range(4):
        example = example_of(recipe, row, "", True, seed, max_pixels=5200, augment=["crop", "flip"])
        assert example["answer"] == answer and example["shown"][0]["frames"].equal(plain["shown"][0]["frames"])
    assert example["notes"] == ([] if fits else ["boxes/do_not_fit"])
    assert caplog.text.count("box_convention") == (not fits)


def test_randaugment_leaves_a_picture_with_boxes_in_place(recipes):
    row = row_of([painted((64, 64), (16, 8, 40, 32))], "Find it.", "<bbox>", bbox=[[16, 8, 40, 32]])
    for seed in range(30):
        example = example_of(recipes["qwen3_vl"], row, "", True, seed, augment=["randaugment"])
        frame = example["shown"][0]["frames"][0, 0]
        assert frame[:7].max() == frame[:, :15].max() == frame[33:].max() == frame[:, 41:].max() == frame[0, 0]


@pytest.mark.parametrize(
    ("pictures", "answer", "objects", "message"),
    [
        (1, "<bbox>", {"bbox": [[20, 20, 100, 150]]}, "outside the upright picture's 200 x 100"),
        (1, "<bbox>", {"bbox": [[100, 50, 30, 20]]}, "ends before it starts"),
        (1, "<bbox>", {"bbox": [[1, 1, 2, 2]], "image_id": [1]}, "picture|image_id"),
        (2, '{"bbox_2d": [1, 1, 2, 2]}', {}, "which of the row's 2 pictures"),
    ],
)
def test_a_box_that_cannot_be_placed_skips_its_row(recipes, pictures, answer, objects, message):
    row = row_of([painted((200, 100))] * pictures, "Find it.", answer, **objects)
    with pytest.raises(BadSample, match=message):
        example_of(recipes["qwen3_vl"], row, "", box_convention="pixels")
