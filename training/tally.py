"""Adds loss terms and metrics up over batches and ranks, in all and for each source."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from .errors import RunError
from .protocols import Batch, Term
from .ranks import Ranks

_TAKEN = ("loss", "step", "samples", "skipped")  # a metric is logged under its bare name


class _Entry(NamedTuple):
    """One term of one batch. `total` and `per_sample` are tensors until `means` reads them."""

    name: str
    total: Any
    per_sample: Any
    weight: float  # in the logged `loss`
    is_metric: bool
    counts: list[int]
    sources: list[str]

    def on_host(self) -> "_Entry":
        per_sample = None if self.per_sample is None else self.per_sample.tolist()
        return self._replace(total=float(self.total), per_sample=per_sample)


@dataclass
class _Mean:
    total: float = 0.0
    count: float = 0.0

    def add(self, total: float, count: float) -> None:
        self.total += total
        self.count += count

    def value(self) -> float:
        return self.total / max(self.count, 1)


class Tally:
    """Adding reads nothing from the device; `means` does."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def add(self, terms: dict[str, Term], batch: Batch) -> None:
        _check(terms, batch)
        for name, term in terms.items():
            per_sample = None if term.per_sample is None else term.per_sample.detach()
            weight = term.weight if term.in_total else 0.0
            counts = batch["counts"][term.per]
            self._entries.append(
                _Entry(name, term.sum.detach(), per_sample, weight, term.is_metric, counts, batch["sources"])
            )

    def means(self, ranks: Ranks) -> dict[str, float]:
        """`loss` (weighted), `loss/TERM` (unweighted), `source/NAME/loss` and each metric. All ranks call this."""
        entries = [entry for share in ranks.gather([mine.on_host() for mine in self._entries]) for entry in share]
        terms = {entry.name: entry for entry in entries}
        overall: dict[str, _Mean] = defaultdict(_Mean)
        by_source: dict[tuple[str, str], _Mean] = defaultdict(_Mean)
        for entry in entries:
            overall[entry.name].add(entry.total, sum(entry.counts))
            if entry.per_sample and not entry.is_metric:
                for source, value, count in zip(entry.sources, entry.per_sample, entry.counts, strict=True):
                    by_source[entry.name, source].add(value, count)

        values: dict[str, float] = defaultdict(float, loss=0.0)
        for name, mean in overall.items():
            if not terms[name].is_metric:
                values["loss"] += terms[name].weight * mean.value()
                values[f"loss/{name}"] = mean.value()
            elif mean.count:
                values[name] = mean.value()
        for (name, source), mean in by_source.items():
            values[f"source/{source}/loss"] += terms[name].weight * mean.value()
        return dict(values)


def _check(terms: Any, batch: Batch) -> None:
    """The mistakes of a new task, by name."""
    if not isinstance(terms, dict) or not all(hasattr(term, "per") for term in terms.values()):
        raise RunError("a task's forward must return a dict of Terms, such as {'mine': Term.of_samples(losses)}")
    for name, term in terms.items():
        if term.per not in batch["counts"]:
            raise RunError(
                f"the term {name!r} is a mean over {term.per!r}, which the batch does not count. Use one of "
                f"{', '.join(batch['counts'])}, or add a number a sample to `counts` in the recipe or before_step"
            )
        if term.sum.numel() != 1:
            raise RunError(f"the term {name!r} has a sum of shape {tuple(term.sum.shape)}: use Term.of_samples")
        if term.is_metric and name in _TAKEN:
            raise RunError(f"the metric {name!r} needs another name: the loop logs {', '.join(_TAKEN)} itself")
