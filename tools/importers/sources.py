"""Anything that training can open as a source: files of rows, shards, tables and folders, with all their splits."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from data.sample import Sample
from data.settings import DataConfig, SourceConfig
from data.sources import open_sources
from data.sources.annotations import JSON_SUFFIXES
from data.sources.base import Source
from data.sources.paths import has_suffix
from data.sources.splits import ALL, SPLITS, MissingSplit

from .item import Item, Options
from .rows import read_rows, source_config, with_flag_names


def read_source(path: Path, options: Options) -> Iterator[Item]:
    with with_flag_names(), _each_warning_once():
        sources = _splits_of(path, options) if path.is_dir() else []
        sources = sources or [_open(path, options, None)]
    config = source_config(path, options, list(itertools.islice(sources[0], 50 if options.media_column else 0)))

    def samples() -> Iterator[Sample]:
        return (dataclasses.replace(sample, config=config) for source in sources for sample in source)

    # A JSON file that only names pictures more likely has its captions in a field that was not recognised.
    return read_rows(path, samples, options, bare=not has_suffix(path.name, JSON_SUFFIXES))


def _splits_of(folder: Path, options: Options) -> list[Source]:
    """A source for each split, named after it."""
    sources = []
    for split in SPLITS:
        with contextlib.suppress(MissingSplit):
            sources.append(_open(folder, options, split))
    total = _open(folder, options, ALL).size if sources else None
    if total and (others := total - sum(source.size or 0 for source in sources)):
        print(f"samples outside the train, val and test splits, which are left out: {others}")
    return sources


@contextlib.contextmanager
def _each_warning_once() -> Iterator[None]:
    """Every split of a folder would report the same files that are passed over."""
    log, said = logging.getLogger("triptych"), set()

    def is_new(record: logging.LogRecord) -> bool:
        was_said = record.getMessage() in said
        said.add(record.getMessage())
        return not was_said

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def _open(path: Path, options: Options, split: str | None) -> Source:
    config = SourceConfig(str(path), name=split or path.name, split=split, config=options.config)
    return open_sources([config], "train", DataConfig())[0]
