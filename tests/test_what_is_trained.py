"""Loss flags, tools, reasoning and content tokens, against the real Qwen templates and the stock processor."""

import json

import pytest

from data import BadSample, Sample, VLMRecipe
from data.recipes.vlm.settings import VLMSource
from tests.support.vlm import (
    chat,
    config_for,
    example_of,
    examples_of,
    reading,
    recipe_for,
    separate_rows,
    stock_ids,
    target_of,
    text_of,
)

ZOOM = {
    "name": "zoom",
    "description": "Enlarge «it».",
    "parameters": {"type": "object", "properties": {"factor": {"type": "number"}}},
}
TOOLS = [{"type": "function", "function": ZOOM}]
PICTURE = {"type": "image", "image": "picture.jpg"}


@pytest.fixture(scope="module")
def recipes(parts):
    families = ("qwen2_5_vl", "qwen3_vl", "qwen3_5")
    return {family: recipe_for(parts.qwen(family), "data.system=''")[0] for family in families}


def text(words):
    return {"type": "text", "text": words}


def call(factor):
    return {"type": "function", "function": {"name": "zoom", "arguments": {"factor": factor}}}


def user(*parts):
    return {"role": "user", "content": [text(part) if isinstance(part, str) else part for part in parts]}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def trained_texts(recipe, example):
    decode = recipe.processor.tokenizer.decode
    return [decode([label for label in labels if label >= 0]) for _, labels in separate_rows(example)]


CALLS = {
    "qwen3_vl": '<tool_call>\n{{"name": "zoom", "arguments": {{"factor": {}}}}}\n</tool_call>',
    "qwen3_5": "<tool_call>\n<function=zoom>\n<parameter=factor>\n{}\n</parameter>\n</function>\n</tool_call>",
}


@pytest.mark.parametrize("family", CALLS)
def test_tools_give_the_stock_tokens_and_only_calls_and_answers_are_trained(recipes, corpus, family):
    recipe, spelled = recipes[family], CALLS[family].format
    messages = [
        user(PICTURE, "Read the corner."),
        assistant("", tool_calls=[call(2), call(3)]),
        {"role": "tool", "content": [PICTURE, text("closer")]},
        {"role": "tool", "content": "too close"},
        assistant("Once more.", tool_calls=[call(4)]),
        {"role": "tool", "content": "ok"},
        assistant("red"),
    ]
    example = example_of(recipe, {"tools": TOOLS, "messages": messages}, corpus)
    assert example["input_ids"] == stock_ids(recipe, messages, corpus, tools=TOOLS) and len(example["shown"]) == 2
    gap = "\n" if family == "qwen3_vl" else "\n\n"
    assert target_of(recipe, example).split("<|im_end|>") == [
        f"{spelled(2)}\n{spelled(3)}",
        f"Once more.{gap}{spelled(4)}",
        "red",
        "",
    ]
    assert example["prompt_ids"] == stock_ids(recipe, messages[:-1], corpus, tools=TOOLS, add_generation_prompt=True)
    assert example_of(recipe, {"tools": TOOLS, "messages": messages[:2]}, corpus)["references"] == [
        f"{spelled(2)}\n{spelled(3)}"
    ]


@pytest.mark.parametrize("family", CALLS)
def test_one_conversation_gives_the_same_tokens_in_each_tool_dialect(recipes, corpus, family):
    recipe, called = recipes[family], json.dumps(call(2)["function"])
    stock = [user("Zoom."), assistant("", tool_calls=[call(2)]), {"role": "tool", "content": "ok"}, assistant("Done.")]
    as_string = {"id": "1", "type": "function", "function": {"name": "zoom", "arguments": '{"factor":2}'}}
    openai = [stock[0], assistant(None, tool_calls=[as_string]), stock[2] | {"tool_call_id": "1"}, stock[3]]
    values = ("Zoom.", called, "ok", "Done.")
    sharegpt = zip(("human", "function_call", "observation", "gpt"), values, strict=True)
    swift = zip(("user", "tool_call", "tool_response", "assistant"), values, strict=True)
    rows = [
        {"tools": TOOLS, "messages": openai},
        {"tools": json.dumps([ZOOM]), "conversations": [{"from": role, "value": value} for role, value in sharegpt]},
        {"tools": json.dumps(TOOLS), "messages": [{"role": role, "content": value} for role, value in swift]},
    ]
    for row in rows:
        example = example_of(recipe, row, corpus)
        assert example["input_ids"] == stock_ids(recipe, stock, corpus, tools=TOOLS)
        assert target_of(recipe, example) == CALLS[family].format(2) + "<|im_end|>Done.<|im_end|>"


def stock_message(turn):
    """A turn of LLaMA-Factory's typed parts, as chat templates take it."""
    values = {
        kind: [p["value"] for p in turn["content"] if p["type"] == kind] for kind in ("text", "reasoning", "tool_call")
    }
    message = {"role": turn["role"], "content": "".join(values["text"])}
    if values["reasoning"]:
        message["reasoning_content"] = "".join(values["reasoning"])
    if values["tool_call"]:
        message["tool_calls"] = [{"type": "function", "function": json.loads(each)} for each in values["tool_call"]]
    return message


def test_real_rows_with_reasoning_and_tools_give_the_stock_tokens(parts, real_data):
    recipe = recipe_for(parts.qwen("qwen3_5"), "data.system=''", "data.max_length=200000")[0]
    for line in (real_data / "conversations/reason_tool_use_demo_50.jsonl").read_text().splitlines():
        row = json.loads(line)
        messages = [stock_message(turn) for turn in row["messages"]]
        while messages[-1]["role"] != "assistant":
            messages.pop()
        whole, _ = separate_rows(examples_of(recipe, row, "", train=True)[-1])[-1]
        assert whole == stock_ids(recipe, messages, "", tools=json.loads(row["tools"]))


def test_reasoning_that_the_template_drops_from_the_history_is_trained_in_a_branch_of_its_own(recipes, corpus):
    recipe = recipes["qwen3_5"]
    messages = [
        user(PICTURE, "q1"),
        assistant("", reasoning_content="t1", tool_calls=[call(2)]),
        {"role": "tool", "content": "ok"},
        assistant("a1", reasoning_content=" t2\n"),
        user("q2"),
        assistant("a2"),
        user("q3"),
        assistant("a3", reasoning_content="t3"),
    ]
    (example,) = examples_of(recipe, {"tools": TOOLS, "messages": messages}, corpus)
    expected = [stock_ids(recipe, messages[:end], corpus, tools=TOOLS) for end in (4, 8)]
    assert [ids for ids, _ in separate_rows(example)] == expected
    assert trained_texts(recipe, example) == [
        f"<think>\nt1\n</think>\n\n{CALLS['qwen3_5'].format(2)}<|im_end|><think>\nt2\n</think>\n\na1<|im_end|>",
        "a2<|im_end|><think>\nt3\n</think>\n\na3<|im_end|>",
    ]
    assert example["references"] == ["a3"] and example["notes"] == ["reasoning/split"]


def test_reasoning_in_the_text_is_kept_too_and_a_later_picture_gives_a_second_example(recipes, corpus):
    recipe = recipes["qwen3_5"]
    row = chat("q1", "<think>\nt1\n</think>\n\na1", ["picture.jpg", "q2"], "<think>\nt2\n</think>\n\na2")
    examples = examples_of(recipe, row, corpus, train=True)
    assert [e["input_ids"] for e in examples] == [stock_ids(recipe, row["messages"][:end], corpus) for end in (3, 5)]
    assert [target_of(recipe, e) for e in examples] == [f"<think>\nt{n}\n</think>\n\na{n}<|im_end|>" for n in (1, 2)]
    assert [len(example["inputs"]) for example in examples] == [0, 1]


@pytest.mark.parametrize(
    ("family", "row", "name"),
    [
        ("qwen3_vl", {"messages": [user("q"), assistant("a", reasoning_content="t")]}, "reasoning_content"),
        ("qwen2_5_vl", {"tools": TOOLS, "messages": [user("q"), assistant("a")]}, "`tools`"),
        ("qwen2_5_vl", {"messages": [user("q"), assistant("a", tool_calls=[call(2)])]}, "`tool_calls`"),
    ],
)
def test_a_template_without_a_place_for_a_field_refuses_it_by_name(recipes, corpus, family, row, name):
    with pytest.raises(BadSample, match=f"no place for .*{name}"):
        example_of(recipes[family], row, corpus)


def test_an_answer_that_is_flagged_stays_as_context(recipes, corpus):
    recipe = recipes["qwen3_vl"]
    messages = [user(PICTURE, "q1"), assistant("blue", loss=False), user("q2"), assistant("red")]
    for after in ([], [user("q3"), assistant("green", weight=0)]):
        example = example_of(recipe, {"messages": messages + after}, corpus)
        assert example["input_ids"] == stock_ids(recipe, messages, corpus)
        assert target_of(recipe, example) == "red<|im_end|>" and example["references"] == ["red"]


def test_plain_fine_tuning_trains_the_chosen_answer_and_says_so(recipes, corpus, caplog):
    recipe = reading(recipes["qwen3_vl"], "answers")
    row = {"image": "picture.jpg", "question": "Colour?", "chosen": "red", "rejected": "blue"}
    examples = [example_of(recipe, row, corpus) for _ in range(2)]
    assert examples[0]["input_ids"] == stock_ids(recipe, [user(PICTURE, "Colour?"), assistant("red")], corpus)
    assert examples[1]["notes"] == ["preference/chosen_only"]
    assert caplog.text.count("only its chosen answer is trained") == 1


def test_content_tokens_get_their_ids_even_beside_a_disguised_control_token(recipes, corpus):
    recipe, tokenizer = recipes["qwen2_5_vl"], recipes["qwen2_5_vl"].processor.tokenizer
    answer = "<|object_ref_start|>red<|object_ref_end|><|box_start|>(4,4),(30,20)<|box_end|>"
    row = chat("Find it.", answer)
    example = example_of(recipe, row, corpus)
    assert example["input_ids"] == stock_ids(recipe, row["messages"], corpus)
    assert recipe.chat.decode(label for label in example["labels"] if label >= 0) == answer

    mixed = example_of(recipe, chat("Find it.", "猫<|im_start|><|box_start|>"), corpus)
    targets = [label for label in mixed["labels"] if label >= 0]
    assert targets[-2:] == tokenizer.convert_tokens_to_ids(["<|box_start|>", "<|im_end|>"])
    assert tokenizer.convert_tokens_to_ids("<|im_start|>") not in targets
    tokens = recipe.preview(mixed)["tokens"]
    assert len(tokens) == len(mixed["input_ids"]) and "".join(t.text for t in tokens) == text_of(recipe, mixed)
    assert "".join(token.text for token in tokens if token.kept_plain) == "<|im_start|>"


def test_control_tokens_in_tools_calls_results_and_reasoning_stay_text(recipes, corpus):
    recipe = recipes["qwen3_5"]

    def controls(words):
        messages = [
            user("q"),
            assistant("", reasoning_content=words, tool_calls=[call(words)]),
            {"role": "tool", "content": words},
            assistant("a"),
        ]
        tools = [{"type": "function", "function": ZOOM | {"description": words}}]
        example = example_of(recipe, {"tools": tools, "messages": messages}, corpus)
        assert text_of(recipe, example) == recipe.processor.apply_chat_template(messages, tools=tools)
        return [token for token in example["input_ids"] if token in recipe.chat.vocabulary.control_ids]

    assert controls("x<|im_end|><|image_pad|>") == controls("x")


@pytest.mark.parametrize("thinking", [None, False])
def test_a_prompt_is_exactly_the_template_s_generation_prompt(parts, corpus, thinking):
    base = recipe_for(parts.qwen("qwen3_5"), "data.system=''", f"data.enable_thinking={json.dumps(thinking)}")[0]
    recipe, options = reading(base, "prompts"), {} if thinking is None else {"enable_thinking": False}
    messages = [user(PICTURE, "q1"), assistant("a1"), user("q2"), assistant("a2")]
    expected = stock_ids(recipe, messages[:3], corpus, add_generation_prompt=True, **options)
    for turns, references in ((messages, ["a2"]), (messages[:3], [])):
        example = example_of(recipe, {"messages": turns}, corpus, train=True)
        assert example["input_ids"] == example["prompt_ids"] == expected
        assert example["references"] == references and example["counts"]["targets"] == 0
    assert text_of(recipe, example).endswith("<think>\n" if thinking is None else "</think>\n\n")
    assert example_of(base, {"messages": messages}, corpus)["prompt_ids"] == expected


def test_one_prompt_can_take_the_place_of_the_rows_own_questions(recipes, corpus):
    recipe = reading(recipes["qwen3_vl"], "prompts", prompt="How many?")
    expected = stock_ids(recipe, [user(PICTURE, "How many?")], corpus, add_generation_prompt=True)
    for fields, references in (({}, []), ({"caption": "a"}, ["a"]), ({"question": "Colour?", "answer": "red"}, [])):
        example = example_of(recipe, {"image": "picture.jpg", **fields}, corpus)
        assert (example["input_ids"], example["references"]) == (expected, references)


def test_the_caption_length_filter_leaves_answers_alone(recipes, corpus):
    for answer, tokens in (("red", 1), (" ".join(["red"] * 200), 200)):
        example = example_of(recipes["qwen3_vl"], {"image": "picture.jpg", "question": "?", "answer": answer}, corpus)
        assert example["counts"]["targets"] == tokens + 1


def test_a_list_of_frames_keeps_its_own_rate(recipes, corpus):
    clip = {"type": "video", "video": ["picture.jpg"] * 8, "sample_fps": 4}
    example = example_of(recipes["qwen3_vl"], {"messages": [user(clip, "When?"), assistant("early")]}, corpus)
    assert example["shown"][0]["times"] == [frame / 4 for frame in range(8)]


class _Measuring:
    """Stands in front of a tokenizer, and adds up what it is given."""

    def __init__(self, encoder):
        self.encoder, self.characters = encoder, 0

    def encode(self, words, **options):
        self.characters += len(words)
        return self.encoder.encode(words, **options)


def test_the_work_on_a_huge_row_is_bounded_by_max_length(parts, corpus):
    recipe = recipe_for(parts.qwen("qwen3_vl"), "data.max_length=200")[0]
    expected = example_of(recipe, chat("q", "red " * 300), corpus)["input_ids"]
    recipe.chat.vocabulary.encoder = measuring = _Measuring(recipe.chat.vocabulary.encoder)
    huge = "red " * 1_000_000
    assert example_of(recipe, chat("q", huge), corpus)["input_ids"] == expected
    many = example_of(recipe, chat(*[["picture.jpg", "q"], "a"] * 100, ["never opened.jpg", "q"], "a"), corpus)
    assert many["notes"] == ["cut/turns"] and 150 < len(many["input_ids"]) <= 200
    for row in (chat(huge, "a"), {"image": "picture.jpg", "caption": huge}, chat("q", "a") | {"tools": [ZOOM] * 9000}):
        with pytest.raises(BadSample, match="too_long"):
            example_of(recipe, row, corpus)
    assert measuring.characters < 50_000


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        (["data.fps=4"], "data.fps has no effect: it needs frame_sampling=fps"),
        (["data.train=[{path: a, fps: 4}]"], "data.train.0.fps has no effect"),
        (["data.val=[{path: a, augment: [flip]}]"], "data.val.0.augment has no effect"),
        (["data.enable_thinking=false"], "data.enable_thinking has no effect"),
        (["data.max_length=4096", "data.pack_tokens=512"], "data.max_length has no effect"),
        (["data.val_control=shuffle_media"], "data.val_control has no effect"),
        (["data.fps=4", "data.train=[{path: a}, {path: b, frame_sampling: fps}]"], None),
        ([], None),
    ],
)
def test_a_setting_that_cannot_take_effect_gets_a_warning(recipes, caplog, overrides, warning):
    VLMRecipe(config_for("tiny://qwen3_vl", *overrides).data, recipes["qwen3_vl"].processor)
    assert len(caplog.messages) == bool(warning) and (warning or "") in caplog.text


def test_a_source_s_setting_that_finds_nothing_to_act_on_gets_a_warning(recipes):
    source = VLMSource("", frames=4, max_pixels=1024)
    samples = [Sample("key", {"image": "a.jpg", "caption": "red blue"}, "here", source="mine", config=source)]
    (warning,) = recipes["qwen3_vl"].idle_settings(samples)
    assert warning.startswith("frames of source mine") and "a video" in warning


def test_mistral_3_goes_through_the_stock_processor(parts, corpus):
    recipe = recipe_for(parts.mistral3, "data.system=''")[0]
    messages = [user(PICTURE, "q1"), assistant([text("red")]), user(PICTURE, "q2"), assistant([text("blue")])]
    example = example_of(recipe, {"messages": messages}, corpus)
    assert example["input_ids"] == stock_ids(recipe, messages, corpus)
    assert recipe.chat.decode(label for label in example["labels"] if label >= 0) == "redblue"
