"""Indexes and downloads. They live outside the data's folder, and one process builds each while the others wait."""

import array
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from ..errors import DataError
from .activity import note_activity
from .data_file import DataFile
from .data_file import stamp as stamp
from .paths import is_url
from .sharing import digest, locked

FORMAT = 1


class Cache:
    def __init__(self, folder: str | None) -> None:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "triptych"
        for candidate in [folder] if folder else [usual, Path(tempfile.gettempdir()) / f"triptych-{os.getuid()}"]:
            self.folder = Path(candidate).expanduser()
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
            except OSError:
                continue
            if os.access(self.folder, os.W_OK):
                return
        raise DataError(f"cannot write to {self.folder}: set data.cache_dir")

    def entry(self, kind: str, identity: object, build: Callable[[Path], object]) -> Path:
        """The file or folder for `identity`. `build` writes it under another name, so it is whole or absent."""
        path = self.place(kind, identity)
        if not path.exists():
            with locked(path):
                if not path.exists():
                    with tempfile.TemporaryDirectory(dir=self.folder, prefix="partial-") as scratch:
                        build(Path(scratch) / "entry")
                        (Path(scratch) / "entry").rename(path)
        return path

    def place(self, kind: str, identity: object) -> Path:
        return self.folder / f"{kind}-{digest((FORMAT, identity))}"

    def index(
        self, kind: str, path: str, width: int, rows: Callable[[], Iterable[tuple[int, ...]]], *more: object
    ) -> "Index":
        """An index of a local file, built again when the file changes."""
        return self.table(kind, (stamp(path), more), width, rows)

    def table(self, kind: str, identity: object, width: int, rows: Callable[[], Iterable[tuple[int, ...]]]) -> "Index":
        def build(target: Path) -> None:
            with target.open("wb") as file:
                for row in rows():
                    file.write(array.array("q", row))
                    note_activity()

        return Index(self.entry(kind, identity, build), width)

    def local_copy(self, path: str, tries: int) -> str:
        return self.download(DataFile(path, tries)) if is_url(path) else path

    def download(self, file: DataFile) -> str:
        def build(target: Path) -> None:
            with file.open() as source, target.open("wb") as copy:
                shutil.copyfileobj(source, copy)

        return str(self.entry("download", file.version(), build))


class Index:
    """Rows of `width` integers in a file. They are read one at a time, so memory stays flat."""

    def __init__(self, path: Path, width: int) -> None:
        self.path, self.row_bytes = str(path), 8 * width
        self.count = path.stat().st_size // self.row_bytes

    def __getitem__(self, row: int) -> list[int]:
        return array.array("q", read_range(self.path, row * self.row_bytes, self.row_bytes)).tolist()


def read_range(path: str, start: int, length: int) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.pread(descriptor, length, start)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise DataError(f"cannot read {path} any more ({error.strerror})") from None
