"""Reasoning that stands apart from its answer's text: in a field of the turn or of the row."""

from typing import Any

from ....errors import BadSample
from ....row import Row, as_text, words_of
from ....sample import Sample
from ..conversation import Conversation

REASONING_WORDS = {"reasoning", "thinking", "think", "thought", "thoughts", "cot"}
_EXTRAS = {"content", "text", "chain", "of", "trace", "process", "steps", "inner"}
_SWITCHES = {"on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high"}  # modes, and no reasoning


def read_reasoning(fields: Row) -> str:
    """From `reasoning_content`, `thinking`, `chain_of_thought` or a field with a name like those."""
    name = _reasoning_field(fields)
    return as_text(fields[name]).strip() if name else ""


def add_reasoning_of_row(conversation: Conversation, sample: Sample) -> None:
    """Reasoning beside the row's turns, or beside its flat answer, belongs to its one answer."""
    row, answers = sample.row, [turn for turn in conversation.turns if turn.role == "assistant"]
    name = _reasoning_field(row)
    if name is None or name in row.used or not answers:
        return
    reasoning = read_reasoning(row)
    if any(reasoning == turn.reasoning or reasoning in turn.text for turn in answers):
        return  # a copy of what the turns hold
    is_flat = "answer" in sample.roles
    if (
        (len(answers) > 1 and not is_flat)
        or conversation.rejected
        or answers[-1].reasoning
        or "<think>" in answers[-1].text
    ):
        raise BadSample(
            "unread_field",
            f"{row.spelled(name)} holds reasoning, and it is not clear of which answer: move it to that turn's "
            "reasoning_content, or list it in the source's ignore_fields",
        )
    answers[-1].reasoning = reasoning
    sample.roles["reasoning"] = [name]


def split_thought(content: Any) -> tuple[str, Any]:
    """LLaMA-Factory lets a `function_call` turn open with its reasoning."""
    if isinstance(content, str) and content.lstrip().startswith("<think>") and "</think>" in content:
        thought, _, call = content.lstrip().removeprefix("<think>").partition("</think>")
        return as_text(thought).strip(), call
    return "", content


def _reasoning_field(fields: Row) -> str | None:
    for name, value in fields.items():
        words = words_of(fields.spelled(name))
        is_named_so = words & REASONING_WORDS and words <= REASONING_WORDS | _EXTRAS
        if is_named_so and isinstance(value, str) and value.strip() and value.strip().lower() not in _SWITCHES:
            return name
    return None
