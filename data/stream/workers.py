"""The processes of one rank's loader. Workers run generators, in strict rotation. Helpers decode for a worker."""

import math
import multiprocessing
import os
import pickle
import signal
import threading
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..errors import DataError

_work: Callable[..., Any]  # in a helper: what it was started to do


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


def divide_workers(asked: int, lanes: int, most_reading: int) -> tuple[int, int]:
    """How many workers read a rank's lanes, and how many helpers decode for each: `asked` decoders, or one more.

    Workers must own equal numbers of whole lanes, or their rotation would reorder the stream.
    """
    for workers in range(min(asked, lanes, most_reading), 0, -1):
        helpers = math.ceil(asked / workers)
        if lanes % workers == 0 and workers * helpers <= asked + 1:
            return workers, 0 if helpers == 1 else helpers
    return 0, 0


class Helpers:
    """Calls one function in `count` processes of a worker's own. With none, a call waits until its result is wanted."""

    def __init__(self, work: Callable[..., Any], count: int) -> None:
        self.work, self.count = work, count
        self._pool: ProcessPoolExecutor | None = None
        if count:
            # A DataLoader's workers are daemons, which may have no children. Ours end when their parent does.
            multiprocessing.current_process().daemon = False
            self._pool = ProcessPoolExecutor(count, initializer=_prepare_helper, initargs=(work,))
            self._pool.submit(os.getpid).result()  # forks them now, before this process has files open

    def submit(self, *arguments: Any) -> Callable[[], Any]:
        """Returns a function that waits for the result."""
        if self._pool is None:
            return partial(self.work, *arguments)
        future = self._pool.submit(_do_work, *arguments)
        return lambda: pickle.loads(future.result())

    def close(self) -> None:
        if self._pool is not None:
            for helper in multiprocessing.active_children():
                helper.kill()
            self._pool.shutdown(cancel_futures=True)


def _prepare_helper(work: Callable[..., Any]) -> None:
    global _work
    _work = work
    torch.set_num_threads(1)
    _prepare_worker(0)


def _do_work(*arguments: Any) -> bytes:
    # The pool's own pickler would put each tensor in shared memory, behind a file descriptor.
    return pickle.dumps(_work(*arguments), pickle.HIGHEST_PROTOCOL)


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
