"""Chooses the targets of masked language modelling, by token or by whole word."""

import random
from collections.abc import Sequence

IGNORED = -100


def mask_tokens(
    ids: Sequence[int], words: Sequence[int], rate: float, whole_words: bool,
    mask_id: int, ordinary_ids: Sequence[int], rng: random.Random,
) -> tuple[list[int], list[int]]:  # fmt: skip
    """The masked ids and the labels. `words` numbers each token's word, and is -1 where nothing may be masked.

    Of the chosen units, 80% become the mask token, 10% random tokens, and 10% stay. At least one is chosen.
    """
    grouped: dict[int, list[int]] = {}
    for position, word in enumerate(words):
        if word >= 0:
            grouped.setdefault(word if whole_words else position, []).append(position)
    # Rounding the expected number at random keeps the rate, and forces a target far less often than a coin for each
    # would.
    wanted = min(len(grouped), max(1, int(rate * len(grouped) + rng.random())))
    masked, labels = list(ids), [IGNORED] * len(ids)
    for positions in rng.sample(list(grouped.values()), wanted):
        roll = rng.random()
        for position in positions:
            labels[position] = ids[position]
            if roll < 0.9:
                masked[position] = mask_id if roll < 0.8 else rng.choice(ordinary_ids)
    return masked, labels
