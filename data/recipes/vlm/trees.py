"""Joins sequences that start alike into a tree: their shared prefix once, and then the rest of each as a branch."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ..masking import IGNORED
from .sequences import Sequence


@dataclass
class Tree:
    sequences: list[Sequence]
    prefix: int  # the tokens that they share. It ends before the first label of any

    def flat(self) -> tuple[list[int], list[int], list[int]]:
        """The ids, the labels, and the length of each branch. A single sequence has no branches."""
        first = self.sequences[0]
        if len(self.sequences) == 1:
            return first.ids, first.labels, []
        ids, labels = first.ids[: self.prefix], [IGNORED] * self.prefix
        for sequence in self.sequences:
            ids += sequence.ids[self.prefix :]
            labels += sequence.labels[self.prefix :]
        return ids, labels, [len(sequence.ids) - self.prefix for sequence in self.sequences]

    def add(self, sequence: Sequence, media_ids: Collection[int], most: int) -> bool:
        """Take the sequence in, unless its media lie outside the shared prefix or the tree would pass `most` tokens."""
        first = self.sequences[0]
        if sequence.pixels is not first.pixels:
            return False
        prefix = _common_length(first.ids[: self.prefix], sequence.ids[: sequence.first_label])
        if not prefix or any(token in media_ids for token in sequence.ids[prefix:]):
            return False
        if prefix + sum(len(each.ids) - prefix for each in (*self.sequences, sequence)) > most:
            return False
        self.sequences.append(sequence)
        self.prefix = prefix
        return True


def grow_trees(sequences: list[Sequence], media_ids: Collection[int], most: int) -> list[Tree]:
    """In order, and as few as `Tree.add` allows."""
    trees: list[Tree] = []
    for sequence in sequences:
        if not (trees and trees[-1].add(sequence, media_ids, most)):
            trees.append(Tree([sequence], sequence.first_label))
    return trees


def _common_length(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return int(np.argmax(np.not_equal(first[:length], second[:length])))
