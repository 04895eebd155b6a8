"""Rows as the readers of layouts see them. Nothing is decoded or tokenized, so these are fast."""

from data.recipes.vlm.dialects import read_conversation
from data.recipes.vlm.settings import VLMSource
from data.sample import Sample

ASKED = {"role": "user", "content": "Colour?"}
ANSWERED = {"role": "assistant", "content": "red"}
CHAT = {"messages": [ASKED, ANSWERED]}


def sample_of(row, folder="", **source):
    return Sample("key", row, "the test", str(folder), source="rows", config=VLMSource("", **source))


def read(row, folder="", **source):
    return read_conversation(sample_of(row, folder, **source))


def spelled(turns):
    """As in `user: [a.jpg]Colour? | assistant: red`. An answer that is only context has the role `context`."""

    def part(value):
        if isinstance(value, str):
            return value
        return f"[{value.value}]" if len(str(value.value)) < 60 else f"[held {value.kind}]"

    def turn(value):
        reasoning = f"({value.reasoning}) " if value.reasoning else ""
        calls = "".join(f"<{call.name} {call.arguments}>" for call in value.tool_calls)
        return f"{value.role if value.train else 'context'}: {reasoning}{''.join(map(part, value.parts))}{calls}"

    return " | ".join(map(turn, turns))


def said(row, folder="", **source):
    return spelled(read(row, folder, **source).turns)
