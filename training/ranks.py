"""The processes of a run, and how they agree on small things without waiting for the GPU."""

import copy
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from .errors import RunError
from .run.launcher import refuse_lost_processes, runs_on_cpu, under_launcher

T = TypeVar("T")
_LAUNCHER = os.getppid()


class Ranks:
    """Joins the process group. Host-side values travel over a gloo group of their own."""

    def __init__(self) -> None:
        # Without cpu=True, two processes on a machine with no GPU would each be rank 0 of 1.
        on_cpu = runs_on_cpu()
        self._state = PartialState(cpu=on_cpu)
        self.rank: int = self._state.process_index
        self.size: int = self._state.num_processes
        self.device: torch.device = torch.device("cpu") if on_cpu else self._state.device
        self.is_main = self.rank == 0
        refuse_lost_processes(self.size)
        self.host = self._new_group()

    def for_another_thread(self) -> "Ranks":
        """The same processes in another group, since a group's calls must come in one order. All ranks call this."""
        twin = copy.copy(self)
        twin.host = self._new_group()
        return twin

    def _new_group(self) -> Any:
        # The long timeout covers a download or an index that one process makes while the others wait.
        return dist.new_group(backend="gloo", timeout=timedelta(hours=3)) if self.size > 1 else None

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with explaining_lost_contact():
            dist.all_gather_object(values, value, group=self.host)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value on the main rank, and an empty list elsewhere."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_main else []
        with explaining_lost_contact():
            dist.gather_object(value, values or None, dst=0, group=self.host)
        return values

    def sum(self, values: list[float]) -> list[float]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        with explaining_lost_contact():
            dist.all_reduce(tensor, group=self.host)
        return tensor.tolist()

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on the main rank. All ranks get its result, or its RunError or OSError."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = action()
            except (RunError, OSError) as error:
                outcome = RunError(str(error))
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, RunError):
            raise outcome
        return outcome

    @contextmanager
    def one_per_node_first(self) -> Iterator[None]:
        """One process a node goes first and fills the caches; the others follow."""
        if not self._state.is_local_main_process:
            self._wait_for_leaders()
            yield
            return
        try:
            yield
        except Exception as error:
            if getattr(error, "user_facing", False):
                self.gather(str(error))  # the others are waiting, and would only see a broken connection
            raise
        self._wait_for_leaders()

    def _wait_for_leaders(self) -> None:
        if messages := [message for message in self.gather(None) if message]:
            raise RunError(messages[0])

    def close(self) -> None:
        if self.size > 1 and dist.is_initialized():
            self.gather(None)
            dist.destroy_process_group()


@contextmanager
def explaining_lost_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo/transport" not in str(error):
            raise
        raise RunError(
            f"lost contact with another process, which failed or was killed: see its output. gloo says: {error}"
        ) from None


class StopRequest:
    """Turns SIGTERM, Ctrl-C and the death of the launcher into a flag. A third signal kills at once."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        self._received.append(number)
        if len(self._received) == 2:
            signal.signal(number, signal.SIG_DFL)

    def signal_number(self) -> int:
        """The first signal that this process got, or 0."""
        if self._received:
            return self._received[0]
        # A launcher does not always pass a signal on, and its orphans would keep the run folder locked.
        return int(signal.SIGTERM) if under_launcher() and os.getppid() != _LAUNCHER else 0
