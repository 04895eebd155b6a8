"""A mapping that remembers which of its fields were read, so that the others can be reported."""

import ast
import fnmatch
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import webencodings

from .errors import BadSample

# Inside turns and parts these hold a conversation together, so `ignore_fields` reaches them only by their full path.
_STRUCTURE = {"role", "from", "content", "value", "text", "type", "name", "image", "video", "path", "url"}


class Unused(NamedTuple):
    path: str  # as the row spells it, such as `messages.loss_scale`; a list's indices are left out
    name: str  # the last step of the path
    value: Any

    @property
    def nested(self) -> bool:
        return self.path != self.name


class Row(dict[str, Any]):
    """The fields of a row, a turn or a part that have a value, by lower-case name.

    `row[name]`, `get` and `take` mark a field as used; `in`, `peek` and iteration do not. A used value counts as used
    whole, unless it is opened as a `Row` of its own.
    """

    # Only in a shard's sample: the kind of each member that is a medium, and whether its `json` says where they go.
    members: Mapping[str, str] = {}
    placed = False

    def __init__(self, ignored: Sequence[str] = (), path: str = "") -> None:
        self.ignored, self.path = ignored, path
        self.used: set[str] = set()
        self.spellings: dict[str, str] = {}
        self.hidden: dict[str, Any] = {}  # the fields that `ignore_fields` names
        self.opened: dict[int, tuple[Mapping[str, Any], Row]] = {}

    def add(self, spelling: str, value: Any) -> None:
        name = spelling.strip().lower()
        if self.ignored and self._is_ignored(name):
            self.hidden[name] = value
            return
        if name in self:  # two names that differ only in case: the later one counts, and the earlier is reported
            earlier = f"{self.spelled(name)} (repeated)"
            self[earlier] = self.pop(name)
            self.spellings.pop(name, None)
        if name != spelling:
            self.spellings[name] = spelling.strip()
        self[name] = value

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        return dict.__getitem__(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        self.used.add(name)
        return dict.get(self, name, default)

    def peek(self, name: str) -> Any:
        return dict.get(self, name)

    def first(self, *names: str) -> str | None:
        """The first of these names that the row has."""
        for name in names:
            if name in self:
                return name
        return None

    def take(self, *names: str) -> Any:
        """The value of the first of these fields that the row has, or None."""
        name = self.first(*names)
        return None if name is None else self[name]

    def follow(self, path: str) -> Any:
        """The value at a path such as `meta.title`, or None. A shard's `json` member is part of the row itself."""
        if path in self:
            return self[path]
        head, _, rest = path.partition(".")
        if head == "json" and rest:
            return self.follow(rest)
        inner = self.peek(head)
        if rest and isinstance(inner, dict):
            return self.open(head, inner).follow(rest)
        if rest and isinstance(inner, list):
            found = [self.open(head, item).follow(rest) for item in inner if isinstance(item, dict)]
            return [item for item in found if item is not None] or None
        return None

    def open(self, name: str, fields: Mapping[str, Any]) -> "Row":
        """A mapping that was found under `name`, with a record of its own."""
        if id(fields) not in self.opened:
            inner = Row(self.ignored, f"{self.path_of(name)}.")
            for spelling, value in fields.items():
                if not is_missing(value):
                    inner.add(str(spelling), value)
            self.used.add(name)
            self.opened[id(fields)] = fields, inner  # holding the mapping keeps its id from being reused
        return self.opened[id(fields)][1]

    def spelled(self, name: str) -> str:
        return self.spellings.get(name, name)

    def path_of(self, name: str) -> str:
        return self.path + self.spelled(name)

    def unused(self) -> Iterator[Unused]:
        for name, value in self.items():
            if name not in self.used and not is_empty(value):
                yield Unused(self.path_of(name), self.spelled(name), value)
        for _, inner in self.opened.values():
            yield from inner.unused()

    def used_paths(self) -> Iterator[str]:
        yield from (self.path_of(name) for name in self.used if name in self)
        for _, inner in self.opened.values():
            yield from inner.used_paths()

    def _is_ignored(self, name: str) -> bool:
        spellings = [self.path.lower() + name]
        if self.path and name not in _STRUCTURE:
            spellings.append(name)
        return any(_matches(spelling, pattern) for spelling in spellings for pattern in self.ignored)

    def ignores(self, path: str) -> bool:
        """Whether `ignore_fields` names a field that lies inside a value that nobody opened."""
        spellings = path.lower(), path.lower().rpartition(".")[2]
        return any(_matches(spelling, pattern) for spelling in spellings for pattern in self.ignored)


@functools.lru_cache(maxsize=4096)
def _matches(name: str, pattern: str) -> bool:
    pattern = pattern.strip().lower()
    return any(name == form or fnmatch.fnmatchcase(name, form) for form in (pattern, pattern.removeprefix("json.")))


@functools.lru_cache(maxsize=4096)
def words_of(name: str) -> frozenset[str]:
    """`imagePath`, `image_path` and `Image Path` all give {image, path}."""
    return frozenset(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name))


def is_missing(value: Any) -> bool:
    """Null, or the NaN that pandas writes for it."""
    return value is None or (isinstance(value, float) and value != value)


def is_empty(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return not value or value.isspace()
    if isinstance(value, list):
        return all(map(is_empty, value))
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    return is_missing(value)


def as_text(value: Any) -> str:
    """A field as text that a tokenizer accepts."""
    try:
        text = webencodings.decode(value, webencodings.UTF8, "strict")[0] if isinstance(value, bytes) else value
        if isinstance(text, int | float):
            return str(text)
        if not isinstance(text, str):
            raise BadSample("bad_text", f"expected text, found {text!r:.80}")
        text.encode()  # JSON can spell half of a surrogate pair
    except UnicodeError as error:
        raise BadSample("bad_text", f"the text is not valid UTF-8 ({error})") from None
    return text.replace("\r\n", "\n")


def parse_json(raw: bytes | str, origin: str) -> Any:
    try:
        return json.loads(raw, strict=False)
    except (ValueError, RecursionError) as error:
        raise BadSample("invalid_json", f"{origin} is not valid UTF-8 JSON ({error})") from None


def unpacked(value: Any) -> Any:
    """A list or mapping that a table's cell spells out, in JSON or as Python prints it. Other values are unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (functools.partial(json.loads, strict=False), ast.literal_eval):
        try:
            return parse(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return value
