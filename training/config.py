"""YAML plus `key=value` overrides to typed dataclasses, and back."""

import dataclasses
import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import webencodings
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic_core import to_jsonable_python

from .conversion import convert
from .errors import RunError
from .redaction import redact, redact_setting
from .run.records import read_lines

T = TypeVar("T")
log = logging.getLogger("triptych")
_TREE = Path(__file__).resolve().parent.parent


def load_config(schema: type[T], argv: Sequence[str] | None = None, job_name: str | None = None) -> T:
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
    if job_name and values.get("job", job_name) != job_name:
        log.warning("%s was written for the job %r, and this is %r", path, values["job"], job_name)
    # Shipped names repeat across tasks (`demo`), so theirs includes the folder.
    name = f"{task}_{path.stem}" if path.parent.name == task else path.stem
    values["output_dir"] = values.get("output_dir") or f"runs/{name}"
    if path.name == "config.yaml" and (launches := read_lines(path.with_name("launches.jsonl"))):
        _point_at_own_run(values, path.parent, launches[-1])
    try:
        return build_config(schema, values, arguments[1:])
    except RunError as error:
        raise RunError(f"{path}: {error}") from None


def _point_at_own_run(values: dict[str, Any], folder: Path, last_launch: dict[str, Any]) -> None:
    """A run's own `config.yaml` continues the folder that it lies in, unless its `output_dir` was edited."""
    stated = values["output_dir"]
    if "config" not in last_launch:  # the first release, which also saved `resume: false`
        values["resume"] = True
    elif stated != last_launch["config"]["output_dir"]:
        return
    if Path(stated).expanduser().resolve() != folder.resolve():
        values["output_dir"] = str(folder)


def read_config(path: str | Path, _children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A config file as plain values, merged over the file that its `base` key names."""
    path = _find(path)
    if path.resolve() in _children:
        raise RunError(f"{path} is its own base")
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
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
    return convert(schema, resolved)


def config_values(config: Any) -> dict[str, Any]:
    """A config as plain values that are safe to store: URLs lose their credentials."""

    def clean(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [clean(name, item) for item in value]
        return redact_setting(name, value).replace("${", "\\${") if isinstance(value, str) else value

    job = {"job": config.job_name} if hasattr(config, "job_name") else {}
    return {"task": config.task, **job, **clean("", _plain(config))}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {item.name: _plain(getattr(value, item.name)) for item in dataclasses.fields(value) if item.init}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    # A fork's field may be a Path or an Enum.
    return value if type(value) in (str, int, float, bool) else to_jsonable_python(value)


def _find(path: str | Path) -> Path:
    for candidate in (Path(path).expanduser(), _TREE / path):
        if candidate.is_file():
            return candidate
    raise RunError(f"config file {path} does not exist")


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
