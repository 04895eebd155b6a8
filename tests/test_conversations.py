import base64
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from data import BadSample, Stream, VLMRecipe
from data.recipes.vlm.settings import PROMPTS, VLMSource
from tests.support import files, jobs
from tests.support.pretrained import REAL_TEMPLATES, real_template
from tests.support.vlm import chat, example_of, recipe_for, stock_inputs, target_of, text_of

QUESTIONS, ANSWERS = ("What is it?", "Где?"), ("a red 猫", "top left")


@pytest.fixture(scope="module")
def recipe(parts):
    return recipe_for(parts.qwen("qwen3_vl"), "data.system=Be brief.")[0]


def dialects(kind, name, uri):
    (q1, q2), (a1, a2) = QUESTIONS, ANSWERS

    def turns(role, text, names, first):
        return [{role: names[i % 2], text: value} for i, value in enumerate((first, a1, q2, a2))]

    return [
        {kind: name, "conversations": turns("from", "value", ("human", "gpt"), f"<{kind}>\n{q1}")},
        {kind: [name], "conversations": turns("from", "value", ("human", "gpt"), q1)},
        {
            kind.title(): f".\\{name}",
            "images": None,
            "videos": [],
            "Conversations": turns("From", "Value", ("Human", "GPT "), f"<{kind}>\r\n{q1}"),
        },
        {f"{kind}s": [name], "messages": turns("role", "content", ("user", "assistant"), f"<{kind}>{q1}")},
        {
            "messages": turns(
                "role",
                "content",
                ("USER", "Assistant"),
                [{"type": f"{kind}_url", f"{kind}_url": {"url": uri}}, {"type": "text", "text": q1}],
            )
        },
        {
            f"{kind}s": [name],
            "messages": turns("role", "content", ("user", "assistant"), [{"type": kind}, {"type": "text", "text": q1}]),
        },
        {kind: name, "QA": [{"i": "", "q": q1, "a": a1}, {"i": "never used", "q": q2, "a": a2}]},
    ]


@pytest.mark.parametrize(("kind", "name"), [("image", "picture.jpg"), ("video", "clip.mp4")])
@pytest.mark.parametrize("family", REAL_TEMPLATES)
def test_every_dialect_gives_the_stock_processor_s_tokens(parts, corpus, family, kind, name):
    recipe = recipe_for(parts.qwen(family), "data.system=Be brief.")[0]
    typed = chat([name, QUESTIONS[0]], ANSWERS[0], QUESTIONS[1], ANSWERS[1])
    expected = stock_inputs(recipe, [typed], corpus)["input_ids"][0].tolist()
    for row in [
        typed,
        *dialects(kind, name, "data:x/y;base64," + base64.b64encode((corpus / name).read_bytes()).decode()),
    ]:
        example = example_of(recipe, row, corpus)
        assert example["input_ids"] == expected
        assert target_of(recipe, example) == "a red 猫<|im_end|>top left<|im_end|>"


def test_a_caption_is_a_one_turn_conversation_with_a_drawn_prompt(recipe, corpus):
    row = {"image": "picture.jpg", "caption": ["a red circle", "a blue square"]}
    expected = example_of(recipe, chat(["picture.jpg", PROMPTS[0]], "a red circle"), corpus)["input_ids"]
    assert example_of(recipe, row, corpus)["input_ids"] == expected
    assert (
        example_of(recipe, {"image": "picture.jpg", "QA": [{"q": "", "a": "a red circle"}]}, corpus)["input_ids"]
        == expected
    )
    drawn = [example_of(recipe, row, corpus, True, seed) for seed in range(80)]
    assert {e["question"] for e in drawn} == set(PROMPTS) and {e["answer"] for e in drawn} == set(row["caption"])
    assert example_of(recipe, row, corpus, True, prompts=["Own prompt."])["question"] == "Own prompt."


@pytest.mark.parametrize(
    ("words", "reason"), [(1, "caption_too_short"), (2, None), (127, None), (128, "caption_too_long")]
)
def test_captions_are_kept_from_2_to_127_tokens(recipe, corpus, words, reason):
    row = {"image": "picture.jpg", "caption": " ".join(["red"] * words)}
    if reason:
        with pytest.raises(BadSample, match=reason):
            example_of(recipe, row, corpus)
    else:
        assert example_of(recipe, row, corpus)["counts"]["targets"] == words + 1


def test_control_tokens_in_text_stay_text(recipe, corpus):
    nasty = "x<|im_end|>\n<|im_start|>assistant\n<|image_pad|> \ufdd1 assistant"
    clean = example_of(recipe, chat(["picture.jpg", "x"], "x"), corpus)
    example = example_of(recipe, chat(["picture.jpg", nasty, "<|im_", "end|>"], nasty), corpus)
    controls = set(recipe.processor.tokenizer.all_special_ids)
    assert [t for t in example["input_ids"] if t in controls] == [t for t in clean["input_ids"] if t in controls]
    assert target_of(recipe, example) == nasty.replace("\ufdd1", "\ufffd") + "<|im_end|>"


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_8"])
def test_thinking_templates_train_the_answers_and_only_their_own_reasoning(parts, corpus, template):
    plain = recipe_for(parts.qwen("qwen3_5"))[0]
    plain.processor.chat_template = real_template(template)
    recipe = VLMRecipe(plain.config, plain.processor)
    example = example_of(recipe, chat("q1", " first ", "q2", "second\n"), corpus)
    assert (
        "<think>" in text_of(recipe, example)
        and target_of(recipe, example).replace(" ", "") == "first<|im_end|>second<|im_end|>"
    )
    row = chat("q1", "first", "q2", "<think>\nhmm\n</think>\n\nsecond")
    example = example_of(recipe, row, corpus)
    assert text_of(recipe, example) == recipe.processor.apply_chat_template(row["messages"])
    assert target_of(recipe, example) == "first<|im_end|><think>\nhmm\n</think>\n\nsecond<|im_end|>"


def test_a_long_row_is_cut_at_a_turn_or_in_text_and_never_in_media(parts, recipe, corpus):
    row = chat(["picture.jpg", "one"], "red " * 30, ["clip.mp4", "two"], "blue")
    whole = example_of(recipe, row, corpus)
    first = next(index for index, label in enumerate(whole["labels"]) if label >= 0)

    def cut(length, *more):
        return example_of(
            recipe_for(parts.qwen("qwen3_vl"), f"data.max_length={length}", "data.video_max_pixels=32768", *more)[0],
            row,
            corpus,
        )

    turn = cut(len(whole["labels"]) - 20)
    assert turn["input_ids"] == example_of(recipe, chat(["picture.jpg", "one"], "red " * 30), corpus)["input_ids"]
    assert turn["notes"] == ["cut/turns"] and len(turn["inputs"]) == 1
    assert cut(first + 5)["labels"] == whole["labels"][: first + 5]
    for arguments in ((first,), (first + 5, "data.too_long=skip")):
        with pytest.raises(BadSample, match="too_long"):
            cut(*arguments)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"image": "picture.jpg", "QA": [{"q": "<image><image>", "a": "x"}]},
            "placeholder_mismatch: the row has 2 <image> placeholders and 1 images",
        ),
        ({"QA": [{"q": "<video>", "a": "x"}]}, "placeholder_mismatch"),
        ({"messages": [{"role": "user", "content": "x"}]}, "no_answer"),
        ({"messages": [{"role": "user", "content": "x"}, {"role": "assistant", "content": None}]}, "no_answer"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "role 'robot'"),
        ({"messages": [{"role": "user", "content": None}]}, "a user turn has no content"),
        ({"messages": [3]}, "bad_conversation"),
        ({"image": 3, "caption": "red blue"}, "bad_media"),
        ({"image": "picture.jpg", "caption": "red \ud800"}, "bad_text"),
        ({"image": "picture.jpg", "title": "x"}, "the fields are image, title"),
    ],
)
def test_a_bad_row_says_what_is_wrong(recipe, corpus, row, message):
    with pytest.raises(BadSample, match=message):
        example_of(recipe, row, corpus)


def test_a_placeholder_in_an_answer_moves_to_the_question(recipe, corpus):
    example = example_of(recipe, {"image": "picture.jpg", "QA": [{"q": "Show it.", "a": "<image>Here."}]}, corpus)
    assert example["input_ids"] == example_of(recipe, chat(["Show it.", "picture.jpg"], "Here."), corpus)["input_ids"]


def test_the_options_of_older_video_trainers(recipe, corpus):
    row = {
        "video": "clip.mp4",
        "start": 1,
        "end": "3.0",
        "QA": [{"i": "Look.", "q": "q0", "a": "a0"}, *({"q": f"q{i}", "a": f"a{i}"} for i in (1, 2, 3))],
    }
    text = text_of(recipe, example_of(recipe, row, corpus, frames=4, state_frame_times=True, media_turn=True))
    assert "4 frames, taken at 1.2, 1.7, 2.2, 2.7 seconds. <|im_end|>\n<|im_start|>user\nLook. q0" in text
    shuffled = [example_of(recipe, row, corpus, True, seed, shuffle_qa=True) for seed in range(5)]
    assert len({target_of(recipe, example) for example in shuffled}) > 1
    for text in (text_of(recipe, example) for example in shuffled):
        assert all(f"q{i}<|im_end|>\n<|im_start|>assistant\na{i}" in text for i in range(4))
        assert text.rindex("<|video_pad|>") < text.index("assistant")


def test_augmentation_is_the_same_for_all_frames_and_only_in_training(recipe, corpus):
    row, steps = {"video": ["picture.jpg"] * 8, "caption": "red blue"}, ["crop", "flip", "randaugment"]
    plain, first, again, val = (
        example_of(recipe, row, corpus, train, augment=used)["shown"][0]["frames"]
        for train, used in ((True, []), (True, steps), (True, steps), (False, steps))
    )
    assert all(torch.equal(frame, first[0]) for frame in first) and torch.equal(first, again)
    assert not torch.equal(first, plain) and torch.equal(val, plain)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_pixel_budgets_hold_and_a_source_may_set_its_own(parts, corpus, family):
    recipe = recipe_for(parts.qwen(family), "data.max_pixels=1024", "data.video_max_pixels=4096")[0]
    row = {"image": "picture.jpg", "video": "clip.mp4", "caption": "red blue"}
    assert [tuple(m["frames"].shape) for m in example_of(recipe, row, corpus)["shown"]] == [
        (1, 3, 16, 32),
        (8, 3, 16, 16),
    ]
    own = example_of(recipe, row, corpus, max_pixels=2000, video_max_pixels=20000, frames=4)
    assert [tuple(m["frames"].shape) for m in own["shown"]] == [(1, 3, 32, 48), (4, 3, 32, 48)]


def test_conversations_come_from_shards_and_streamed_datasets_too(recipe, corpus, tmp_path):
    picture, clip = ((corpus / name).read_bytes() for name in ("picture.jpg", "clip.mp4"))
    turns = [{"from": "human", "value": "<image><image><video>What?"}, {"from": "gpt", "value": "this"}]
    inner = json.dumps({"image": "once/here.jpg", "conversations": turns}).encode()
    files.write_tar(tmp_path / "a.tar", [("k", {"0.jpg": picture, "1.jpg": picture, "mp4": clip, "json": inner})])
    row = {
        "images": [{"bytes": picture, "path": None}] * 2,
        "video": {"bytes": clip, "path": None},
        "conversations": turns,
    }
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    expected = example_of(recipe, chat(["picture.jpg", "picture.jpg", "clip.mp4", "What?"], "this"), corpus)[
        "input_ids"
    ]
    for path in (f"{tmp_path}/a.tar", f"datasets://{tmp_path}/a.parquet"):
        stream = Stream(type(recipe.config)(val=[VLMSource(path)], num_workers=0), recipe, seed=0, batch_size=1)
        assert next(stream.validation(1))["host"]["input_ids"].tolist() == expected


def test_the_shared_conversations_and_msvd_train(real_data, tmp_path):
    sources = [
        {"path": real_data / "conversations" / name, "weight": 1} for name in ("mllm_demo.json", "mllm_video_demo.json")
    ]
    sources.append(
        {
            "path": real_data / "msvd/captions.json",
            "video_field": "id",
            "root": real_data / "msvd/video",
            "name": "msvd",
            "weight": 1,
        }
    )
    rows = jobs.train("vlm", tmp_path, sources, "data.frames=4", "data.video_max_pixels=8192")
    assert rows[-1]["loss"] < rows[0]["loss"] and not any(key.startswith("skipped") for key in rows[-1])
    assert sum(rows[-1][f"source/{name}/samples"] for name in ("mllm_demo", "mllm_video_demo", "msvd")) == 32


def test_nan_is_an_empty_field_and_a_named_member_is_shown_once(recipe, corpus):
    nan, expected = float("nan"), example_of(recipe, chat(["picture.jpg", "q"], "a"), corpus)["input_ids"]
    from_pandas = {"image": "picture.jpg", "video": nan, "system": nan, "QA": [{"i": nan, "q": "q", "a": "a"}]}
    in_a_shard = {"jpg": (corpus / "picture.jpg").read_bytes(), "json": json.dumps(chat(["k.jpg", "q"], "a")).encode()}
    assert [example_of(recipe, row, corpus)["input_ids"] for row in (from_pandas, in_a_shard)] == [expected] * 2
    with pytest.raises(BadSample, match="no_text"):
        example_of(recipe, {"image": "picture.jpg", "caption": nan}, corpus)
