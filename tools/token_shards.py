"""The output of `tools.encode`. It grows in a hidden folder, shard by shard, and appears in its place when it is whole.

Beside each hidden shard lies a `.progress` file, which says where to go on after a kill.
"""

import dataclasses
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from data.recipes.tokens import CODES
from data.sources.shard_index import INDEX_FILE, SHARD_FILES, read_index
from data.sources.writers import ShardWriter, shard_key
from training import RunError

FORMAT = 1  # of the progress files
_MOST_CLASSES = 100_000
log = logging.getLogger("triptych")


class Encoded(NamedTuple):
    row: int  # its number in the source
    codes: bytes  # a .npy file
    about: dict[str, Any]  # its `key`, `captions` and `label`
    class_names: list[str] | None  # what the source calls its class numbers


@dataclass
class _Progress:
    request: dict[str, Any]  # all that decides the output; only the same request continues
    rows: int = 0  # of the source, up to the last sample that was written
    labels: list[int | str] = field(default_factory=list)
    class_names: list[str] | None = None


class TokenShards:
    """`about` describes the tokenizer and the views, for the index. `reading` identifies the source."""

    def __init__(self, output: Path, shard_size: int, about: dict[str, Any], reading: dict[str, Any]) -> None:
        self.output, self.shard_size, self.about = output, shard_size, about
        self.growing, self.whole = output / ".unfinished-encode", output / ".finished-encode"
        request = about | {"source": reading, "shard_size": shard_size, "format": FORMAT}
        self.progress = _Progress(json.loads(json.dumps(request)))
        self.labels: set[int | str] = set()

    @contextmanager
    def opened(self, overwrite: bool) -> Iterator[int]:
        """Gives the number of rows that an earlier attempt finished."""
        self.output.mkdir(parents=True, exist_ok=True)
        with self._locked():
            if self.whole.is_dir():  # a kill came in the middle of the last move
                self._move_into_place()
            if (earlier := self._earlier_files()) and not overwrite:
                raise RunError(f"{earlier[0]} exists: choose another output folder, or pass --overwrite")
            first = self._continue(overwrite)
            self.writer = ShardWriter(self.growing, self.shard_size, first=first, about=self.about)
            with self.writer:
                yield self.progress.rows

    def write(self, samples: list[Encoded]) -> None:
        origin = {"tokenizer": self.about["tokenizer"]["fingerprint"], "image_size": self.about["image_size"]}
        for sample in samples:
            captions, label = sample.about["captions"], sample.about["label"]
            members = {CODES: sample.codes, "json": json.dumps(sample.about | origin).encode()}
            if captions:
                members["txt"] = captions[0].encode()
            if label is not None:
                members["cls"] = str(label).encode()
            if isinstance(label, int | str) and len(self.labels) <= _MOST_CLASSES:
                self.labels.add(label)
            self.progress.rows = sample.row + 1
            self.progress.class_names = self.progress.class_names or sample.class_names
            if (self.writer.count + 1) % self.shard_size == 0:  # this sample completes a shard
                self._save_progress()
            self.writer.write(shard_key(sample.about["key"]), members)

    def finish(self, tokenizer_path: str) -> list[int]:
        """Returns the number of samples in each shard."""
        if self.writer.count % self.shard_size:
            self._save_progress()
        self.writer.__exit__(None)
        index = read_index(str(self.growing))
        if index is None:
            raise RunError("the source gave no usable picture")
        index.about["tokenizer"]["path"] = str(Path(tokenizer_path).expanduser().absolute())
        index.about["classes"] = self._classes()
        # The hidden index stays as it is, so that a kill before the rename still leaves something to continue.
        (self.growing / "final.index").write_text(json.dumps(dataclasses.asdict(index), indent=1))
        for path in self._earlier_files():
            path.unlink()
        self.growing.rename(self.whole)
        self._move_into_place()
        return list(index.counts.values())

    def _classes(self) -> list[str]:
        """Numbers keep their places, and names are sorted, as torchvision sorts class folders."""
        numbers = [label for label in self.labels if isinstance(label, int)]
        if len(self.labels) > _MOST_CLASSES or max(numbers, default=0) > _MOST_CLASSES:
            return []
        if len(numbers) < len(self.labels):
            return sorted(map(str, self.labels))
        names = self.progress.class_names or []
        if names and len(set(names)) == len(names):
            return names
        # Some lists of ImageNet's classes have two cranes, so they cannot serve as names.
        return [str(number) for number in range(max(len(names), max(numbers, default=-1) + 1))]

    def _continue(self, overwrite: bool) -> int:
        """Takes over the progress of the last whole shard. Returns the number of the next one."""
        done = len(list(self.growing.glob("*.tar")))
        if done:
            try:
                earlier = _Progress(**json.loads(self._progress_file(done - 1).read_bytes()))
                differing = [key for key, value in self.progress.request.items() if earlier.request.get(key) != value]
                problem = f"differs in its {', '.join(differing)}" if differing else None
            except (OSError, ValueError, TypeError) as error:
                problem = f"cannot be read ({error})"
            if not problem:
                self.progress, self.labels = earlier, set(earlier.labels)
                log.info("continuing after row %d of the source", earlier.rows)
                return done
            if not overwrite:
                raise RunError(
                    f"{self.output} holds an unfinished encoding that {problem}: repeat its command to continue it, "
                    "or pass --overwrite"
                )
        shutil.rmtree(self.growing, ignore_errors=True)
        self.growing.mkdir()
        return 0

    def _save_progress(self) -> None:
        """Before the shard gets its name, so that every whole shard has one."""
        self.progress.labels = list(self.labels)
        with self._progress_file(self.writer.first + len(self.writer.counts)).open("w") as file:
            json.dump(dataclasses.asdict(self.progress), file)
            file.flush()
            os.fsync(file.fileno())

    def _progress_file(self, shard: int) -> Path:
        return self.growing / f"{shard:05d}.progress"

    def _earlier_files(self) -> list[Path]:
        return [path for pattern in SHARD_FILES for path in sorted(self.output.glob(pattern))]

    def _move_into_place(self) -> None:
        for pattern in SHARD_FILES:
            for path in list(self.whole.glob(pattern)):
                if path.name != INDEX_FILE:
                    path.rename(self.output / path.name)
        if (self.whole / "final.index").exists():
            (self.whole / "final.index").rename(self.output / INDEX_FILE)
        shutil.rmtree(self.whole)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = FileLock(self.output / ".encode.lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise RunError(f"another encode is writing to {self.output}") from None
        try:
            yield
        finally:
            Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()
