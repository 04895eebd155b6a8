"""A prompt that is computed once for all its answers gives what separate rows of the stock model give."""

import re

import pytest
import torch

from models import FAMILIES
from models.vlm import attention
from tests.support import jobs
from tests.support.models import (
    assert_same_gradients,
    build,
    loss_of,
    model_settings,
    our_logits,
    stock_loss,
    stock_model,
    training_batch,
)
from tests.support.pretrained import REAL_TEMPLATES
from tests.support.vlm import chat

WITHOUT_VIDEO = ["smolvlm", "smolvlm2", "llava", "mistral3"]
ALL = [*REAL_TEMPLATES, "siglip", "smolvlm", "smolvlm2", "llava"]
SHARED = [
    "data.independent_questions=true",
    "data.captions=all",
    "data.system=Be brief.",
    "data.prompts=[Caption this]",
    "data.frame_sampling=middle",
]
LONG = " ".join(["red circle at the top left"] * 14)  # longer than its prompt, and than a chunk of linear attention


def questions(*pairs, **media):
    return {**media, "QA": [{"q": question, "a": answer} for question, answer in pairs]}


def rows_for(family):
    """Rows with several answers, and the same as one row for each answer."""
    moving = {"image": "picture.jpg"} if family in WITHOUT_VIDEO else {"video": "clip.mp4"}
    shared = [
        questions(("What is it?", "a red circle"), ("Which way?", LONG), ("How?", "down"), image="picture.jpg"),
        questions(("Only text.", "yes"), ("More?", "no")),
        questions(("Which way?", "left"), ("What is it?", "a blue square"), **moving),
        {"image": "picture.jpg", "captions": ["a red circle", "a red square at the top"]},
        questions(("One answer?", "white"), image="picture.jpg"),
    ]
    separate = []
    for row in shared:
        media = [row[kind] for kind in ("image", "video") if kind in row]
        pairs = row.get("QA") or [{"q": "Caption this", "a": caption} for caption in row["captions"]]
        separate += [chat([*media, pair["q"]], pair["a"]) for pair in pairs]
    return shared, separate


def assert_equal_to_stock(settings, family, corpus, *variants):
    """Returns the last task."""
    (shared, separate), stock, expected = rows_for(family), stock_model(settings), None
    for options in variants:
        recipe, task = build(settings, *SHARED, *options)
        if expected is None:
            expected = stock_loss(stock, recipe, separate, corpus)
            expected.backward()
        batch = training_batch(recipe, shared, corpus)
        assert batch["counts"]["answers"] == [3, 2, 2, 2, 1]
        loss = loss_of(task.train()(batch), batch)
        assert loss.item() == pytest.approx(expected.item(), abs=1e-5), options
        loss.backward()
        assert_same_gradients(task.model, stock)
    return task


@pytest.mark.parametrize("family", ALL)
def test_loss_and_gradients_equal_those_of_separate_stock_rows(parts, corpus, family):
    variants = [["model.activation_checkpointing=true"], []]
    if family in ("qwen2_5_vl", "qwen3_vl_moe", "siglip", "smolvlm"):
        variants = [["model.share_prompts=false"], ["model.flat_rows=false", "data.pack_tokens=400"], *variants]
    task = assert_equal_to_stock(model_settings(parts, family), family, corpus, *variants)
    assert task.shares_prompts == (family != "qwen4")


@pytest.mark.parametrize("family", ALL)
def test_changing_one_answer_leaves_the_others_logits_unchanged(parts, corpus, family):
    recipe, task = build(model_settings(parts, family), *SHARED)

    def logits_by_answer(middle):
        row = questions(("What is it?", "a red circle"), ("Which way?", middle), ("How?", "down"), video="clip.mp4")
        batch = training_batch(recipe, [row, questions(("Only text.", "yes"))], corpus)
        (first, _), (branches, _) = batch["host"]["lengths"], batch["host"]["branches"]
        with torch.no_grad():
            logits = our_logits(task, batch)
        return logits.split([first - sum(branches), *branches, len(logits) - first])

    before, after = logits_by_answer("left"), logits_by_answer("to the top right")
    assert len(before[2]) != len(after[2])
    for piece in (0, 1, 3, 4):  # the prompt, the other answers and the next sample
        torch.testing.assert_close(before[piece], after[piece], atol=3e-6, rtol=0)


def test_a_picture_a_prompt_and_a_common_system_message_are_computed_once(parts, corpus):
    recipe, task = build(parts.qwen("qwen3_vl"), *SHARED, f"data.system={LONG}")
    row = {"image": "picture.jpg", "captions": ["a red circle", "a blue square", "a white triangle"]}
    alone = training_batch(recipe, [row | {"captions": ["a red circle"]}], corpus)["host"]
    batch, seen = training_batch(recipe, [row, row], corpus), {}
    task.model.model.visual.register_forward_pre_hook(lambda _, inputs: seen.update(patches=len(inputs[0])))
    task.blocks()[0].register_forward_pre_hook(lambda _, inputs: seen.update(tokens=inputs[0].shape[1]))
    task(batch)
    ids = alone["input_ids"].tolist()
    opening, prompt = ids.index(task.model.config.image_token_id), int((alone["labels"] >= 0).nonzero()[0])
    assert seen["patches"] == 2 * alone["media"]["image_grid_thw"].prod()
    assert seen["tokens"] == opening + 2 * (prompt - opening + sum(batch["host"]["branches"][0]))


def test_the_variable_length_kernel_gets_bounds_that_hide_the_other_answers(monkeypatch):
    """The kernel needs a GPU. This stands in for it by its documented rule: the last query meets the last key."""

    def kernel(query, key, value, query_bounds, key_bounds, most_queries, most_keys, scale, window_size):
        assert (most_queries, most_keys) == (query_bounds.diff().max(), key_bounds.diff().max())
        assert window_size == (-1, 0)
        outputs = []
        pieces = query.split(query_bounds.diff().tolist()), *(t.split(key_bounds.diff().tolist()) for t in (key, value))
        for q, k, v in zip(*pieces, strict=True):
            mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
            heads_first = (tensor.transpose(0, 1) for tensor in (q, k, v))
            outputs.append(torch.nn.functional.scaled_dot_product_attention(*heads_first, mask).transpose(0, 1))
        return torch.cat(outputs)

    segments = attention.Segments([4, 3, 9, 1, 5], torch.device("cpu"), [None, 0, 1, 1, None])
    query, key, value = (torch.randn(1, heads, 22, 8) for heads in (4, 2, 2))
    mask = torch.block_diag(torch.ones(17, 17), torch.ones(5, 5)).tril().bool()
    mask[16, 7:16] = False  # the second answer does not see the first
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
    for has_kernel in (False, True):
        monkeypatch.setattr(attention, "_has_varlen_kernel", lambda _, found=has_kernel: found)
        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
        output = attention.attend(None, query, key, value, segments=segments)[0]
        torch.testing.assert_close(output.transpose(1, 2), expected)


def test_padding_stays_within_the_token_budget(parts, corpus):
    recipe, task = build(parts.qwen("qwen3_vl"), *SHARED, "model.flat_rows=false", "data.pack_tokens=600")
    rows = [questions(("Long?", f"{LONG} {LONG}")), *[questions(("Short?", "red"))] * 8]
    batch, shapes = training_batch(recipe, rows, corpus), []
    task.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    task(batch)
    lengths = batch["host"]["lengths"]
    assert sum(lengths) <= sum(shape.numel() for shape in shapes) <= 600 < len(lengths) * max(lengths)


def test_a_flat_family_is_added_as_the_manual_says(parts, corpus, caplog, monkeypatch):
    assert not build(parts.mistral3)[1].flat and "mistral3 trains on padded rows" in caplog.text
    manual = (jobs.ROOT / "docs/models.md").read_text().partition("# Adding a family\n")[2]
    monkeypatch.setitem(FAMILIES, "mistral3", None)
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {})
    assert assert_equal_to_stock(parts.mistral3, "mistral3", corpus, []).shares_prompts
