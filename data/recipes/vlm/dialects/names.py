"""Finds fields by the words of their names, so that `question`, `questionText` and `user_question` are alike."""

import functools

from ....row import Row, words_of


def ranked(row: Row, words: tuple[str, ...], extras: frozenset[str]) -> list[str]:
    """The fields that are named by one of `words`, best first."""
    ranks = {name: rank for name in row if (rank := _rank(row.spelled(name), words, extras)) is not None}
    return sorted(ranks, key=ranks.__getitem__)


@functools.lru_cache(maxsize=4096)
def _rank(name: str, words: tuple[str, ...], extras: frozenset[str]) -> tuple[int, int] | None:
    own = words_of(name)
    return next(((index, len(own)) for index, word in enumerate(words) if word in own and own <= extras | {word}), None)
