"""Tool lists and tool calls of every dialect, in the one form that chat templates take."""

import json
from typing import Any

from ....errors import BadSample
from ....row import Row, as_text, unpacked, words_of
from ....sample import Sample
from ..conversation import ToolCall

_LIST_WORDS = {"tools", "functions", "tool", "function"}
_LIST_EXTRAS = {"available", "list", "definitions", "schemas", "specs", "json"}


def read_tools(sample: Sample) -> list[dict[str, Any]]:
    """As OpenAI lists them: `{"type": "function", "function": {"name", "description", "parameters"}}`."""
    row = sample.row
    name = next((name for name, value in row.items() if _lists_tools(row.spelled(name), value)), None)
    if name is None:
        return []
    tools = unpacked(row[name])
    tools = [unpacked(tool) for tool in tools] if isinstance(tools, list) else [tools]
    if tools:
        sample.roles["tools"] = [name]
    return [_tool(_as_written(tool, row.peek(name), sample), name) for tool in tools]


def _lists_tools(name: str, value: Any) -> bool:
    words = words_of(name)
    if not (words & _LIST_WORDS and words <= _LIST_WORDS | _LIST_EXTRAS):
        return False
    return words == {"tools"} or isinstance(unpacked(value), list)  # a `tool` may just name what made the row


def _tool(tool: Any, name: str) -> dict[str, Any]:
    wrapped = isinstance(tool, dict) and isinstance(unpacked(tool.get("function")), dict)
    function = unpacked(tool["function"]) if wrapped else tool
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadSample("bad_tools", f"{name} must list functions that each have a name, not {tool!r:.120}")
    function = {"parameters" if key == "input_schema" else key: value for key, value in function.items()}
    if "parameters" in function:
        function["parameters"] = unpacked(function["parameters"])
    if wrapped:
        return ({} if "type" in tool else {"type": "function"}) | tool | {"function": function}
    function.pop("type", None)
    return {"type": "function", "function": function}


def read_calls(owner: Row, name: str, value: Any, sample: Sample) -> list[ToolCall]:
    """The calls in the field `name` of a turn or part: one or a list, as mappings or as JSON."""
    if isinstance(value, Row):
        return [_call(value, sample)]
    if isinstance(value, str):
        value = unpacked(value.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))
    calls = [unpacked(call) for call in value] if isinstance(value, list) else [value]
    if not all(isinstance(call, dict) for call in calls):
        raise BadSample("bad_tools", f"{owner.path_of(name)} must hold a name and arguments as JSON: {value!r:.80}")
    return [_call(owner.open(name, call), sample) for call in calls]


def _call(call: Row, sample: Sample) -> ToolCall:
    call.take("id")  # it only ties a result to its call
    if isinstance(function := unpacked(call.peek("function")), dict):
        call.take("type")
        call = call.open("function", function)
    name, given = call.get("name"), call.take("arguments", "parameters", "args", "input")
    if not isinstance(name, str) or (given is None and next(call.unused(), None)):
        fields = ", ".join(map(call.path_of, call))
        raise BadSample("bad_tools", f"a tool call needs a name and arguments; it has {fields}")
    arguments = {} if given is None or given == "" else unpacked(given)
    if not isinstance(arguments, dict):
        raise BadSample("bad_tools", f"{call.path}arguments of {name} are not a JSON object: {given!r:.80}")
    return ToolCall(as_text(name), _as_written(arguments, given, sample))


def as_json(data: Any, sample: Sample) -> str:
    """A tool's result that is given as data, as a template would write it."""
    try:
        return json.dumps(_as_written(data, data, sample), ensure_ascii=False)
    except TypeError as error:
        raise BadSample("bad_tools", f"a tool's result cannot be written as JSON ({error})") from None


def _as_written(value: Any, stored: Any, sample: Sample) -> Any:
    """A table gives each struct the fields of all other rows too, as nulls. JSON in a string has only its own."""
    is_text = isinstance(stored, str) or (isinstance(stored, list) and all(isinstance(item, str) for item in stored))
    return _without_nulls(value) if sample.columnar and not is_text and "json" not in sample.row else value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
