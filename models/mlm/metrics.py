"""Validation figures of the masked language model: accuracy, perplexity and retrieval recall."""

import math

import torch

from ..task import Batch


def score_each(batch: Batch, losses: torch.Tensor, predictions: torch.Tensor) -> torch.Tensor:
    """(B, 5) on the host: each sample's loss, right tokens, tokens, right words and words.

    A word is right when all of its targets are.
    """
    targets, length = batch["targets"], batch["labels"].shape[1]
    right = predictions == batch["labels"].flatten()[targets]
    owners = targets // length
    words = owners * length + batch["word_ids"].flatten()[targets]  # numbered through the whole batch

    def count(samples: torch.Tensor) -> torch.Tensor:
        return samples.bincount(minlength=len(losses))

    all_words, wrong_words = count(words.unique() // length), count(words[~right].unique() // length)
    columns = [losses, count(owners[right]), count(owners), all_words - wrong_words, all_words]
    return torch.stack([column.cpu().double() for column in columns], dim=1)


def accuracies(scores: torch.Tensor) -> dict[str, float]:
    """From the rows of `score_each`. No rows give no figures."""
    if not len(scores):
        return {}
    loss, right_tokens, tokens, right_words, words = scores.sum(0).tolist()
    return {
        "token_accuracy": right_tokens / tokens,
        "word_accuracy": right_words / words,
        "perplexity": math.exp(min(loss / tokens, 50)),
    }


def recall(embeddings: torch.Tensor, keys: list[str]) -> dict[str, float]:
    """Retrieval over the whole set, from (2, N, E). Captions of one picture share its key, and any of them is a hit."""
    row_of_picture = {key: row for row, key in enumerate(keys)}
    picture_of_text = torch.tensor([row_of_picture[key] for key in keys])
    distinct = torch.tensor(list(row_of_picture.values()))
    pictures, texts = (embeddings[0, distinct], distinct), (embeddings[1], picture_of_text)
    figures: dict[str, float] = {}
    for name, (queries, asked), (gallery, offered) in (
        ("image_to_text", pictures, texts),
        ("text_to_image", texts, pictures),
    ):
        best = torch.cat([(chunk @ gallery.T).topk(min(10, len(gallery))).indices for chunk in queries.split(1024)])
        hits = offered[best] == asked[:, None]
        figures |= {f"{name}_recall@{k}": hits[:, :k].any(1).float().mean().item() for k in (1, 5, 10)}
    return figures
