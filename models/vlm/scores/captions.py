"""Caption scores by the COCO evaluation's formulas. Words are split by a rule here, since its tokenizer needs Java."""

import math
import re
from collections import Counter

Words = list[str]


def split_words(text: str) -> Words:
    """Lower case, without punctuation. Chinese and Japanese characters count as a word each."""
    return re.findall(
        r"[\u3040-\u30ff\u3400-\u9fff]|'s\b|[^\W\u3040-\u30ff\u3400-\u9fff]+(?:(?:-|(?<=\d)[.,](?=\d))\w+)*",
        text.lower(),
    )


def caption_scores(predictions: list[str], references: list[list[str]]) -> dict[str, float]:
    guesses, truths = (
        [split_words(text) for text in predictions],
        [[split_words(text) for text in texts] for texts in references],
    )
    pairs = list(zip(guesses, truths, strict=True))
    exact = [_plain(guess) in map(_plain, texts) for guess, texts in zip(predictions, references, strict=True)]
    rouge = [_rouge_l(guess, truth) for guess, truth in pairs]
    return {
        "exact_match": sum(exact) / len(exact),
        "bleu4": _bleu(pairs),
        "rouge_l": sum(rouge) / len(rouge),
        "cider": _cider(pairs),
    }


def _plain(text: str) -> str:
    return " ".join(text.lower().split()).removesuffix(".")


def _grams(words: Words, size: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[start : start + size]) for start in range(len(words) - size + 1))


def _bleu(pairs: list[tuple[Words, list[Words]]]) -> float:
    precision = 1.0
    for size in range(1, 5):
        hits = offered = 0
        for guess, truths in pairs:
            allowed: Counter[tuple[str, ...]] = Counter()
            for truth in truths:
                allowed |= _grams(truth, size)
            hits, offered = hits + (_grams(guess, size) & allowed).total(), offered + _grams(guess, size).total()
        precision *= hits / max(1, offered)
    length = sum(len(guess) for guess, _ in pairs)
    closest = sum(min((abs(len(truth) - len(guess)), len(truth)) for truth in truths)[1] for guess, truths in pairs)
    return precision**0.25 * math.exp(min(0, 1 - closest / max(1, length)))


def _rouge_l(guess: Words, truths: list[Words]) -> float:
    shared = []
    for truth in truths:
        row = [0] * (len(truth) + 1)
        for word in guess:
            above, row = row, [0]
            for index, other in enumerate(truth):
                row.append(above[index] + 1 if word == other else max(row[index], above[index + 1]))
        shared.append(row[-1])
    if not any(shared):
        return 0.0
    precision, recall = (
        max(shared) / len(guess),
        max(count / max(1, len(truth)) for count, truth in zip(shared, truths, strict=True)),
    )
    return (1 + 1.2**2) * precision * recall / (recall + 1.2**2 * precision)


def _cider(pairs: list[tuple[Words, list[Words]]]) -> float:
    """CIDEr-D, with document frequencies from these references."""
    total = 0.0
    for size in range(1, 5):
        documents = Counter(
            gram for _, truths in pairs for gram in {g for truth in truths for g in _grams(truth, size)}
        )
        for guess, truths in pairs:
            ours, *others = (
                {g: n * math.log(len(pairs) / max(1, documents[g])) for g, n in _grams(words, size).items()}
                for words in (guess, *truths)
            )
            for truth, theirs in zip(truths, others, strict=True):
                overlap = sum(min(value, theirs.get(gram, 0)) * theirs.get(gram, 0) for gram, value in ours.items())
                norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
                total += overlap / (norms or 1) * math.exp(-((len(guess) - len(truth)) ** 2) / 72) / len(truths)
    return 10 * total / 4 / len(pairs)
