"""How a sample is laid out in shards and in Arrow files."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import yaml

from data import DataError
from data.sample import IMAGE_TYPES, VIDEO_TYPES
from data.sources.shard_index import FORMAT_1_FILE, INDEX_FILE, OFFSETS_SUFFIX
from data.sources.splits import SPLITS
from data.sources.writers import ArrowWriter, ShardWriter

from ..importers import Item
from ..importers.stored import as_arrow_row, as_members
from .catalogue import Planned
from .media import Loaded

COLUMNS_FILE = ".huggingface.yaml"  # where `datasets` looks for the front matter of a dataset without a README


class Shards:
    """`train/00000.tar` and so on."""

    def __init__(self, folder: Path, shard_size: int, stack: ExitStack) -> None:
        self.folder = folder
        self.writers = {split: stack.enter_context(ShardWriter(folder / split, shard_size)) for split in SPLITS}
        self.suffixes: set[str] = set()
        self.json_fields: set[str] | None = {"file", "captions"}  # None once a sample's `json` is a whole row

    @staticmethod
    def products() -> list[str]:
        numbered = "[0-9]" * 5
        names = (f"{numbered}.tar", numbered + OFFSETS_SUFFIX, INDEX_FILE, FORMAT_1_FILE, COLUMNS_FILE)
        return [*(f"{split}/{name}" for split in SPLITS for name in names), COLUMNS_FILE]

    def place(self, split: str) -> str:
        return split

    def write(self, planned: Planned, loaded: Loaded) -> None:
        if loaded.row is None:
            members = {loaded.media[0].suffix: loaded.media[0].content} | self._caption_members(planned.item)
        else:
            members = as_members(loaded.row, loaded.media)
            self.json_fields = None
        self.suffixes.update(members)
        self.writers[planned.split].write(planned.key, members)

    def _caption_members(self, item: Item) -> dict[str, bytes]:
        """`txt` repeats the first caption for other readers. They take `cls` for a number, so a name goes in `json`."""
        about: dict[str, Any] = {"file": item.name, "captions": item.captions}
        members = {"txt": item.captions[0].encode()} if item.captions else {}
        is_number = item.label is not None and item.label.removeprefix("-").isdecimal()
        if is_number:
            members["cls"] = str(item.label).encode()
        if name := item.label_name if is_number else item.label:
            about["label"] = name
        if self.json_fields is not None:
            self.json_fields.update(about)
        return members | {"json": json.dumps(about).encode()}

    def describe(self) -> None:
        """State the columns. `datasets` would guess them from five samples, and fail on the first that differs."""
        columns = [self._column(suffix) for suffix in sorted(self.suffixes)]
        columns += [{"name": name, "dtype": "string"} for name in ("__key__", "__url__")]
        text = yaml.safe_dump({"dataset_info": {"features": columns}}, sort_keys=False)
        for folder in [self.folder, *(writer.folder for writer in self.writers.values() if writer.count)]:
            (folder / COLUMNS_FILE).write_text(text)

    def _column(self, suffix: str) -> dict[str, Any]:
        if suffix == "json" and self.json_fields is not None:
            kinds = {name: "sequence" if name == "captions" else "dtype" for name in sorted(self.json_fields)}
            return {"name": suffix, "struct": [{"name": name, kind: "string"} for name, kind in kinds.items()]}
        types = {"txt": "string", "cls": "int64", "json": "json"}
        types |= dict.fromkeys(IMAGE_TYPES, "image") | dict.fromkeys(VIDEO_TYPES, "video")
        return {"name": suffix, "dtype": types[suffix.rpartition(".")[2]]}


class ArrowFiles:
    """`NAME_train.arrow` and so on."""

    def __init__(self, folder: Path, name: str, has_rows: bool, stack: ExitStack) -> None:
        self.folder, self.name, self.has_rows, self.stack = folder, name, has_rows, stack
        self.writers: dict[str, ArrowWriter] = {}

    @staticmethod
    def products(name: str) -> list[str]:
        return [f"{name}_{split}.arrow" for split in SPLITS]

    def place(self, split: str) -> str:
        return f"{self.name}_{split}.arrow"

    def write(self, planned: Planned, loaded: Loaded) -> None:
        split, _, item = planned
        if split not in self.writers:
            kind = loaded.media[0].kind if loaded.media else "image"
            writer = ArrowWriter(self.folder / self.place(split), split, kind, rows=self.has_rows)
            self.writers[split] = self.stack.enter_context(writer)
        writer = self.writers[split]
        if loaded.row is not None:
            content, row = as_arrow_row(loaded.row, loaded.media, writer.media)
            writer.write(planned.key if loaded.media else None, content, [], row=row)  # an `image_id` needs an image
        elif loaded.media[0].kind != writer.media:
            raise DataError(f"{item.name}: an Arrow file holds images or videos, not both; use --format wds")
        else:
            writer.write(item.name, loaded.media[0].content, item.captions, item.label_name or item.label)

    def describe(self) -> None:
        """An Arrow file states its own columns."""
