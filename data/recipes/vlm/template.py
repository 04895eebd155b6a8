"""Renders a conversation with the model's own chat template, and finds each answer in the result.

Answers are found by marks that travel through the template with them, so nothing depends on token ids or role
names. A mark that does not come out shows that the template has no place for what carried it.
"""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from ...errors import BadSample, DataError
from .conversation import ToolCall, Turn
from .vocabulary import Vocabulary

# In front of a turn's reasoning, its text and its first call's name; and once at the turn's end.
_THOUGHT, _TEXT, _CALL, _CLOSE = "\ufdd3", "\ufdd0", "\ufdd4", "\ufdd1"
_MARKS = re.compile(f"([{_THOUGHT}{_TEXT}{_CALL}{_CLOSE}])")
_THINK_OPENER = re.compile(r"\s*(<think>\s*)?")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # as templates name it
_QUESTION = Turn("user", ["?"])
Tools = Sequence[dict[str, Any]]


class Answer(NamedTuple):
    """What the model writes in one assistant turn, with its end token: a range of characters, and later of tokens."""

    start: int
    end: int
    lost_reasoning: bool  # many templates drop the reasoning of all but the last turns


@functools.cache
def _compiled(template: str) -> Any:
    """Compiled as `apply_chat_template` does it, without its cost on every call."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(template)


class Template:
    def __init__(self, source: str, variables: dict[str, Any], vocabulary: Vocabulary) -> None:
        self.source, self.variables, self.disguise = source, variables, vocabulary.disguise
        self._reasoning_key = _REASONING_KEYS[0]
        self.probe = self.render(None, [_QUESTION, Turn("assistant", ["!"])])
        close = self.probe.find(_CLOSE)
        ending = vocabulary.controls.search(self.probe, close) if close >= 0 else None
        if ending is None:
            raise DataError(
                "the chat template does not end an assistant turn with a special token: describe one in model.template"
            )
        self.stop_token = ending.group()

        # What the template writes in front of reasoning and of a call. None if it has no place for them.
        self._call_opening = self._opening(Turn("assistant", [], tool_calls=[ToolCall("f", {})]), _CALL)
        for key in _REASONING_KEYS:
            self._reasoning_key = key
            self._thought_opening = self._opening(Turn("assistant", ["!"], reasoning="."), _THOUGHT)
            if self._thought_opening is not None:
                break

    def render(self, system: str | None, turns: list[Turn], tools: Tools = (), prompt: bool = False) -> str:
        """The text with its marks. With `prompt`, it ends with the template's generation prompt."""
        messages = [self._message(turn) for turn in ([Turn("system", [system]), *turns] if system else turns)]
        listed = self._disguised(list(tools)) or None
        try:
            return _compiled(self.source).render(
                messages=messages, tools=listed, add_generation_prompt=prompt, **self.variables
            )
        except jinja2.TemplateError as error:
            raise BadSample("bad_conversation", f"the chat template refuses it: {error}") from None

    def check_tools(self, turns: list[Turn], tools: Tools) -> None:
        """Templates pass over what they do not know, so it must be refused here."""
        if tools and not self._shows_tools:
            raise _no_place("tools", "the row's list of `tools`")
        if self._call_opening is None and any(turn.tool_calls for turn in turns):
            raise _no_place("tool_calls", "`tool_calls`")
        if any(turn.role == "tool" for turn in turns) and not self._shows_results:
            raise _no_place("tool_results", "the results of tools (the role `tool` or `observation`)")

    def find_answers(self, marked: str, turns: list[Turn]) -> tuple[str, list[Answer]]:
        """The text without marks, and the characters of each assistant turn in it."""
        pieces, length = _MARKS.split(marked), 0
        found: list[dict[str, int]] = [{}]  # for each turn, where its marks were
        for piece, mark in zip(pieces[::2], pieces[1::2], strict=False):
            length += len(piece)
            found[-1].setdefault(mark, length)
            if mark == _CLOSE:
                found.append({})
        text, answering = "".join(pieces[::2]), [turn for turn in turns if turn.role == "assistant"]
        if len(found) - 1 != len(answering):
            raise BadSample("bad_conversation", "the chat template leaves out or repeats an assistant turn")
        return text, [self._answer(text, turn, marks) for turn, marks in zip(answering, found, strict=False)]

    def marked_answer(self, text: str) -> str:
        return _mark_text(self.disguise(text), close=True)

    def _answer(self, text: str, turn: Turn, marks: dict[str, int]) -> Answer:
        stop = text.find(self.stop_token, marks[_CLOSE])
        if stop < 0 or (_TEXT not in marks and (split_reasoning(turn.text)[1].strip() or not turn.tool_calls)):
            raise BadSample("bad_conversation", "the chat template leaves out the text or the end of an assistant turn")
        if _THOUGHT in marks:
            start = _back_over(self._thought_opening or "", text, marks[_THOUGHT])
            opener = text.rfind("<think>", max(0, start - 32), start)
            if opener >= 0 and _THINK_OPENER.fullmatch(text, opener, start):
                start = opener
        elif _TEXT in marks:
            start = marks[_TEXT]
        else:
            start = _back_over(self._call_opening or "", text, marks[_CALL])
        lost = _THOUGHT not in marks and bool(turn.reasoning.strip() or split_reasoning(turn.text)[0].strip())
        return Answer(start, stop + len(self.stop_token), lost)

    def _message(self, turn: Turn) -> dict[str, Any]:
        if turn.role == "assistant":
            return self._assistant_message(turn)
        content = [
            {"type": "text", "text": self.disguise(part)} if isinstance(part, str) else {"type": part.kind}
            for part in _joined(turn)
        ]
        if turn.role == "tool" and all(part["type"] == "text" for part in content):
            return {"role": "tool", "content": self.disguise(turn.text)}  # which is all that some templates take
        return {"role": turn.role, "content": content or [{"type": "text", "text": ""}]}

    def _assistant_message(self, turn: Turn) -> dict[str, Any]:
        text = _mark_text(self.disguise(turn.text), close=not turn.tool_calls)
        message: dict[str, Any] = {"role": "assistant", "content": [{"type": "text", "text": text}] if text else ""}
        if turn.reasoning.strip():
            message[self._reasoning_key] = _marked(self.disguise(turn.reasoning), _THOUGHT)
        if turn.tool_calls:
            calls = [self._disguised({"name": call.name, "arguments": call.arguments}) for call in turn.tool_calls]
            calls[0]["name"] = _CALL + calls[0]["name"] + _CLOSE
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        return message

    def _disguised(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._disguised(key): self._disguised(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._disguised(item) for item in value]
        return self.disguise(value) if isinstance(value, str) else value

    def _opening(self, turn: Turn, mark: str) -> str | None:
        """What stands in front of `mark` in this turn, and not in front of a plain answer."""
        before, found, after = self._try([_QUESTION, turn]).partition(mark)
        if not found or self.stop_token not in after:
            return None
        return before[len(os.path.commonprefix([before, self.probe])) :]  # noqa: RUF071 (they are no paths)

    @functools.cached_property
    def _shows_tools(self) -> bool:
        function = {"name": "a_probe", "description": ".", "parameters": {"type": "object", "properties": {}}}
        return "a_probe" in self._try([_QUESTION], [{"type": "function", "function": function}])

    @functools.cached_property
    def _shows_results(self) -> bool:
        call = Turn("assistant", [], tool_calls=[ToolCall("f", {})])
        return self._call_opening is not None and "a_probe" in self._try([_QUESTION, call, Turn("tool", ["a_probe"])])

    def _try(self, turns: list[Turn], tools: Tools = ()) -> str:
        try:
            return self.render(None, turns, tools)
        except (BadSample, TypeError):  # a template may stumble over a message that it was not written for
            return ""


def without_marks(text: str) -> str:
    return _MARKS.sub("", text)


def split_reasoning(text: str) -> tuple[str, str]:
    """The reasoning that an answer brings in a `<think>` block, and the rest."""
    head, _, answer = text.rpartition("</think>")
    return head.strip().removeprefix("<think>"), answer


def no_place_for_reasoning() -> BadSample:
    return _no_place("reasoning", "reasoning (`reasoning_content`, `reasoning` or `thinking`)")


def _no_place(name: str, what: str) -> BadSample:
    return BadSample(
        f"no_place_for_{name}",
        f"the model's chat template has no place for {what}. Use a model whose template has one, "
        "or leave the field out on purpose with the source's ignore_fields",
    )


def _mark_text(text: str, close: bool) -> str:
    """The marks sit inside the outer white space and inside a thinking block, which templates trim or drop."""
    head, closer, answer = text.rpartition("</think>")
    if closer:
        thought = _THINK_OPENER.sub("", head, count=1)
        head = head.removesuffix(thought) + _marked(thought, _THOUGHT) + closer
    if close and not answer.strip():
        return head + answer + _TEXT + _CLOSE
    return head + _marked(answer, _TEXT, _CLOSE if close else "")


def _marked(text: str, before: str, after: str = "") -> str:
    body = text.strip()
    return text.replace(body, before + body + after, 1) if body else text


def _back_over(opening: str, text: str, position: int) -> int:
    return position - len(opening) if text.endswith(opening, 0, position) else position


def _joined(turn: Turn) -> list[Any]:
    """Neighbouring texts as one, so that no control token can be spelled across two parts."""
    parts: list[Any] = []
    for part in turn.parts:
        if parts and isinstance(part, str) and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return parts
