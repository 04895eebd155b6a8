"""Scores of short answers, as the benchmarks that use them define them."""

import math
import re
import string

from rapidfuzz.distance import Levenshtein

_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {"none": "0"} | {word: str(number) for number, word in enumerate(_NUMBER_WORDS)}
_AGREEING = 3  # people who must have given an answer for it to count in full


def exact_match(prediction: str, references: list[str]) -> float:
    """Equal to any reference, apart from letter case, white space and a final full stop."""
    return float(_plain(prediction) in [_plain(reference) for reference in references])


def vqa_accuracy(prediction: str, references: list[str]) -> float:
    """VQAv2's consensus: min(1, matches / 3), averaged over leaving each reference out.

    Three references or fewer could never give 1 that way, so there any match counts in full.
    """
    matches = [_vqa_words(reference) == _vqa_words(prediction) for reference in references]
    if len(matches) <= _AGREEING:
        return float(any(matches))
    return sum(min(1, (sum(matches) - left_out) / _AGREEING) for left_out in matches) / len(matches)


def anls(prediction: str, references: list[str]) -> float:
    """DocVQA's normalised Levenshtein similarity to the closest reference. Under 0.5 counts as 0."""
    guess = prediction.strip().lower()
    best = max((Levenshtein.normalized_similarity(guess, text.strip().lower()) for text in references), default=0.0)
    return best if best >= 0.5 else 0.0


def relaxed_accuracy(prediction: str, references: list[str]) -> float:
    """ChartQA's rule: a number within 5% of a reference, or the same text in any letter case."""
    guess = _number(prediction)
    for reference in references:
        target = _number(reference)
        if guess is None or target is None:
            right = prediction.strip().lower() == reference.strip().lower()
        else:
            right = abs(guess - target) <= 0.05 * abs(target) * (1 + 1e-9)  # exactly 5% may round either way
        if right:
            return 1.0
    return 0.0


def choice_accuracy(prediction: str, references: list[str], choices: dict[str, str] | None = None) -> float:
    """Whether the prediction picks a reference's option. Without `choices`, only letters can name one."""
    options = choices or dict.fromkeys(string.ascii_uppercase, "")
    right = {_option(reference, options) for reference in references} - {None}
    return float(_option(prediction, options) in right) if right else exact_match(prediction, references)


def _option(answer: str, options: dict[str, str]) -> str | None:
    """The one option that an answer names: by its letter, or else by its text."""
    bare = answer.strip(string.whitespace + "()[]*.:")
    if bare in options:
        return bare
    texts = {letter: _plain(text) for letter, text in options.items() if text.strip()}
    if whole := [letter for letter, text in texts.items() if text == _plain(answer)]:
        return whole[0]
    if bare.upper() in options:
        return bare.upper()
    if (leading := re.match(r"\W*([A-Z])[.):]\s", answer)) and leading[1] in options:  # "B. vitamin C"
        return leading[1]
    # "A" that opens a sentence and "I" are words when another word follows, except in "A is right".
    without_words = re.sub(r"((^|[.!?]\s+)A|\bI)(?= (?!(is|or|and)\b)[a-z])", " ", answer)
    letters = set(re.findall(r"(?<![\w'-])[A-Z](?![\w'-])", without_words)) & set(options)
    if letters:
        return letters.pop() if len(letters) == 1 else None
    found = {
        letter: text for letter, text in texts.items() if re.search(rf"(?<!\w){re.escape(text)}(?!\w)", answer.lower())
    }
    # "dark red" also holds "red".
    named = [
        letter for letter, text in found.items() if not any(text != other and text in other for other in found.values())
    ]
    return named[0] if len(named) == 1 else None


def _plain(text: str) -> str:
    return " ".join(text.lower().split()).removesuffix(".")


def _vqa_words(text: str) -> list[str]:
    text = re.sub(r"(?<=\d),(?=\d)|\.(?!\d)|['’]", "", text.lower())  # 1,000 is one word, and so is don't
    words = re.findall(r"[\w.]+", text)
    return [_DIGITS.get(word, word) for word in words if word not in ("a", "an", "the")]


def _number(text: str) -> float | None:
    text = text.strip()
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return value if math.isfinite(value) else None
