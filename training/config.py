"""YAML plus `key=value` overrides to typed dataclasses, and back."""

import dataclasses
import difflib
import re
import sys
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, Union

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .errors import RunError

T = TypeVar("T")
_TREE = Path(__file__).resolve().parent.parent
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def load_config(schema: type[T], argv: Sequence[str] | None = None) -> T:
    """Read `CONFIG [key=value ...]`, by default from the command line, into `schema`."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if not arguments or arguments[0] in ("-h", "--help"):
        print(f"usage: {Path(sys.argv[0]).name} CONFIG [key=value ...]\n`triptych keys` lists every key.")
        sys.exit(0 if arguments else 2)
    path = _find(arguments[0])
    values = read_config(path)
    task = getattr(schema, "task", "")
    if (stated := values.get("task") or task) != task:
        script = f": run it with train_{stated}.py" if (_TREE / f"train_{stated}.py").is_file() else ""
        raise RunError(f"{path} has the task {stated!r}, and train_{task}.py needs {task!r}{script}")
    # Shipped names repeat across tasks (`demo`), so theirs includes the folder.
    name = f"{task}_{path.stem}" if path.parent.name == task else path.stem
    values["output_dir"] = values.get("output_dir") or f"runs/{name}"
    try:
        return build_config(schema, values, arguments[1:])
    except RunError as error:
        raise RunError(f"{path}: {error}") from None


def read_config(path: str | Path, _children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A config file as plain values, merged over the file that its `base` key names."""
    path = _find(path)
    if path.resolve() in _children:
        raise RunError(f"{path} is its own base")
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        values: Any = OmegaConf.to_container(OmegaConf.create(text))
    except (UnicodeError, yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
        raise RunError(f"{path} is not valid UTF-8 YAML: {redact(str(error))}") from None
    if not isinstance(values, dict):
        raise RunError(f"{path} must hold `key: value` lines, not a list")
    base = values.pop("base", None)
    if base is None:
        return values
    beside = path.parent / str(base)
    return _merge(read_config(beside if beside.exists() else str(base), (*_children, path.resolve())), values)


def build_config(schema: type[T], values: Mapping[str, Any], overrides: Sequence[str] = ()) -> T:
    """Check plain values, with `key=value` overrides applied, against a dataclass."""
    merged = _merge({}, {key: value for key, value in values.items() if key not in ("task", "job")})
    for override in overrides:
        _apply(merged, override)
    try:
        resolved = OmegaConf.to_container(OmegaConf.create(merged), resolve=True)
    except OmegaConfBaseException as error:
        raise RunError(redact(str(error).splitlines()[0])) from None
    return _convert(schema, resolved, "", schema)


def config_values(config: Any) -> dict[str, Any]:
    """A config as plain values that are safe to store: URLs lose their credentials."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(item) for item in value]
        return redact(value).replace("${", "\\${") if isinstance(value, str) else value

    job = {"job": config.job_name} if hasattr(config, "job_name") else {}
    return {"task": config.task, **job, **clean(dataclasses.asdict(config))}


def redact(text: str) -> str:
    """Drop `user:password@` and the query from every URL."""
    text = re.sub(r"(\w://)[^/\s:]+:(?!\d+/)[^@\s]*@|(https?://)[^/\s]+@", r"\1\2", text)
    return re.sub(r"(https?://[^\s?]*|\w://[^\s?]*(?=\?\S*=))\?\S+", r"\1?***", text)


def changes(old: Any, new: Any, key: str = "", editable: bool = False) -> Iterator[tuple[str, bool]]:
    """Each difference of two configs in words, and whether its field has `metadata={"editable": True}`."""
    if dataclasses.is_dataclass(old) and dataclasses.is_dataclass(new):
        for item in dataclasses.fields(new):
            free = editable or item.metadata.get("editable", False)
            yield from changes(getattr(old, item.name), getattr(new, item.name), _join(key, item.name), free)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from changes(pair[0], pair[1], _join(key, index), editable)
    elif old != new:
        yield f"{key}: {_brief(old)} -> {_brief(new)}", editable


def _brief(value: Any) -> str:
    nested = isinstance(value, list) and value and dataclasses.is_dataclass(value[0])
    return f"{len(value)} entries" if nested else repr(value)


def _find(path: str | Path) -> Path:
    for candidate in (Path(path).expanduser(), _TREE / path):
        if candidate.is_file():
            return candidate
    raise RunError(f"config file {path} does not exist")


def _join(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


def _replaced(key: str, update: Mapping[str, Any]) -> bool:
    """`steps` and `epochs` say the same thing, so a later one takes the place of the other."""
    return update.get({"steps": "epochs", "epochs": "steps"}.get(key, "")) is not None


def _merge(base: Any, update: Any) -> Any:
    if isinstance(update, Mapping):
        base = (
            {key: value for key, value in base.items() if not _replaced(key, update)} if isinstance(base, dict) else {}
        )
        return {**base, **{key: _merge(base.get(key), value) for key, value in update.items()}}
    return [_merge(None, item) for item in update] if isinstance(update, list) else update


def _apply(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or key.startswith("-"):
        raise RunError(f"overrides look like key=value, not {redact(override)!r}")
    try:
        value = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[index,call-overload]
    except (yaml.YAMLError, OmegaConfBaseException):
        value = text
    if isinstance(value, str | dict) and not text.startswith(("{", "'", '"')):
        value = text  # a prompt may hold ": " or " #"
    node: Any = values
    *parents, last = key.split(".")
    for name in parents:
        slot = _slot(node, name, key)
        if node[slot] is None:
            node[slot] = {}
        elif isinstance(node, list) and isinstance(node[slot], str):
            node[slot] = {"path": node[slot]}
        node = node[slot]
    slot = _slot(node, last, key)
    node[slot] = _merge(node[slot], value)
    if isinstance(node, dict):
        node |= {other: None for other in node if _replaced(other, {last: value})}


def _slot(node: Any, name: str, key: str) -> Any:
    """The index of `name` in a dict or list, made if it is new."""
    if isinstance(node, dict):
        node.setdefault(name, None)
        return name
    if not isinstance(node, list):
        raise RunError(f"{key}: {node!r} has no key {name!r}")
    if not name.isdigit() or int(name) > len(node):
        raise RunError(f"{key}: expected a list index from 0 to {len(node)}, not {name!r}")
    if int(name) == len(node):
        node.append(None)
    return int(name)


def _convert(kind: Any, value: Any, key: str, root: type) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (Union, types.UnionType):
        if value is None and type(None) in arguments:
            return None
        options = [option for option in arguments if option is not type(None)]
        fitting = [option for option in options if (typing.get_origin(option) is list) == isinstance(value, list)]
        return _convert((fitting or options)[0], value, key, root)
    if origin is Annotated:
        value = _convert(arguments[0], value, key, root)
        low, high = arguments[1]
        if not (value >= low and (high is None or value <= high)):
            raise RunError(
                f"{key} must be {f'at least {low}' if high is None else f'from {low} to {high}'}, not {value}"
            )
        return value
    if origin is Literal:
        if value not in arguments:
            raise RunError(f"{key} must be one of {', '.join(map(str, arguments))}, not {value!r}")
        return value
    if origin in (list, Sequence):
        if isinstance(value, dict) and value and list(value) == [str(index) for index in range(len(value))]:
            value = list(value.values())  # `data.val.0.path=...` on a list that the file left out
        if not isinstance(value, list):
            raise RunError(f"{key} must be a list such as [a, b], not {redact(repr(value))}")
        return [_convert(arguments[0], item, _join(key, index), root) for index, item in enumerate(value)]
    if origin is dict or dataclasses.is_dataclass(kind):
        return _convert_mapping(kind, value, key, root)
    if kind in (float, str) and type(value) is int:
        return kind(value)
    if type(value) is not kind:
        raise RunError(f"{key} must be {_TYPE_NAMES[kind]}, not {redact(repr(value))}")
    return value


def _convert_mapping(kind: Any, value: Any, key: str, root: type) -> Any:
    if isinstance(value, str) and "path" in getattr(kind, "__dataclass_fields__", {}):
        value = {"path": value}
    if not isinstance(value, dict):
        raise RunError(f"{key} must hold keys of its own, not {redact(repr(value))}")
    if typing.get_origin(kind) is dict:
        item_kind = typing.get_args(kind)[1]
        return {str(name): _convert(item_kind, item, _join(key, name), root) for name, item in value.items()}
    hints = field_types(kind)
    for name in value:
        if name not in hints:
            raise RunError(f"unknown key {_join(key, name)}; did you mean {_nearest(key, str(name), hints, root)}?")
    for item in dataclasses.fields(kind):
        if item.name not in value and item.default is item.default_factory is dataclasses.MISSING:
            raise RunError(f"{_join(key, item.name)} is required")
    return kind(**{name: _convert(hints[name], item, _join(key, name), root) for name, item in value.items()})


def field_types(schema: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(schema, include_extras=True)
    return {item.name: hints[item.name] for item in dataclasses.fields(schema)}


def _all_keys(schema: Any, key: str = "") -> Iterator[str]:
    for name, kind in field_types(schema).items():
        yield _join(key, name)
        if dataclasses.is_dataclass(kind):
            yield from _all_keys(kind, _join(key, name))


def _nearest(key: str, name: str, siblings: Mapping[str, Any], root: type) -> str:
    """A misspelt sibling first; else the same name in another section; else whatever is closest."""
    close = difflib.get_close_matches(name, siblings, n=1, cutoff=0.7)
    if close:
        return _join(key, close[0])
    everywhere = [*_all_keys(root), *(_join(key, sibling) for sibling in siblings)]
    moved = [known for known in everywhere if known.rpartition(".")[2] == name]
    return (moved or difflib.get_close_matches(_join(key, name), everywhere, n=1, cutoff=0))[0]
