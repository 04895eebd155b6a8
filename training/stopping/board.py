"""Where each rank's watchdog posts what its process does. It uses the group's key-value store, and no collective."""

import json
import threading
from typing import Any, NamedTuple, Self

from ..ranks import Ranks


class Note(NamedTuple):
    tick: int  # changes as long as the process lives
    progress: int  # changes as long as it gets on
    doing: str
    where: str  # the innermost frame of its training thread, once that has waited for long
    in_fetch: bool
    stopping: bool  # it has had a signal


class Board:
    """A thread of its own talks to the store, which blocks if the process that hosts it is frozen."""

    def __init__(self, ranks: Ranks, note: Note, tick: float) -> None:
        self.ranks, self.tick = ranks, tick
        self._mine, self._read = note, False
        self._others: dict[int, Note] = {}
        self._last_heard: dict[int, tuple[int, int]] = {}  # for each rank: its tick, and ours when that was new
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._relay, name="board", daemon=True)

    def __enter__(self) -> Self:
        if self.ranks.size > 1:
            self._store: Any = self.ranks.host.get_group_store().clone()
            self._store.set(_key(self.ranks.rank), json.dumps(self._mine))
            self._others = dict(enumerate(self.ranks.gather(self._mine)))
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._thread.is_alive():
            self._thread.join(10)

    def exchange(self, mine: Note, read: bool) -> dict[int, Note]:
        """Each rank's latest note. Those of the others are only fetched while `read` is set."""
        self._mine, self._read = mine, read
        notes = self._others | {self.ranks.rank: mine}
        for rank, note in notes.items():
            if rank not in self._last_heard or self._last_heard[rank][0] != note.tick or not read:
                self._last_heard[rank] = (note.tick, mine.tick)
        return notes

    def silent_for(self, seconds: float) -> set[int]:
        """The ranks whose own watchdog has stood still for that long."""
        return {
            rank for rank, (_, heard) in self._last_heard.items() if (self._mine.tick - heard) * self.tick > seconds
        }

    def _relay(self) -> None:
        while not self._done.wait(self.tick):
            try:
                self._store.set(_key(self.ranks.rank), json.dumps(self._mine))
                if self._read:
                    posted = self._store.multi_get([_key(rank) for rank in range(self.ranks.size)])
                    self._others = {rank: Note(*json.loads(text)) for rank, text in enumerate(posted)}
            except RuntimeError:  # the store's host has gone, so the others fall silent
                return


def _key(rank: int) -> str:
    return f"watchdog/{rank}"
