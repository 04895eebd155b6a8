"""Caption scores by the COCO evaluation's formulas. Words are split by a rule here, since its tokenizer needs Java."""

import math
import re
from collections import Counter

Words = list[str]
Gram = tuple[str, ...]
_GRAM_SIZES = (1, 2, 3, 4)
_ROUGE_BETA = 1.2
_CIDER_SIGMA = 6


def split_words(text: str) -> Words:
    """Lower case, without punctuation. Chinese and Japanese characters count as a word each."""
    return re.findall(
        r"[\u3040-\u30ff\u3400-\u9fff]|'s\b|[^\W\u3040-\u30ff\u3400-\u9fff]+(?:(?:-|(?<=\d)[.,](?=\d))\w+)*",
        text.lower(),
    )


def bleu4(predictions: list[str], references: list[list[str]]) -> float:
    """Corpus BLEU, with the brevity penalty from each sample's closest reference length."""
    pairs = _word_pairs(predictions, references)
    precision = 1.0
    for size in _GRAM_SIZES:
        hits = offered = 0
        for guess, truths in pairs:
            allowed: Counter[Gram] = Counter()
            for truth in truths:
                allowed |= _grams(truth, size)
            hits += (_grams(guess, size) & allowed).total()
            offered += _grams(guess, size).total()
        precision *= hits / max(1, offered)
    length = sum(len(guess) for guess, _ in pairs)
    reference_length = sum(_closest_length(guess, truths) for guess, truths in pairs)
    return precision**0.25 * math.exp(min(0, 1 - reference_length / max(1, length)))


def sentence_bleu4(prediction: str, references: list[str]) -> float:
    return bleu4([prediction], [references])


def rouge_l(prediction: str, references: list[str]) -> float:
    guess, truths = split_words(prediction), [split_words(text) for text in references]
    common = [_longest_common_subsequence(guess, truth) for truth in truths]
    if not any(common):
        return 0.0
    precision = max(common) / len(guess)
    recall = max(count / max(1, len(truth)) for count, truth in zip(common, truths, strict=True))
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def cider(predictions: list[str], references: list[list[str]]) -> float:
    """CIDEr-D, with document frequencies from these references. It has no meaning for one sample."""
    pairs = _word_pairs(predictions, references)
    total = 0.0
    for size in _GRAM_SIZES:
        documents: Counter[Gram] = Counter()
        for _, truths in pairs:
            documents.update({gram for truth in truths for gram in _grams(truth, size)})
        for guess, truths in pairs:
            ours = _tf_idf(_grams(guess, size), documents, len(pairs))
            for truth in truths:
                theirs = _tf_idf(_grams(truth, size), documents, len(pairs))
                overlap = sum(min(value, theirs.get(gram, 0)) * theirs.get(gram, 0) for gram, value in ours.items())
                norms = math.hypot(*ours.values()) * math.hypot(*theirs.values())
                length_penalty = math.exp(-((len(guess) - len(truth)) ** 2) / (2 * _CIDER_SIGMA**2))
                total += overlap / (norms or 1) * length_penalty / len(truths)
    return 10 * total / len(_GRAM_SIZES) / len(pairs)


def _word_pairs(predictions: list[str], references: list[list[str]]) -> list[tuple[Words, list[Words]]]:
    return [
        (split_words(prediction), [split_words(text) for text in texts])
        for prediction, texts in zip(predictions, references, strict=True)
    ]


def _grams(words: Words, size: int) -> Counter[Gram]:
    return Counter(tuple(words[start : start + size]) for start in range(len(words) - size + 1))


def _closest_length(guess: Words, truths: list[Words]) -> int:
    """The shorter one wins a tie."""
    return min(sorted(map(len, truths)), key=lambda length: abs(length - len(guess)))


def _tf_idf(grams: Counter[Gram], documents: Counter[Gram], samples: int) -> dict[Gram, float]:
    return {gram: count * math.log(samples / max(1, documents[gram])) for gram, count in grams.items()}


def _longest_common_subsequence(first: Words, second: Words) -> int:
    row = [0] * (len(second) + 1)
    for word in first:
        above, row = row, [0]
        for index, other in enumerate(second):
            row.append(above[index] + 1 if word == other else max(row[index], above[index + 1]))
    return row[-1]
