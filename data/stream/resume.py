"""From a checkpoint's state to open sources and the lanes' cursors."""

import dataclasses
import logging
from typing import Any

from ..errors import DataError
from ..settings import DataConfig
from ..sources import open_sources
from ..sources.base import Source
from ..sources.cache import Cache
from . import changes, format1
from .lane import Cursor
from .order import Order, are_concatenated

log = logging.getLogger("triptych")
FORMAT = 2
State = dict[str, Any]


def in_current_format(state: State, batch_size: int) -> State:
    version = state.get("format", 1)
    if version > FORMAT:
        raise DataError(f"the checkpoint's data position has format {version}, of a later release: upgrade Triptych")
    return format1.upgrade(state, batch_size) if version == 1 else state


def open_role(role: str, config: DataConfig, cache: Cache, state: State | None) -> list[Source]:
    """The sources of `data.train` or `data.val`, with what the first launch fixed about them."""
    configs = getattr(config, role)
    stored = state["sources"][role] if state else []
    revisions = [stored[index]["revision"] if index < len(stored) else None for index in range(len(configs))]
    sources = open_sources(configs, role, config, revisions, cache)
    for source, identity in zip(sources, stored, strict=False):
        changes.match_counts(source, identity)
        source.name = source.config.name or identity.get("name", source.name)  # a moved folder keeps its metrics
    for source in sources:
        source.identity = changes.identity_of(source, cache)
    return sources


def position(
    state: State, train: list[Source], val: list[Source], config: DataConfig
) -> tuple[Order, dict[str, Cursor]]:
    """Refuses data that changed. Where the config accepts a change, the cursors that it spoilt start a new pass."""
    order, cursors, stored = Order(**state["order"]), state["cursors"], state["sources"]
    for source, identity in zip(val, stored["val"], strict=False):
        if changes.has_changed(source, identity, "val", config.accept_changed):
            log.warning("val source %s changed, so its figures cannot be compared with earlier ones", source.name)
    spoilt = []
    for number, (source, identity) in enumerate(zip(train, stored["train"], strict=False)):
        if changes.has_changed(source, identity, "train", config.accept_changed):
            keeps_place = source.seekable and identity.get("seekable", True) and source.size == identity["size"]
            outcome = "reading goes on at the same row numbers" if keeps_place else "a new pass begins"
            log.warning("train source %s changed: %s", source.name, outcome)
            spoilt += [] if keeps_place else [number]
    if spoilt:
        numbers = list(range(len(train))) if are_concatenated(train) else spoilt
        cursors = changes.begin_new_pass(cursors, state["lanes"], len(train), numbers)
        order = dataclasses.replace(order, whole_passes=False)
    return order, cursors
