"""Where a batch's tokens stand, worked out on the host.

An example is a tree: a prompt, then its answers (`host["branches"]`), each of which continues the prompt and sees no
other answer. An ordinary sample has no branches, and counts as one answer.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..task import Batch
from .inputs import Inputs

IGNORED = -100  # the label of a token that is not trained
SHORTEST_OPENING = 8  # fewer common tokens than this are not worth sharing


class Tree(NamedTuple):
    """One example's places in the batch's flat `input_ids`."""

    prompt: range
    branches: list[range]


class Targets(NamedTuple):
    """The batch's N labelled tokens, in order. Each field is (N,) and on the host."""

    labels: torch.Tensor
    predictors: torch.Tensor  # the place of the hidden state that predicts it
    examples: torch.Tensor  # the number of its example
    answers: torch.Tensor  # the number of its answer, counted through the whole batch


class SeparateRows(NamedTuple):
    """The batch with a whole sequence, prompt included, for each answer."""

    tokens: torch.Tensor  # for each of their tokens, its place in the batch
    places: torch.Tensor  # for each token of the batch, the place of its first copy
    lengths: list[int]
    examples: list[int]  # the example of each row


class SharedRow(NamedTuple):
    """The batch as one row in which nothing shared stands twice. It is cut into segments, which form trees."""

    tokens: torch.Tensor  # for each of its tokens, the place in the batch
    places: torch.Tensor  # for each token of the batch, its place in the row
    lengths: list[int]  # what is left of each example
    shifts: torch.Tensor  # a token's true position, less the one that it would have in a plain sample of that length
    segments: list[int]  # their lengths
    parents: list[int | None]  # the segment that each one continues


def branches_of(host: Inputs) -> list[list[int]]:
    return host.get("branches") or [[] for _ in host["lengths"]]


def count_answers(host: Inputs) -> int:
    return sum(max(1, len(branches)) for branches in branches_of(host))


def trees_of(host: Inputs) -> Iterator[Tree]:
    start = 0
    for length, branches in zip(host["lengths"], branches_of(host), strict=True):
        ends = list(itertools.accumulate(branches, initial=start + length - sum(branches)))
        yield Tree(range(start, ends[0]), [range(*pair) for pair in itertools.pairwise(ends)])
        start += length


def targets_of(host: Inputs) -> Targets:
    predictors = torch.arange(len(host["labels"])) - 1
    answer_lengths = []
    for tree in trees_of(host):
        for branch in tree.branches:
            predictors[branch.start] = tree.prompt[-1]
        own = [len(branch) for branch in tree.branches] or [0]
        answer_lengths += [len(tree.prompt) + own[0], *own[1:]]
    examples = torch.repeat_interleave(torch.tensor(host["lengths"]))
    answers = torch.repeat_interleave(torch.tensor(answer_lengths))
    labelled = (host["labels"] >= 0).nonzero()[:, 0]
    return Targets(host["labels"][labelled], predictors[labelled], examples[labelled], answers[labelled])


def separate_rows(host: Inputs) -> SeparateRows:
    tokens: list[int] = []
    places: list[int] = []
    lengths, examples = [], []
    for example, tree in enumerate(trees_of(host)):
        places += range(len(tokens), len(tokens) + len(tree.prompt))
        for branch in tree.branches or [range(0)]:
            tokens += tree.prompt
            places += range(len(tokens), len(tokens) + len(branch))
            tokens += branch
            lengths.append(len(tree.prompt) + len(branch))
            examples.append(example)
    return SeparateRows(torch.tensor(tokens), torch.tensor(places), lengths, examples)


def shared_row(host: Inputs, openings: list[tuple[int, ...]]) -> SharedRow:
    """`openings` holds, for each example, the first tokens that it has in common with others."""
    tokens: list[int] = []
    places: list[int] = []
    shifts: list[int] = []
    segments: list[range] = []
    parents: list[int | None] = []
    lengths = []

    def add_segment(span: range, parent: int | None, shift: int) -> int:
        segments.append(range(len(tokens), len(tokens) + len(span)))
        parents.append(parent)
        places.extend(segments[-1])
        tokens.extend(span)
        shifts.extend([shift] * len(span))
        return len(segments) - 1

    opening_segments: dict[tuple[int, ...], int] = {}
    for tree, opening in zip(trees_of(host), openings, strict=True):
        start, shift = len(tokens), 0
        if opening in opening_segments:
            places.extend(segments[opening_segments[opening]])
            shift = len(opening)
        elif opening:
            opening_segments[opening] = add_segment(tree.prompt[: len(opening)], None, 0)
        prompt = add_segment(tree.prompt[len(opening) :], opening_segments.get(opening), shift)
        for branch in tree.branches:
            add_segment(branch, prompt, shift)
            shift -= len(branch)
        lengths.append(len(tokens) - start)
    sizes = [len(segment) for segment in segments]
    return SharedRow(torch.tensor(tokens), torch.tensor(places), lengths, torch.tensor(shifts), sizes, parents)


def common_openings(host: Inputs, is_media: torch.Tensor) -> list[tuple[int, ...]]:
    """For each example, the text before its media that others also start with: a system message or a tool list."""
    ids, media = host["input_ids"].tolist(), is_media.tolist()
    texts = []
    for tree in trees_of(host):
        last = tree.prompt[-1]  # an example keeps at least one token of its own
        end = next((place for place in tree.prompt if media[place]), last)
        texts.append(tuple(ids[tree.prompt.start : end]))
    groups = defaultdict(list)
    for text in texts:
        groups[text[:SHORTEST_OPENING]].append(text)
    common = {
        start: _common_start(group)
        for start, group in groups.items()
        if len(group) > 1 and len(start) == SHORTEST_OPENING
    }
    return [common.get(text[:SHORTEST_OPENING], ()) for text in texts]


def _common_start(texts: list[tuple[int, ...]]) -> tuple[int, ...]:
    columns = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    return tuple(column[0] for column in columns)


def with_answers(batch: Batch, groups: list[list[list[int]]], trained: list[list[bool]] | None = None) -> Batch:
    """A batch of prompts with these answers as its branches, and their counts. By default all of them are trained."""
    host = batch["host"]
    ids: list[int] = []
    labels: list[int] = []
    counts: dict[str, list[int]] = {"tokens": [], "targets": [], "answers": []}
    for index, (prompt, group) in enumerate(zip(host["input_ids"].split(host["lengths"]), groups, strict=True)):
        own_labels = [IGNORED] * len(prompt)
        for number, answer in enumerate(group):
            own_labels += answer if trained is None or trained[index][number] else [IGNORED] * len(answer)
        ids += itertools.chain(prompt.tolist(), *group)
        labels += own_labels
        counts["tokens"].append(len(own_labels))
        counts["targets"].append(len(own_labels) - own_labels.count(IGNORED))
        counts["answers"].append(len(group))
    branches = [[len(answer) for answer in group] for group in groups]
    tree = {"input_ids": torch.tensor(ids), "labels": torch.tensor(labels), "branches": branches}
    return batch | {"host": host | tree | {"lengths": counts["tokens"]}, "counts": batch["counts"] | counts}
