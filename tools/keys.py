"""Print every config key with its default and meaning, read from the dataclasses. docs/configuration.md ends
with this.
"""

import dataclasses
import inspect
import json
import re
import types
import typing
from collections.abc import Iterator
from typing import Any

from training import Job, command
from training.conversion import field_types

from .jobs import parser_for, shipped_jobs


def rows(schema: Any, prefix: str = "") -> Iterator[str]:
    for item in dataclasses.fields(schema):
        kind, key = field_types(schema)[item.name], prefix + item.name
        inner = next((part for part in (kind, *typing.get_args(kind)) if dataclasses.is_dataclass(part)), None)
        if inner is not kind:
            default = item.default if item.default_factory is dataclasses.MISSING else item.default_factory()
            shown = "required" if default is dataclasses.MISSING else json.dumps(default)
            choices = ", ".join(f"`{choice}`" for choice in _choices(kind))
            meaning = _comment(schema, item.name) + (f" Choices: {choices}." if choices else "")
            yield f"| `{key}` | {f'`{shown}`' if len(shown) < 40 else 'built in'} | {meaning} |"
        if inner and key != "data.val":
            yield from rows(inner, "SOURCE." if key == "data.train" else f"{key}.")


def key_tables(only: Job | None = None) -> str:
    """The keys that all shipped jobs share, then each job's own. With `only`, all keys of that job."""
    tables = {f"{job.name}.py": list(rows(job.config_class)) for job in shipped_jobs()}
    first = next(iter(tables.values()))
    common = [row for row in first if all(row in table for table in tables.values())]
    sections = {"All scripts": common}
    for title, table in tables.items():
        sections[title] = [row for row in table if row not in common]
    if only:
        sections = {only.name: list(rows(only.config_class))}
    return "\n".join(
        f"### {title}\n\n| Key | Default | Meaning |\n|---|---|---|\n" + "\n".join(table) + "\n"
        for title, table in sections.items()
    )


def _choices(kind: Any) -> list[str]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return list(arguments)
    return (
        [choice for part in arguments for choice in _choices(part)]
        if origin in (typing.Union, types.UnionType, list)
        else []
    )


def _comment(schema: Any, name: str) -> str:
    """The comment at the end of a field, or on the line above it, in the nearest class that has one."""
    for owner in schema.__mro__[:-1]:
        found = re.search(rf"^(?:    # (.*)\n)?    {name}: .*?(?:  # (.*))?$", inspect.getsource(owner), re.MULTILINE)
        if found and (found[1] or found[2]):
            return found[1] or found[2]
    return ""


def main() -> None:
    print(key_tables(parser_for("keys", __doc__).parse_args().job), end="")


if __name__ == "__main__":
    command(main)
