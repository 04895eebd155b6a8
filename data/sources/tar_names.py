"""Tells dots in file names from dots in WebDataset suffixes.

A key ends at its first dot, so `shot 10.15.01.jpg` and `shot 10.15.02.jpg` look like two members of the sample
`shot 10`, just as `7.left.jpg` and `7.right.jpg` are two of the sample `7`. The captions show the difference.
"""

import itertools
from collections.abc import Iterable

from ..sample import IMAGE_TYPES, VIDEO_TYPES

_MEDIA = frozenset(IMAGE_TYPES + VIDEO_TYPES)


def separate_samples(suffixes: Iterable[str]) -> list[list[str]] | None:
    """The suffixes of neighbouring members with one key, grouped by sample. None if the key is right as it is.

    They are separate samples when each name before a last dot has one medium, and brings the same files with it.
    """
    suffixes = list(suffixes)
    if not any("." in suffix for suffix in suffixes):
        return None
    groups = [list(group) for _, group in itertools.groupby(suffixes, stem_of)]
    if len(groups) != len({stem_of(suffix) for suffix in suffixes}):
        return None
    companions, dotted_name_has_some = set(), False
    for group in groups:
        types = [suffix.rpartition(".")[2].lower() for suffix in group]
        others = frozenset(types) - _MEDIA
        if len(types) - len(others) != 1:
            return None
        if others:
            companions.add(others)
            dotted_name_has_some |= "." in group[0]
    return groups if dotted_name_has_some and len(companions) == 1 else None


def stem_of(suffix: str) -> str:
    """The part of a suffix that may belong to the file's name: `15.01` of `15.01.jpg`."""
    return suffix.rpartition(".")[0]
