"""Runs generators in DataLoader workers, in strict rotation, and cleans up after them."""

import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..errors import DataError


def in_workers(
    produce: Callable[[int, int], Iterator[Any]], workers: int, prefetch: int = 2, pin_memory: bool = False
) -> Generator[Any, None, None]:
    """Items from `produce(worker, workers)`, one from each worker in turn. With 0 workers it runs here."""
    if not workers:
        yield from produce(0, 1)
        return
    others = set(multiprocessing.active_children())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader = DataLoader(
            _Producer(produce), batch_size=None, num_workers=workers, prefetch_factor=prefetch, pin_memory=pin_memory,
            collate_fn=_unchanged, worker_init_fn=_prepare_worker, generator=torch.Generator(),
        )  # fmt: skip
        # Workers start with both signals blocked, so none can arrive before they are set to be ignored.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            items = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    ours = set(multiprocessing.active_children()) - others
    try:
        for item in items:
            if isinstance(item, DataError):
                raise item
            yield item
    finally:
        items._shutdown_workers()  # type: ignore[attr-defined]
        for process in ours:  # one that is stuck in a read ignores the polite request
            process.kill()


class _Producer(IterableDataset[Any]):
    def __init__(self, produce: Callable[[int, int], Iterator[Any]]) -> None:
        self.produce = produce

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        assert info is not None
        try:
            yield from self.produce(info.id, info.num_workers)
        except DataError as error:
            yield error  # raised here, it would arrive buried in a traceback


def _unchanged(item: Any) -> Any:
    return item


def _prepare_worker(_: int) -> None:
    # Ctrl-C and a scheduler's SIGTERM reach every process, and the trainer needs its data until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
