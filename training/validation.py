"""One pass over the validation set: each sample once, and the same batches on any number of processes."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from .errors import RunError
from .memory import explaining_out_of_memory
from .parallel import Parallel
from .protocols import Batch, Stream, seed_torch, to_device
from .settings import RunConfig
from .tally import Tally

_MOST_DRAWN = 64  # later samples lose their pictures, which would fill the main rank's memory


class _Status(NamedTuple):
    """What a rank tells the others of its next batch."""

    sources: list[str]  # of each usable sample
    skipped: int
    finished: bool


class _Place(NamedTuple):
    """Where a batch stands in the pass."""

    samples_before: int
    chosen_before: int
    chosen: list[int]  # its samples that get a generated answer and a place in `samples/`


class _Progress:
    """Follows the pass in order, alike on all ranks. The sources share `eval.generate_samples` equally."""

    def __init__(self, generate_samples: int, sources: int) -> None:
        self.share = math.ceil(generate_samples / max(sources, 1))
        self.seen: Counter[str] = Counter()
        self.chosen = self.skipped = 0

    def advance(self, status: _Status) -> _Place:
        place = _Place(self.seen.total(), self.chosen, [])
        for index, source in enumerate(status.sources):
            self.seen[source] += 1
            if self.seen[source] <= self.share:
                place.chosen.append(index)
        self.chosen += len(place.chosen)
        self.skipped += status.skipped
        return place


def validate(
    parallel: Parallel,
    stream: Stream,
    config: RunConfig,
    next_batch: Callable[[Iterator[Batch]], Batch | None] = lambda batches: next(batches, None),
) -> tuple[dict[str, float], list[Any]]:
    """The `val/` figures on all ranks, and the model's records on the main one."""
    model, ranks = parallel.model, parallel.ranks
    batches = stream.validation(config.eval.batch_size or config.train.micro_batch_size, config.eval.max_samples)
    progress = _Progress(config.eval.generate_samples, len({source.name for source in stream.validation_sources}))
    tally, records = Tally(), {}
    bar = tqdm(desc="validating", unit=" samples", leave=False, disable=None if ranks.is_main else True)
    with bar, closing(batches), _evaluating(parallel), _uncompiled(config):
        while True:
            batch = next_batch(batches)
            statuses = ranks.gather(_status(batch))
            if all(status.finished for status in statuses):
                break
            places = [progress.advance(status) for status in statuses]
            if parallel.sharded:
                batch = _own_or_borrowed(batch, statuses, parallel)
            if batch is None or not batch["keys"]:
                continue
            # The batch's own samples seed it, so a model that samples scores the same on whichever rank.
            seed_torch(config.seed, "validation", batch["sources"], batch["keys"])
            generate = any(place.chosen for place in places)
            with explaining_out_of_memory("in validation", config, None, batch):
                batch = parallel.before_step(batch)
                terms, record = model.evaluate(to_device(batch, ranks.device), generate)
            bar.update(sum(len(status.sources) for status in statuses))
            if statuses[ranks.rank].sources:
                tally.add(terms, batch)
                records[places[ranks.rank].samples_before] = _marked(record, places[ranks.rank])
    if not progress.seen:
        raise RunError(
            f"validation has no usable sample ({progress.skipped} were skipped): check data.val, or set data.val=[]"
        )
    values = tally.means(ranks) | {"samples": progress.seen.total(), "skipped": progress.skipped}
    everyones = {first: record for share in ranks.collect(records) for first, record in share.items()}
    ordered = [everyones[first] for first in sorted(everyones)]
    values |= ranks.on_main(lambda: model.summarize(ordered))
    return {f"val/{name}": value for name, value in values.items()}, ordered


@contextmanager
def _evaluating(parallel: Parallel) -> Iterator[None]:
    parallel.model.eval()
    parallel.share_buffers()
    try:
        with torch.no_grad(), parallel.autocast():
            yield
    finally:
        parallel.reshard()
        parallel.model.train()


def _status(batch: Batch | None) -> _Status:
    if batch is None:
        return _Status([], 0, finished=True)
    return _Status(batch["sources"], batch["skipped"], finished=False)


def _own_or_borrowed(batch: Batch | None, statuses: list[_Status], parallel: Parallel) -> Batch | None:
    """Under FSDP2 every rank must take part in gathering the weights, so an idle one repeats another's batch."""
    ranks = parallel.ranks
    busy = [rank for rank, status in enumerate(statuses) if status.sources]
    if len(busy) in (0, ranks.size):
        return batch
    spare = ranks.gather(batch if ranks.rank == busy[0] else None)[busy[0]]
    return batch if ranks.rank in busy else spare


def _marked(record: dict[str, Any], place: _Place) -> dict[str, Any]:
    record = record | {"chosen": place.chosen, "shown": len(place.chosen)}
    if not place.chosen or place.chosen_before >= _MOST_DRAWN:
        record.pop("pictures", None)
    return record


def _uncompiled(config: Any) -> AbstractContextManager[Any]:
    """Generation would compile each layer anew for its cache, and use up the recompilations that training needs."""
    compiled = getattr(getattr(config, "model", None), "compile", False)
    return torch.compiler.set_stance("force_eager") if compiled else nullcontext()
