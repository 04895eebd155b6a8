"""Scores of generated answers. Higher is better, and each is a function of one prediction and all its references.

To add one, write such a function and put it in `SCORES`. `metrics.scores` and GRPO's rewards can then name it.
"""

import inspect
from collections.abc import Callable, Iterable

from ...task import ModelError
from .answers import anls, choice_accuracy, exact_match, relaxed_accuracy, vqa_accuracy
from .boxes import box_accuracy, box_f1
from .captions import bleu4, cider, rouge_l, sentence_bleu4
from .json_answers import json_match, json_valid

SCORES: dict[str, Callable[..., float]] = {
    "exact_match": exact_match,
    "vqa_accuracy": vqa_accuracy,
    "anls": anls,
    "relaxed_accuracy": relaxed_accuracy,
    "choice_accuracy": choice_accuracy,
    "box_accuracy": box_accuracy,
    "box_f1": box_f1,
    "json_valid": json_valid,
    "json_match": json_match,
    "rouge_l": rouge_l,
    "bleu4": sentence_bleu4,
}
# These are defined on a whole set of predictions, and are not the mean of its samples' scores.
CORPUS_SCORES: dict[str, Callable[[list[str], list[list[str]]], float]] = {"bleu4": bleu4, "cider": cider}


def score(name: str, prediction: str, references: list[str], choices: dict[str, str] | None = None) -> float:
    """One sample's score. A function with a `choices` argument also gets the row's options, by letter."""
    function = SCORES[name]
    if "choices" in inspect.signature(function).parameters:
        return float(function(prediction, references, choices=choices))
    return float(function(prediction, references))


def check_score_names(names: Iterable[str], key: str) -> None:
    known = [*SCORES | CORPUS_SCORES]
    for name in names:
        if name not in known:
            raise ModelError(f"{key}: there is no score {name!r}; the scores are {', '.join(known)}")


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning and the answer after it. Reasoning that never ends leaves no answer."""
    reasoning, closed, answer = text.rpartition("</think>")
    if not closed and text.lstrip().startswith("<think>"):
        reasoning, answer = text, ""
    return reasoning.strip().removeprefix("<think>").strip(), answer.strip()
