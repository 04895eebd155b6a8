"""A conversation to token ids under the model's own chat template, with the span of each answer.

Answers are found by marks that travel through the template with them, so nothing depends on token ids or role
names. Control tokens inside a dataset's text travel in disguise too, and come out as plain text.
"""

import bisect
import copy
import functools
import re
from typing import Any, NamedTuple

import jinja2

from ...errors import BadSample, DataError
from .dialects import Turn

# Unicode reserves these for a program's internal use.
_OPEN, _CLOSE, _DISGUISE = "\ufdd0", "\ufdd1", "\ufdd2"
_RESERVED = re.compile("[\ufdd0-\ufdd2]")
_STAND_IN = 'An "é" &\n\\ z'  # a template that rewrites answers will not leave this whole
_MOST_REMEMBERED, _LONGEST_PROMPT = 1024, 8192
_MARKS = re.compile("([\ufdd0\ufdd1])")


@functools.cache
def _compiled(template: str) -> Any:
    """Compiled as `apply_chat_template` does it, without its cost on every call."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    return _compile_jinja_template(template)


class Tokens(NamedTuple):
    ids: list[int]
    answers: list[tuple[int, int]]  # the token range of each assistant turn, with its end token


class Chat:
    def __init__(self, processor: Any) -> None:
        tokenizer = processor.tokenizer
        template = processor.chat_template or tokenizer.chat_template
        if not template:
            raise DataError("the model has no chat template: describe a plain one in model.template")
        self.source: str = template["default"] if isinstance(template, dict) else template
        self.variables = tokenizer.special_tokens_map
        self.replace_placeholders = processor.get_text_with_replacements
        placeholders = [getattr(processor, f"{kind}_token", None) for kind in ("image", "video")]
        self.encoder = copy.deepcopy(tokenizer.backend_tokenizer)
        self.encoder.no_padding()
        self.encoder.no_truncation()
        added = self.encoder.get_added_tokens_decoder().values()
        controls = {token.content for token in added if token.special or token.content in placeholders}
        self.controls = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))))
        self._frames: dict[object, list[str]] = {}
        self._prompts: dict[str, tuple[list[int], list[int]]] = {}
        self._splits_cleanly = not any(token.lstrip for token in added)
        self.plain = copy.deepcopy(self.encoder)
        self.plain.add_special_tokens(sorted(controls))
        self.plain.encode_special_tokens = True

        probe = self._render(None, [Turn("user", ["?"]), Turn("assistant", ["!"])])
        self.bos = (
            tokenizer.bos_token
            if tokenizer("").input_ids[:1] == [tokenizer.bos_token_id] and not probe.startswith(tokenizer.bos_token)
            else ""
        )
        ending = self.controls.search(probe, probe.find(_CLOSE)) if _CLOSE in probe else None
        if ending is None:
            raise DataError(
                "the chat template does not end an assistant turn with a special token: describe one in model.template"
            )
        self.end_of_turn = probe[probe.index(_CLOSE) + 1 : ending.end()]
        self.stop_id: int = self.encoder.token_to_id(ending.group())

    def count(self, text: str) -> int:
        return len(self.plain.encode(text, add_special_tokens=False))

    def encode(self, system: str | None, turns: list[Turn], expansions: list[tuple[str, str]]) -> Tokens:
        """`expansions` gives each medium's kind, and the text that takes the place of its placeholder."""
        text = self._expand(self.bos + (self._from_frame(system, turns) or self._render(system, turns)), expansions)
        text, spans = self._answers(text)
        if len(spans) != sum(turn.role == "assistant" for turn in turns):
            raise BadSample("bad_conversation", "the chat template leaves out an assistant turn")
        # Tokenizers split at control tokens, so the text before the answer's header is the same for every answer.
        cut = max(
            (match.start() for match in self.controls.finditer(text, max(0, spans[0][0] - 64), spans[0][0])), default=0
        )
        cut = cut if self._splits_cleanly and cut < _LONGEST_PROMPT else 0
        if (head := text[:cut]) not in self._prompts:
            _make_room(self._prompts)[head] = self._tokenize(head)
        (ids, ends), (more_ids, more_ends) = self._prompts[head], self._tokenize(text[cut:])
        ids, ends = ids + more_ids, ends + [cut + end for end in more_ends]
        return Tokens(
            ids, [(bisect.bisect_right(ends, start), bisect.bisect_left(ends, end) + 1) for start, end in spans]
        )

    def _from_frame(self, system: str | None, turns: list[Turn]) -> str | None:
        """A prompt that comes again and again is rendered once, and a plain answer is set into it."""
        answer = turns[-1].text
        if len(turns) != 2 or "<" in answer or answer != answer.strip():  # templates trim, and look for tags
            return None
        key = system, tuple(part if isinstance(part, str) else (part.kind,) for part in turns[0].parts)
        if key not in self._frames:
            _make_room(self._frames)[key] = self._render(system, [turns[0], Turn("assistant", [_STAND_IN])]).split(
                _mark(_STAND_IN)
            )
        frame = self._frames[key]
        return _mark(self._disguise(answer)).join(frame) if len(frame) == 2 else None

    def _render(self, system: str | None, turns: list[Turn]) -> str:
        messages = []
        for turn in [Turn("system", [system]), *turns] if system else turns:
            parts = (
                [_mark(self._disguise(turn.text))]
                if turn.role == "assistant"
                else [self._disguise(p) if isinstance(p, str) else p for p in _joined(turn)]
            )
            content = [
                {"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind} for part in parts
            ]
            messages.append({"role": turn.role, "content": content or [{"type": "text", "text": ""}]})
        try:
            return _compiled(self.source).render(messages=messages, add_generation_prompt=False, **self.variables)
        except jinja2.TemplateError as error:
            raise BadSample("bad_conversation", f"the chat template refuses it: {error}") from None

    def _disguise(self, text: str) -> str:
        return self.controls.sub(lambda match: _DISGUISE.join(match.group()), _RESERVED.sub("\ufffd", text))

    def _expand(self, text: str, expansions: list[tuple[str, str]]) -> str:
        images, videos = (
            [expansion for kind, expansion in expansions if kind == wanted] for wanted in ("image", "video")
        )
        (text,), replaced = self.replace_placeholders([text], images, videos)
        if sum(map(len, replaced)) != len(expansions):
            raise BadSample("bad_conversation", "the chat template leaves out an image or video")
        return text

    def _answers(self, marked: str) -> tuple[str, list[tuple[int, int]]]:
        """The text without marks, and the character range of each answer up to its end token."""
        text, found, start = "", [], None
        for piece in _MARKS.split(marked):
            if piece == _OPEN and start is None:
                start = len(text)
            elif piece == _CLOSE and start is not None:
                found.append((start, len(text)))
                start = None
            elif piece not in (_OPEN, _CLOSE):
                text += piece
        spans = []
        for start, end in found:
            if "</think>" in text[start:end] and text[:start].rstrip().endswith(
                "<think>"
            ):  # the answer brings its own reasoning
                start = text.rindex("<think>", 0, start)
            if (stop := text.find(self.end_of_turn, end)) >= 0:
                spans.append((start, stop + len(self.end_of_turn)))
        return text, spans

    def _tokenize(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and the character at which each token ends."""
        if _DISGUISE not in text:
            encoding = self.encoder.encode(text, add_special_tokens=False)
            return encoding.ids, [end for _, end in encoding.offsets]
        ids, ends, at = [], [], 0
        for match in [*self.controls.finditer(text), None]:
            stop = match.start() if match else len(text)
            places = [index for index in range(at, stop) if text[index] != _DISGUISE]
            encoding = self.plain.encode(text[at:stop].replace(_DISGUISE, ""), add_special_tokens=False)
            ids += encoding.ids + ([self.encoder.token_to_id(match.group())] if match else [])
            ends += [places[max(0, end - 1)] + 1 for _, end in encoding.offsets] + ([match.end()] if match else [])
            at = match.end() if match else stop
        return ids, ends


def _make_room(cache: dict[Any, Any]) -> dict[Any, Any]:
    if len(cache) >= _MOST_REMEMBERED:
        cache.clear()
    return cache


def _joined(turn: Turn) -> list[Any]:
    """Neighbouring texts as one, so that no control token can be spelled across two parts."""
    parts: list[Any] = []
    for part in turn.parts:
        if parts and isinstance(part, str) and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return parts


def _mark(answer: str) -> str:
    """The marks sit inside the outer white space and inside a thinking block, which templates trim or drop."""
    body = answer.strip()
    lead = answer[: answer.index(body)]
    thought = re.match(r"(<think>\s*)(.*</think>\s*)(.+)", body, re.DOTALL)
    marked = _OPEN + body
    if thought:
        inside = "" if thought[2].startswith("</think>") else _OPEN
        marked = thought[1] + inside + thought[2] + _OPEN + thought[3]
    elif "</think>" in body:
        marked = _OPEN + re.sub(r"(.*</think>\s*)", rf"\1{_OPEN}", body, count=1, flags=re.DOTALL)
    return lead + marked + _CLOSE + answer[len(lead) + len(body) :]
