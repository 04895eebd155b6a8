"""A prompt with several answers is a tree that stands for the same separate rows; and batches are as documented."""

import pytest
import torch

import train_mlm
import train_tokenizer
from data import BadSample, Recipe, Stream
from data.recipes import batch as fields
from data.recipes.base import make_batch
from data.recipes.vlm import loading
from tests.support import files
from tests.support.vlm import chat, example_of, examples_of, reading, recipe_for, separate_rows
from training.config import build_config
from training.protocols import to_device

CAPTIONS = ["a red circle", "a red square", "top left"]
QUESTIONS = [("What is it?", "a circle"), ("What colour?", "red"), ("Where?", "top left")]


@pytest.fixture(scope="module", params=["qwen3_vl", "smolvlm"])
def recipe(parts, request):
    return recipe_for(parts.smolvlm if request.param == "smolvlm" else parts.qwen(request.param), "data.frames=2")[0]


@pytest.fixture
def decoded(monkeypatch):
    """Grows by one for each picture or video that is decoded."""
    calls = []
    for name in ("decode_pixels", "read_video"):
        real = getattr(loading, name)
        monkeypatch.setattr(loading, name, lambda *arguments, real=real: calls.append(1) or real(*arguments))
    return calls


def alone(recipe, rows, folder):
    return [(example["input_ids"], example["labels"]) for example in (example_of(recipe, r, folder) for r in rows)]


def test_all_captions_follow_one_picture(recipe, corpus, decoded):
    row = {"image": "picture.jpg", "caption": [*CAPTIONS, "red"]}
    (example,) = examples_of(recipe, row, corpus, train=True, captions="all", prompts=recipe.config.prompts[:1])
    assert len(decoded) == 1 and len(example["inputs"]) == 1 and example["notes"] == ["cut/captions"]
    rows = alone(recipe, [row | {"caption": caption} for caption in CAPTIONS], corpus)
    assert separate_rows(example) == rows
    batch = make_batch(recipe, [example])
    targets = sum(label >= 0 for _, labels in rows for label in labels)
    assert batch["counts"] == {"samples": [1], "tokens": batch["host"]["lengths"], "targets": [targets], "answers": [3]}
    assert [title for title, _ in recipe.preview(example)["branches"]] == ["answer 1", "answer 2", "answer 3"]


@pytest.mark.parametrize("medium", [{"image": "picture.jpg"}, {"video": "clip.mp4"}])
def test_independent_questions_share_their_media_and_each_is_validated(recipe, corpus, decoded, medium):
    row, options = medium | {"QA": [{"q": q, "a": a} for q, a in QUESTIONS]}, {"frame_sampling": "middle"}
    (example,) = examples_of(recipe, row, corpus, train=True, independent_questions=True, **options)
    validated = examples_of(recipe, row, corpus, independent_questions=True)
    assert len(decoded) == 2
    rows = alone(recipe, [medium | {"QA": [pair]} for pair in row["QA"]], corpus)
    assert separate_rows(example) == rows == [(e["input_ids"], e["labels"]) for e in validated]
    assert [(e["question"], *e["references"]) for e in validated] == QUESTIONS


def test_a_real_conversation_is_never_taken_apart(recipe, corpus):
    row = chat(["picture.jpg", "q1"], "a1", "q2", "a2")
    example = example_of(recipe, row, corpus, train=True, independent_questions=True)
    assert separate_rows(example) == alone(recipe, [row], corpus)


def test_a_tree_over_max_length_becomes_several_and_loses_no_answer(parts, corpus):
    recipe = recipe_for(parts.qwen("qwen3_vl"), "data.max_length=90", "data.independent_questions=true")[0]
    pairs = [{"user": f"q{n}", "assistant": f"a{n}"} for n in range(12)]
    examples = examples_of(recipe, {"images": ["picture.jpg"], "texts": pairs}, corpus, train=True)
    assert 1 < len(examples) < 12 and max(len(example["input_ids"]) for example in examples) <= 90
    expected = alone(recipe, [{"images": ["picture.jpg"], "texts": [pair]} for pair in pairs], corpus)
    assert [row for example in examples for row in separate_rows(example)] == expected


def test_a_pair_is_chosen_then_rejected_with_their_common_start_trained_in_both(recipe, corpus, decoded):
    turns = [{"from": "human", "value": "<image>q1"}, {"from": "gpt", "value": "a1"}, {"from": "human", "value": "q2"}]
    chosen, rejected = ({"from": "gpt", "value": caption} for caption in CAPTIONS[:2])
    row = {"images": ["picture.jpg"], "conversations": turns, "chosen": chosen, "rejected": rejected}
    pairs = reading(recipe, "pairs")
    example = example_of(pairs, row, corpus)
    assert len(decoded) == 1 and example["references"] == CAPTIONS[:1]
    turns[1] |= {"loss": False}
    rows = [{"images": ["picture.jpg"], "conversations": [*turns, answer]} for answer in (chosen, rejected)]
    assert separate_rows(example) == alone(recipe, rows, corpus)
    for bad, reason in ((rows[0], "no_preference"), (row | {"rejected": chosen}, "are the same")):
        with pytest.raises(BadSample, match=reason):
            example_of(pairs, bad, corpus)


def assert_has_exactly(documented, *found):
    """Each has all required fields, and together they have all fields."""
    assert all(documented.__required_keys__ <= set(each) for each in found)
    assert {name for each in found for name in each} == set(documented.__annotations__)


def real_batches(config, recipe):
    stream = Stream(config.data, recipe, seed=0, batch_size=2)
    return next(stream.batches()), next(stream.validation(2))


def test_real_batches_have_exactly_the_documented_fields(parts, corpus):
    source = [{"path": str(corpus / "val.tar")}]
    data = {"train": source, "val": source, "num_workers": 0}
    recipe, config = recipe_for(parts.qwen("qwen3_vl"), *(f"data.{key}={value}" for key, value in data.items()))
    batches = real_batches(config, recipe)
    assert_has_exactly(fields.VLMBatch, *batches)
    assert_has_exactly(fields.VLMHost, *(batch["host"] for batch in batches))
    assert_has_exactly(fields.VLMExample, example_of(recipe, chat("q", "a"), corpus, train=True))

    config = build_config(train_tokenizer.Config, {"data": data | {"image_size": 32}}, [])
    assert_has_exactly(fields.TokenizerBatch, *real_batches(config, train_tokenizer.JOB.build_recipe(config)))
    model = {"text": parts.bert, "vision": parts.resnet}
    config = build_config(train_mlm.Config, {"data": data | {"image_size": 32}, "model": model}, [])
    assert_has_exactly(fields.MLMBatch, *real_batches(config, train_mlm.JOB.build_recipe(config)))


def test_a_row_s_own_fields_reach_the_task_whole(parts, corpus):
    recipe = recipe_for(parts.qwen("qwen3_vl"))[0]
    own = {
        "host": "example.org",
        "essay": "red " * 999,
        "spans": [[1, 2], []],
        "none": [],
        "meta": {"host": [{"a": 1}]},
    }
    row = {"jpg": files.jpeg(1), "caption": "red blue", **own}
    batch = to_device(make_batch(recipe, [example_of(recipe, row, corpus)]), torch.device("meta"))
    assert batch["rows"] == [{"caption": "red blue", **own}]
    assert batch["media"][0]["pixel_values"].is_meta and not batch["host"]["input_ids"].is_meta


def test_a_plain_dict_under_host_stays_on_the_host_as_in_the_first_release():
    class Fork(Recipe):
        def collate(self, examples):
            return {"host": {"ids": torch.ones(1)}, "ids": torch.ones(1)}

    batch = to_device(make_batch(Fork(), [{"key": "", "source": ""}]), torch.device("meta"))
    assert batch["ids"].is_meta and not batch["host"]["ids"].is_meta
