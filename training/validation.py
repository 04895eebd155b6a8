"""One pass over the validation set: each sample once, and the same batches on any number of processes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import torch
from tqdm import tqdm

from .errors import RunError
from .parallel import Parallel
from .protocols import Stream, to_device
from .settings import RunConfig
from .tally import Tally

_MOST_DRAWN = 64  # later samples lose their pictures, which would fill the main rank's memory


def validate(
    parallel: Parallel, stream: Stream, config: RunConfig, interrupted: Callable[[], int] = lambda: 0
) -> tuple[dict[str, float], list[Any]]:
    """The `val/` figures on all ranks, and the model's records on the main one. Both are empty after a stop."""
    model, ranks = parallel.model, parallel.ranks
    batches = stream.validation(config.eval.batch_size or config.train.micro_batch_size, config.eval.max_samples)
    tally, records = Tally(), []
    samples = skipped = 0
    model.eval()
    parallel.share_buffers()
    bar = tqdm(desc="validating", unit=" samples", leave=False, disable=None if ranks.is_main else True)
    with bar, closing(batches), torch.no_grad(), parallel.autocast(), _uncompiled(config):
        while True:
            batch = next(batches, None)
            status = None if batch is None else (len(batch["keys"]), batch["skipped"])
            turn, stops = zip(*ranks.gather((status, interrupted())), strict=True)
            if any(stops) or not any(turn):
                break
            sizes = [size for size, _ in (entry or (0, 0) for entry in turn)]
            first = samples + sum(sizes[: ranks.rank])
            generate = samples < config.eval.generate_samples
            samples += sum(sizes)
            skipped += sum(entry[1] for entry in turn if entry)
            counts = sizes[ranks.rank] > 0
            if parallel.sharded and any(sizes) and not all(sizes):
                # Every rank must take part in gathering the weights, so an idle one repeats another's batch.
                donor = next(rank for rank, size in enumerate(sizes) if size)
                spare = ranks.gather(batch if ranks.rank == donor else None)[donor]
                batch = batch if counts else spare
            if batch is None or not batch["keys"]:
                continue
            terms, record = model.evaluate(to_device(batch, ranks.device), generate)
            bar.update(sum(sizes))
            if counts:
                tally.add(terms, batch)
                record["shown"] = max(0, min(len(batch["keys"]), config.eval.generate_samples - first))
                if first >= _MOST_DRAWN:
                    record.pop("pictures", None)
                records.append((first, record))
    parallel.reshard()
    model.train()
    if any(stops):
        return {}, []
    if not samples:
        raise RunError(f"validation has no usable sample ({skipped} were skipped): check data.val, or set data.val=[]")
    values = tally.means(ranks) | {"samples": samples, "skipped": skipped}
    ordered = [
        record
        for _, record in sorted((item for share in ranks.collect(records) for item in share), key=lambda item: item[0])
    ]
    values |= ranks.on_main(lambda: model.summarize(ordered))
    return {f"val/{name}": value for name, value in values.items()}, ordered


def _uncompiled(config: Any) -> AbstractContextManager[Any]:
    """Generation would compile each layer anew for its cache, and use up the recompilations that training needs."""
    compiled = getattr(getattr(config, "model", None), "compile", False)
    return torch.compiler.set_stance("force_eager") if compiled else nullcontext()
