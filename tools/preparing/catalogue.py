"""Gathers each file's captions, shuffles and splits, in SQLite so that memory stays flat."""

import itertools
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from data import DataError
from data.sources.splits import split_in
from data.sources.writers import shard_key
from data.stream.shuffle import hashed

from ..importers import Item, Medium

_SCHEMA = """
    PRAGMA journal_mode=OFF;
    CREATE TABLE items (sample, key, content, stated_split, grp, place);
    CREATE TABLE held_media (name PRIMARY KEY, content);
"""


class Planned(NamedTuple):
    split: str
    key: str  # unique among the samples
    item: Item


class Catalogue:
    """A group is what must stay on one side of the split: all the samples that are linked by a shared medium."""

    def __init__(self, path: Path, seed: int) -> None:
        self.seed, self.database = seed, sqlite3.connect(path)
        self.database.executescript(_SCHEMA)
        self.rows = 0  # items that are whole rows
        self._joined_to: dict[str, str] = {}  # a union-find forest over the media of rows that have several

    def add(self, item: Item) -> None:
        if item.row is None:
            sample = item.media[0].name if item.label is None else f"{item.media[0].name}\n{item.label}"
        else:
            sample, self.rows = f"/\n{self.rows:012d}", self.rows + 1  # no file has this name, so nothing merges
        group, *others = [item.group] if item.group else [medium.name for medium in item.media] or [sample]
        for other in others:
            self._join(group, other)
        fields = {name: value for name, value in vars(item).items() if name != "path"}
        content = json.dumps(fields | {"media": [self._without_content(medium) for medium in item.media]})
        place = hashed(self.seed, sample, "order") >> 1
        self.database.execute(
            "INSERT INTO items VALUES (?, ?, ?, ?, ?, ?)",
            (sample, shard_key(item.name), content, item.split, group, place),
        )

    def count(self) -> int:
        return self._value("SELECT COUNT(DISTINCT sample) FROM items")

    def split(self, share: float, last: int | None) -> None:
        """Keep the input's own splits. Where it has none for validation, draw one from its training part."""
        meanings = self._stated_splits()
        self.database.create_function("split_of", 1, lambda stated: meanings.get(stated, "train"))
        self.database.create_function("root_of", 1, self._root)
        self.database.create_function("lot", 1, lambda group: hashed(self.seed, group) >> 1)
        self.database.executescript("""
            ALTER TABLE items ADD COLUMN split;
            UPDATE items SET grp = root_of(grp), split = split_of(stated_split);
        """)
        if meanings:
            print(f"splits: the input's own ({', '.join(sorted(meanings))})")
        shared = self._value("SELECT COUNT(*) FROM (SELECT 1 FROM items GROUP BY grp HAVING COUNT(DISTINCT split) > 1)")
        if shared:
            print(f"media that the input itself puts in more than one split: {shared}")
        if "val" in meanings.values():
            print("--val and --val-last have no effect, since the input has a validation split")
            return
        groups = self._value("SELECT COUNT(DISTINCT grp) FROM items WHERE split = 'train'")
        held = last if last is not None else min(groups - 1, max(share > 0, round(share * groups)))
        if held >= groups > 0:
            raise DataError(f"--val-last {last} leaves none of the {groups} files for training")
        order = "lot(grp)" if last is None else "grp DESC"
        self.database.execute(f"""
            UPDATE items SET split = 'val' WHERE split = 'train' AND grp IN
            (SELECT grp FROM items WHERE split = 'train' GROUP BY grp ORDER BY {order} LIMIT {max(0, held)})
        """)

    def samples(self) -> Iterator[Planned]:
        """In seeded order, with all the captions of a file in one item."""
        self.database.execute(
            "CREATE TABLE clashes AS SELECT key FROM items GROUP BY key HAVING COUNT(DISTINCT sample) > 1"
        )
        rows = self.database.execute(
            "SELECT sample, split, key, key IN clashes, place, content FROM items ORDER BY place, sample, split, rowid"
        )
        for (_, split), same in itertools.groupby(rows, lambda row: row[:2]):
            first, *others = same
            key, clashes, place = first[2:5]
            items = [json.loads(row[-1]) for row in (first, *others)]
            captions = [caption.replace("\0", "").strip() for item in items for caption in item["captions"]]
            media = [self._with_content(*medium) for medium in items[0]["media"]]
            item = Item(**items[0] | {"captions": list(filter(None, captions)), "media": media})
            yield Planned(split, f"{key}_{place:x}" if clashes else key, item)

    def close(self) -> None:
        self.database.close()

    def _stated_splits(self) -> dict[str, str]:
        """The meaning of each split that the input names. An input that is all one split is divided like any other."""
        stated = [name for (name,) in self.database.execute("SELECT DISTINCT stated_split FROM items") if name]
        meanings = {name: split for name in stated if (split := split_in("train" if name == "restval" else name))}
        if len(stated) < 2 or not meanings:
            return {}
        if unknown := sorted(set(stated) - set(meanings)):
            raise DataError(
                f"the input's split {unknown[0]!r} is neither train, val nor test: "
                "rename it, or pass --ignore-column split to divide all rows anew"
            )
        return meanings if len(set(meanings.values())) > 1 else {}

    def _without_content(self, medium: Medium) -> tuple[str, str, str | None]:
        if isinstance(medium.place, str):
            return medium.kind, medium.name, medium.place
        self.database.execute("INSERT OR IGNORE INTO held_media VALUES (?, ?)", (medium.name, medium.place))
        return medium.kind, medium.name, None

    def _with_content(self, kind: str, name: str, path: str | bytes | None) -> Medium:
        found = self.database.execute("SELECT content FROM held_media WHERE name = ?", (name,))
        return Medium(kind, name, path or found.fetchone()[0])

    def _join(self, one: str, other: str) -> None:
        first, second = sorted((self._root(one), self._root(other)))
        if first != second:
            self._joined_to[second] = first

    def _root(self, name: str) -> str:
        while (parent := self._joined_to.get(name)) is not None:
            self._joined_to[name] = self._joined_to.get(parent, parent)  # halves the path for the next search
            name = parent
        return name

    def _value(self, query: str) -> int:
        return self.database.execute(query).fetchone()[0]
