"""A VLM task of each family, and the stock model's results to compare it with."""

import torch
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

import train_vlm
from data.recipes.base import make_batch
from tests.support.vlm import chat, example_of, recipe_for, stock_inputs

ROWS = [
    chat(["picture.jpg", "What is it?"], "a red circle"),
    chat("Only text.", "yes", "More?", "no"),
    chat(["clip.mp4", "and", "picture.jpg"], "left", ["picture.jpg"], "top right"),
]
STILLS = [ROWS[0], ROWS[1], chat(["picture.jpg", "and", "picture.jpg"], "left")]


def model_settings(parts, family):
    if family in ("siglip", "clip"):
        return {"vision_encoder": getattr(parts, family), "language_model": parts.language}
    return parts.qwen(family) if family.startswith("qwen") else getattr(parts, family)


def build(model, *overrides):
    recipe, config = recipe_for(model, *overrides)
    torch.manual_seed(0)
    return recipe, train_vlm.build_model(config, recipe)


def our_logits(task, batch):
    return task.model.lm_head(task.hidden_states(batch)[0])


def stock_logits(model, recipe, rows, folder):
    inputs = stock_inputs(recipe, rows, folder)
    return model(**inputs).logits[inputs["attention_mask"].bool()]


def training_batch(recipe, rows, folder):
    return make_batch(recipe, [example_of(recipe, row, folder, train=True) for row in rows])


def loss_of(terms, batch):
    trained = [term for term in terms.values() if not term.is_metric]
    return sum(term.weight * term.sum / sum(batch["counts"][term.per]) for term in trained)


def stock_model(settings):
    if isinstance(settings, dict):  # an assembled model exists only through us; on padded rows it is left as it is
        return build(settings, "model.flat_rows=false")[1].model
    return hf.AutoModelForImageTextToText.from_pretrained(settings)


def stock_loss(model, recipe, rows, folder):
    labels = [torch.tensor(example_of(recipe, row, folder)["labels"]) for row in rows]
    options = {"output_router_logits": True} if "moe" in model.config.model_type else {}
    inputs = stock_inputs(recipe, rows, folder)
    return model.train()(**inputs, labels=pad_sequence(labels, batch_first=True, padding_value=-100), **options).loss


def assert_same_gradients(ours, theirs):
    assert any(weight.grad is not None and weight.grad.abs().max() > 1e-3 for weight in theirs.parameters())
    for (name, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        found, wanted = (torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in (mine, other))
        torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0, msg=lambda text, name=name: f"{name}: {text}")


def disturb(*models):
    """The same small change to each model's trainable weights, as some training would make."""
    for model in models:
        torch.manual_seed(1)
        for weight in model.parameters():
            weight.data = weight.data + 0.01 * torch.randn_like(weight) * weight.requires_grad
