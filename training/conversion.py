"""Plain values to typed dataclasses. pydantic converts; this file adds the shorthands and words the errors.

A field may have any type that pydantic knows. `Annotated[T, (low, high)]` is an inclusive range.
"""

import dataclasses
import difflib
import functools
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NotRequired, TypeVar, Union

import pydantic
from pydantic import AfterValidator, BeforeValidator, StrictBool, StrictFloat, StrictInt, StrictStr, Tag
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

from .errors import RunError
from .redaction import redact

T = TypeVar("T")
_UNION_STEP = "|"  # pydantic puts a union's option into the path of an error
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list such as [a, b]",
    "tuple_type": "a list such as [a, b]",
    "dict_type": "a section with keys of its own",
}


class _UnknownKey(ValueError):
    def __init__(self, name: str, siblings: list[str]) -> None:
        self.name, self.siblings = name, siblings


class _OutOfRange(ValueError):
    """Its text is the range in words."""


def convert(schema: type[T], values: Any) -> T:
    try:
        return _adapter(typing.cast(Any, schema)).validate_python(values)
    except pydantic.ValidationError as error:
        raise _explained(error.errors(), schema) from None


def field_types(schema: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(schema, include_extras=True)
    return {item.name: hints[item.name] for item in dataclasses.fields(schema) if item.init}


def join_key(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)


# From a field's type to the type that pydantic checks


@functools.cache
def _adapter(schema: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(_checked(schema))


def _checked(kind: Any) -> Any:
    """Scalars are strict, so that `true` is no number and `no` no text."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _section(kind)
    if origin is Annotated:
        notes = [_range(*note) if isinstance(note, tuple) else note for note in arguments[1:]]
        return Annotated[_checked(arguments[0]), *notes]
    if origin in (Union, types.UnionType):
        return _union(arguments)
    if origin in (list, Sequence):
        return Annotated[types.GenericAlias(list, _checked(arguments[0])), BeforeValidator(_numbered_to_list)]
    if origin is tuple:
        return types.GenericAlias(tuple, tuple(map(_checked, arguments)))
    if origin in (dict, Mapping):
        names = _checked(str) if arguments[0] is str else arguments[0]  # JSON stores a number there as text
        return types.GenericAlias(dict, (names, _checked(arguments[1])))
    if kind is str:
        return Annotated[StrictStr, BeforeValidator(_whole_number_to_text)]
    return {int: StrictInt, float: StrictFloat, bool: StrictBool}.get(kind, kind)


def _section(schema: Any) -> Any:
    hints = field_types(schema)
    required = {item.name for item in dataclasses.fields(schema) if _is_required(item)}
    keys = {name: _checked(kind) if name in required else NotRequired[_checked(kind)] for name, kind in hints.items()}

    def check_keys(value: Any) -> Any:
        if isinstance(value, str) and "path" in hints:
            return {"path": value}
        for name in value if isinstance(value, dict) else ():
            if name not in hints:
                raise _UnknownKey(str(name), list(hints))
        return value

    section = TypedDict(schema.__name__, keys)  # type: ignore[misc]
    return Annotated[section, BeforeValidator(check_keys), AfterValidator(lambda value: schema(**value))]


def _is_required(item: dataclasses.Field[Any]) -> bool:
    return item.default is dataclasses.MISSING and item.default_factory is dataclasses.MISSING


def _union(options: tuple[Any, ...]) -> Any:
    bare = [typing.get_args(option)[0] if typing.get_origin(option) is Annotated else option for option in options]
    takes_numbers = int in bare or float in bare
    checked: list[Any] = []
    for option in options:
        if option is type(None):
            checked.append(option)
        else:
            kind = StrictStr if option is str and takes_numbers else _checked(option)
            checked.append(Annotated[kind, Tag(f"{_UNION_STEP}{len(checked)}")])
    return Union[tuple(checked)]  # noqa: UP007


def _range(low: float, high: float | None) -> AfterValidator:
    def check(value: float) -> float:
        if not (value >= low and (high is None or value <= high)):
            raise _OutOfRange(f"at least {low}" if high is None else f"from {low} to {high}")
        return value

    return AfterValidator(check)


def _numbered_to_list(value: Any) -> Any:
    """What `data.val.0.path=...` makes of a list that the file left out."""
    if isinstance(value, dict) and value and list(value) == [str(index) for index in range(len(value))]:
        return list(value.values())
    return value


def _whole_number_to_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


# From pydantic's errors to one message


def _explained(errors: list[Any], root: type) -> Exception:
    """Each option of a union reports an error. The option that got furthest is the one that was meant."""
    within = _before_any_union(errors[0])
    rivals = [error for error in errors if _before_any_union(error) == within]
    error = max(rivals, key=lambda error: (len(_path(error)), error["type"] not in _EXPECTED))
    key, cause = ".".join(_path(error)), error.get("ctx", {}).get("error")
    found = redact(repr(error["input"]))
    if isinstance(cause, _UnknownKey):
        return RunError(f"unknown key {join_key(key, cause.name)}; did you mean {_nearest(key, cause, root)}?")
    if isinstance(cause, _OutOfRange):
        return RunError(f"{key} must be {cause}, not {found}")
    if cause is not None:  # from a `__post_init__`
        return cause if getattr(cause, "user_facing", False) else RunError(f"{key or 'the config'}: {cause}")
    if error["type"] == "missing":
        return RunError(f"{key} is required")
    expected = [_expected(rival) for rival in rivals if _path(rival) == _path(error)]
    if all(expected):
        return RunError(f"{key} must be {' or '.join(dict.fromkeys(expected))}, not {found}")
    return RunError(f"{key} cannot be {found}: {error['msg']}")


def _path(error: Any) -> list[str]:
    return [str(step) for step in error["loc"] if not str(step).startswith(_UNION_STEP)]


def _before_any_union(error: Any) -> tuple[Any, ...]:
    for index, step in enumerate(error["loc"]):
        if str(step).startswith(_UNION_STEP):
            return error["loc"][:index]
    return error["loc"]


def _expected(error: Any) -> str:
    if error["type"] in ("literal_error", "enum"):
        return "one of " + error["ctx"]["expected"].replace("'", "").replace(" or ", ", ")
    return _EXPECTED.get(error["type"], "")


def _all_keys(schema: Any, key: str = "") -> Iterator[str]:
    for name, kind in field_types(schema).items():
        yield join_key(key, name)
        if dataclasses.is_dataclass(kind):
            yield from _all_keys(kind, join_key(key, name))


def _nearest(key: str, unknown: _UnknownKey, root: type) -> str:
    """A misspelt sibling first; else the same name in another section; else whatever is closest."""
    close = difflib.get_close_matches(unknown.name, unknown.siblings, n=1, cutoff=0.7)
    if close:
        return join_key(key, close[0])
    everywhere = [*_all_keys(root), *(join_key(key, sibling) for sibling in unknown.siblings)]
    moved = [known for known in everywhere if known.rpartition(".")[2] == unknown.name]
    return (moved or difflib.get_close_matches(join_key(key, unknown.name), everywhere, n=1, cutoff=0))[0]
