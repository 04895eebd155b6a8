"""The small text files of a run folder."""

import itertools
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import RunError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full or read-only disk into one message."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers have errors of their own, which quote the system's.
        if not isinstance(error, OSError) and "(os error " not in str(error):
            raise
        raise RunError(
            f"could not write {path}: {error}. The checkpoints are untouched: make room on that disk, or make it "
            "writable, and run the same command again"
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary path, which takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            yield partial
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def unused_path(folder: Path, stem: str, suffix: str = "") -> Path:
    """The first of `stem1`, `stem2` and so on that is not in `folder`: a place to keep earlier work."""
    candidates = (folder / f"{stem}{number}{suffix}" for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def json_lines(rows: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def append_line(path: Path, row: dict[str, Any]) -> None:
    """A write that fails leaves no half of a line."""
    with writing(path):
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(json_lines([row]))
        except OSError:
            if path.is_file():
                os.truncate(path, size)
            raise


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The lines of `metrics.jsonl` or `launches.jsonl`. One that a kill cut short is left out."""
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
    return rows


def read_metrics(path: Path, last_step: float = math.inf) -> list[dict[str, Any]]:
    """The lines up to `last_step`."""
    return [row for row in read_lines(path) if row["step"] <= last_step]
