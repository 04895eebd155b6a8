"""DPO, SimPO and GRPO against TRL and against plain formulas on the stock model."""

import math
import re
import statistics

import pytest
import torch
import torch.nn.functional as F

from models import REWARDS, ModelError
from models.vlm.sampling import sample_answers
from tests.support import jobs
from tests.support.models import (
    assert_same_gradients,
    build,
    disturb,
    loss_of,
    model_settings,
    stock_model,
    training_batch,
)
from tests.support.vlm import chat, example_of, recipe_for, stock_inputs

PLAIN = ["data.system=Be brief.", "data.frame_sampling=middle"]
PAIRS = [
    {"image": "picture.jpg", "question": "What is it?", "chosen": "a red circle", "rejected": "a blue square at left"},
    {"question": "Only text.", "chosen": "yes", "rejected": "no, not at all"},
    {"video": "clip.mp4", "question": "Which way?", "chosen": "top right", "rejected": "down"},
]
PROMPTS = [
    chat(["picture.jpg", "What is it?"], "red"),
    chat("Only text.", "blue"),
    chat(["clip.mp4", "Which way?"], "left"),
]
GRPO = "loss={objective: grpo, rewards: {exact_match: 1}}"


def stock_answer_log_probs(model, recipe, pair, side, folder):
    row = chat([*(pair[kind] for kind in ("image", "video") if kind in pair), pair["question"]], pair[side])
    labels = torch.tensor(example_of(recipe, row, folder)["labels"][1:])
    logits = model(**stock_inputs(recipe, [row], folder)).logits[0, :-1]
    return -F.cross_entropy(logits, labels, reduction="none")[labels >= 0]


def means_of(terms, batch):
    return {name: term.sum.item() / sum(batch["counts"][term.per]) for name, term in terms.items()}


def test_dpo_s_loss_and_gradients_equal_trl_s(parts, corpus, tmp_path, request):
    from accelerate.state import AcceleratorState

    from benchmarks.vlm_peers import Work, dpo_trainer

    request.addfinalizer(lambda: AcceleratorState._reset_state(True))
    name, rows = parts.qwen("qwen3_vl"), [pair | {"image": str(corpus / "picture.jpg")} for pair in PAIRS[:2]]
    trainer = dpo_trainer(Work(name, rows, 2, "fp32", str(tmp_path)))
    recipe, task = build(name, "loss.objective=dpo")
    disturb(task.model, trainer.model.requires_grad_(True))
    expected = trainer.compute_loss(trainer.model.train(), trainer.data_collator(rows))
    batch = training_batch(recipe, rows, corpus)
    loss = loss_of(task.train()(batch), batch)
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5) and abs(loss.item() - math.log(2)) > 1e-3
    (loss + expected).backward()
    assert_same_gradients(task.model, trainer.model)


@pytest.mark.parametrize(("objective", "family"), [("dpo", "qwen2_5_vl"), ("dpo", "qwen4"), ("simpo", "qwen3_5")])
def test_preference_losses_follow_their_formulas_with_images_video_and_text(parts, corpus, objective, family):
    name = parts.qwen(family)
    recipe, task = build(name, *PLAIN, f"loss={{objective: {objective}, beta: 0.7, sft_weight: 0.3}}")
    policy, reference = stock_model(name), stock_model(name).requires_grad_(False)
    disturb(task.model, policy)
    losses, margins, one_answer = [], [], recipe_for(name, *PLAIN)[0]
    for pair in PAIRS:
        chosen, rejected, chosen_before, rejected_before = (
            stock_answer_log_probs(model, one_answer, pair, side, corpus)
            for model in (policy, reference)
            for side in ("chosen", "rejected")
        )
        if objective == "dpo":
            margin, wanted = 0.7 * ((chosen - chosen_before).sum() - (rejected - rejected_before).sum()), 0
        else:
            margin, wanted = 0.7 * (chosen.mean() - rejected.mean()), 0.5
        losses.append(-F.logsigmoid(margin - wanted) - 0.3 * chosen.mean())
        margins.append(margin.item())
    batch = training_batch(recipe, PAIRS, corpus)
    terms, expected = task.train()(batch), torch.stack(losses).mean()
    assert loss_of(terms, batch).item() == pytest.approx(expected.item(), abs=1e-5)
    assert means_of(terms, batch)["reward_margin"] == pytest.approx(statistics.mean(margins), abs=1e-5)
    assert terms["preference_accuracy"].sum == sum(margin > 0 for margin in margins)
    (loss_of(terms, batch) + expected).backward()
    assert_same_gradients(task.model, policy)


@pytest.mark.parametrize(
    ("family", "options", "is_copy"),
    [
        ("qwen3_vl", [], True),
        ("siglip", [], True),  # its connector starts at random
        ("qwen3_vl", ["model.lora={rank: 2}", "optimizer.part_lr={vision: 0}"], True),
        ("qwen3_vl", ["model.lora={rank: 2}", "optimizer.part_lr={vision: 0, connector: 0}"], False),
        ("qwen3_vl", ["model.lora={rank: 2, parts: [vision, connector, language]}"], False),
    ],
)
def test_the_reference_stays_the_starting_model_so_the_first_loss_is_ln_2(parts, corpus, family, options, is_copy):
    recipe, task = build(model_settings(parts, family), "loss.objective=dpo", *options)
    assert (task.reference is not None) == is_copy
    batch = training_batch(recipe, PAIRS, corpus)
    assert loss_of(task.train()(batch), batch).item() == pytest.approx(math.log(2), abs=1e-6)
    start = task.target_log_probs(batch)
    if not is_copy:
        for name, weight in task.named_parameters():
            weight.requires_grad_(task.part_of(name) == "lora")
    disturb(task.model)
    torch.testing.assert_close(task.reference_log_probs(task.with_features(batch)), start, atol=1e-5, rtol=0)
    assert (task.target_log_probs(batch) - start).abs().max() > 1e-3


@pytest.mark.parametrize("cut_off", ["score", "ignore"])
def test_grpo_s_gradient_equals_a_plain_reference_on_fixed_rollouts(parts, corpus, monkeypatch, cut_off):
    monkeypatch.setitem(REWARDS, "words", lambda answer, references, row: row["price"] * len(answer.split()))
    name, loss = parts.qwen("qwen3_vl"), f"loss={{cut_off: {cut_off}, entropy_weight: 0.05}}"
    recipe, task = build(name, *PLAIN, GRPO, loss, "loss.rewards.words=0.5", "loss.kl_weight=0.2", "loss.temperature=2")
    policy, reference = stock_model(name), stock_model(name).requires_grad_(False)
    disturb(task.model, policy)
    answers = [
        ["red", "a blue square here", "top left ..."],
        ["green", "white", "yellow"],
        ["down ...", "left", "at top"],
    ]
    rewards = [[1 + 0.5, 2.0, 1.0], [1.0, 1.0, 1.0], [1.5, 1 + 1.5, 3.0]]

    def tokens(text):
        ids = recipe.processor.tokenizer.encode(text.removesuffix(" ..."))
        return ids if text.endswith("...") else [*ids, task.stop_id]

    losses = []
    batch = training_batch(recipe, [row | {"price": price} for price, row in enumerate(PROMPTS, 1)], corpus)
    for row, prompt, texts, values in zip(PROMPTS, batch["host"]["prompt_ids"], answers, rewards, strict=True):
        kept = [pair for pair in zip(texts, values, strict=True) if cut_off == "score" or "..." not in pair[0]]
        inputs, values = stock_inputs(recipe, [row], corpus), [value for _, value in kept]
        for text, value in kept:
            ids = torch.tensor([prompt + tokens(text)])
            kinds = F.pad(inputs["mm_token_type_ids"][:, : len(prompt)], (0, ids.shape[1] - len(prompt)))
            whole = inputs | {"input_ids": ids, "mm_token_type_ids": kinds, "attention_mask": torch.ones_like(ids)}
            ours, theirs = (
                -F.cross_entropy(
                    model(**whole).logits[0, len(prompt) - 1 : -1] / 2, ids[0, len(prompt) :], reduction="none"
                )
                for model in (policy, reference)
            )
            advantage = (value - statistics.mean(values)) / (statistics.stdev(values) + 1e-4)
            kl = (theirs - ours).exp() - (theirs - ours) - 1
            losses.append(-(advantage - 0.05 * ours.detach()) * ours + 0.2 * kl)
    torch.cat(losses).mean().backward()

    batch = task.objective.with_rollouts(task, batch, [[tokens(text) for text in group] for group in answers])
    terms = task.train()(batch)
    loss_of(terms, batch).backward()
    assert_same_gradients(task.model, policy)
    expected = {
        "reward": statistics.mean(value for group in rewards for value in group),
        "reward/exact_match": 2 / 9,
        "answer_length": statistics.mean(len(tokens(text)) for group in answers for text in group),
        "cut_off_rollouts": 2 / 9,
        "equal_groups": 1 / 3,
    }
    assert {name: means_of(terms, batch)[name] for name in expected} == pytest.approx(expected)


def test_a_batch_whose_answers_are_all_cut_off_and_ignored_has_a_gradient_of_zero(parts, corpus):
    recipe, task = build(parts.qwen("qwen3_vl"), GRPO, "loss.cut_off=ignore")
    batch = task.objective.with_rollouts(task, training_batch(recipe, PROMPTS[:1], corpus), [[[5, 6], [7, 8]]])
    task(batch)["policy"].sum.backward()
    assert batch["counts"]["targets"] == [0] and not any(weight.grad.any() for weight in task.parameters())


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen4", "smolvlm", "siglip", "mistral3"])
def test_sampling_runs_a_prompt_once_and_draws_from_the_policy_that_is_trained(parts, corpus, monkeypatch, family):
    recipe, task = build(model_settings(parts, family), *PLAIN, GRPO)
    batch, drawn_from, rows, logits = training_batch(recipe, PROMPTS, corpus), [], [], task.logits
    task.blocks()[0].register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:2]))
    with monkeypatch.context() as patch:
        patch.setattr(task, "logits", lambda states: drawn_from.append(logits(states)) or logits(states))
        groups = sample_answers(task.train(), batch, group_size=2, max_new_tokens=4)
    assert rows == [(3, max(batch["host"]["lengths"])), (6, 1), (6, 1), (6, 1)] and task.model.training
    assert all(first != second for first, second in groups)
    lengths = [len(answer) for group in groups for answer in group]
    expected = torch.cat([row[:length] for row, length in zip(torch.stack(drawn_from, 1), lengths, strict=True)])
    trained = task.target_logits(task.objective.with_rollouts(task, batch, groups))
    torch.testing.assert_close(trained, expected, atol=1e-5, rtol=0)


def test_a_reward_that_cannot_be_computed_is_refused_by_name(parts, corpus, monkeypatch):
    name = parts.qwen("qwen3_vl")
    for rewards, message in (("{}", "needs loss.rewards"), ("{exact: 1}", "no reward 'exact'.*exact_match")):
        with pytest.raises(ModelError, match=message):
            build(name, f"loss={{objective: grpo, rewards: {rewards}}}")
    recipe, task = build(name, GRPO, "loss.max_new_tokens=1")
    with pytest.raises(ModelError, match="exact_match compares with a reference answer, and sample 'key'"):
        task.before_step(training_batch(recipe, [chat("No answer?")], corpus))
    monkeypatch.setitem(REWARDS, "exact_match", lambda *_: math.nan)
    with pytest.raises(ModelError, match="exact_match gave nan"):
        task.before_step(training_batch(recipe, PROMPTS[:1], corpus))


def test_the_manual_s_reward_gets_the_row_s_own_field(parts, corpus, monkeypatch):
    monkeypatch.setitem(REWARDS, "within_limit", None)
    exec(re.search(r"```python\n(.*?)```", (jobs.ROOT / "docs/objectives.md").read_text(), re.DOTALL)[1], {})
    recipe, task = build(parts.qwen("qwen3_vl"), "loss={objective: grpo, rewards: {within_limit: 1}}")
    batch = training_batch(recipe, [chat("No answer?") | {"most_words": 2}], corpus)
    group = [recipe.processor.tokenizer.encode(text) for text in ("a circle", "a red circle")]
    rollouts = task.objective.with_rollouts(task, batch, [group])["host"]["rollouts"]
    assert rollouts.answer_metrics["reward"].tolist() == [[1, 0]]
