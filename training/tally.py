"""Adds loss terms up over batches and ranks, in all and for each source."""

from collections import defaultdict
from typing import Any

from .protocols import Batch, Term
from .ranks import Ranks


class Tally:
    """Adding reads nothing from the device; `means` does."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, Any, Any, float, list[int], list[str]]] = []

    def add(self, terms: dict[str, Term], batch: Batch) -> None:
        for name, term in terms.items():
            each = None if term.per_sample is None else term.per_sample.detach()
            weight = term.weight if term.in_total else 0.0
            self._entries.append((name, term.sum.detach(), each, weight, batch["counts"][term.per], batch["sources"]))

    def means(self, ranks: Ranks) -> dict[str, float]:
        """`loss` (weighted), `loss/TERM` (unweighted) and `source/NAME/loss`. All ranks call this."""
        entries: list[Any] = [
            (name, float(total), None if each is None else each.tolist(), *rest)
            for name, total, each, *rest in self._entries
        ]
        sums: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
        weights = {}
        for name, total, each, weight, counts, sources in (entry for share in ranks.gather(entries) for entry in share):
            weights[name] = weight
            rows = [("", total, sum(counts)), *(zip(sources, each, counts, strict=True) if each else ())]
            for source, value, count in rows:
                sums[name, source][0] += value
                sums[name, source][1] += count
        values: dict[str, float] = defaultdict(float, loss=0.0)
        for (name, source), (total, count) in sums.items():
            mean = total / max(count, 1)
            values[f"source/{source}/loss" if source else "loss"] += weights[name] * mean
            if not source:
                values[f"loss/{name}"] = mean
        return dict(values)
