"""A conversation to the token ids that the stock processor would give, with the range of each answer."""

import bisect
import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...errors import BadSample, DataError
from .conversation import Turn
from .template import Answer, Template, Tools, split_reasoning, without_marks
from .vocabulary import Vocabulary, without_disguise

_STAND_IN = 'An "é" &\n\\ z'  # a template that rewrites answers will not leave this whole
_MOST_REMEMBERED, _LONGEST_REMEMBERED = 1024, 8192  # prompts, and characters in one
Expansions = list[tuple[str, str]]  # each medium's kind, and the text that takes the place of its placeholder


class Tokens(NamedTuple):
    ids: list[int]  # whole, unless there are more than were asked for
    answers: list[Answer]  # one for each assistant turn


class Chat:
    def __init__(self, processor: Any, enable_thinking: bool | None = None) -> None:
        tokenizer = processor.tokenizer
        source = processor.chat_template or tokenizer.chat_template
        if not source:
            raise DataError("the model has no chat template: describe a plain one in model.template")
        source = source["default"] if isinstance(source, dict) else source
        variables = dict(tokenizer.special_tokens_map)
        if enable_thinking is not None:
            variables["enable_thinking"] = enable_thinking
        self.vocabulary = Vocabulary(processor, source)
        self.template = Template(source, variables, self.vocabulary)
        self.stop_id: int = self.vocabulary.encoder.token_to_id(self.template.stop_token)
        self.content_ids = self.vocabulary.content_ids  # special tokens that an answer may hold, such as box tokens
        adds_bos = tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]
        self._bos = tokenizer.bos_token if adds_bos and not self.template.probe.startswith(tokenizer.bos_token) else ""
        self._replace_placeholders = processor.get_text_with_replacements
        self._rendered_prompts: dict[object, str] = {}
        self._expanded_prompts: dict[object, list[str]] = {}
        self._tokenized_prompts: dict[str, tuple[list[int], list[int]]] = {}

    def count(self, text: str, most: int) -> int:
        """The text's tokens; a count above `most` may be short of the true one."""
        return len(self.vocabulary.tokenize(self.vocabulary.disguise(text), most)[0])

    def decode(self, ids: Iterable[int]) -> str:
        """An answer's text. Content tokens stay, and control tokens go."""
        return self.vocabulary.decode(ids)

    def encode(self, system: str | None, turns: list[Turn], tools: Tools, expansions: Expansions, most: int) -> Tokens:
        """Tokenizing may stop after `most` tokens. Answers further on then lie at the end of the ids."""
        marked = None if tools else self._from_remembered_prompt(system, turns, expansions)
        if marked is None:
            self.template.check_tools(turns, tools)
            marked = self._expand(self.template.render(system, turns, tools), expansions)
        text, answers = self.template.find_answers(marked, turns)
        ids, ends = self._tokenize(text, answers[0].start, most)
        ranges = [
            Answer(bisect.bisect_right(ends, start), bisect.bisect_left(ends, end) + 1, lost_reasoning)
            for start, end, lost_reasoning in answers
        ]
        return Tokens(ids, ranges)

    def prompt(
        self, system: str | None, turns: list[Turn], tools: Tools, expansions: Expansions, most: int
    ) -> list[int]:
        """The template's generation prompt after these turns."""
        self.template.check_tools(turns, tools)
        text = self._expand(without_marks(self.template.render(system, turns, tools, prompt=True)), expansions)
        return self._tokenize(text, len(text), most)[0]

    def answer_text(self, turn: Turn) -> str:
        """What a model should write for this turn, after any reasoning. Calls are in the template's own form."""
        text = split_reasoning(turn.text)[1].strip()
        if not turn.tool_calls:
            return text
        turns = [Turn("user", ["?"]), dataclasses.replace(turn, parts=[text], reasoning="")]
        self.template.check_tools(turns, ())
        rendered, (answer,) = self.template.find_answers(self.template.render(None, turns), turns)
        return without_disguise(rendered[answer.start : answer.end].removesuffix(self.template.stop_token)).strip()

    def _from_remembered_prompt(self, system: str | None, turns: list[Turn], expansions: Expansions) -> str | None:
        """A prompt that comes again and again is rendered and expanded once, and a plain answer is set into it."""
        if len(turns) != 2 or turns[1].reasoning or turns[1].tool_calls:
            return None
        question, answer = turns[0], turns[1].text
        if "<" in answer or answer != answer.strip():  # templates trim, and look for tags
            return None
        key = system, tuple(part if isinstance(part, str) else (part.kind,) for part in question.parts)
        if (halves := self._expanded_prompts.get((key, *expansions))) is None:
            if (rendered := self._rendered_prompts.get(key)) is None:
                rendered = self.template.render(system, [question, Turn("assistant", [_STAND_IN])])
                if len(rendered) < _LONGEST_REMEMBERED:
                    _remember(self._rendered_prompts, key, rendered)
            expanded = self._expand(rendered, expansions)
            halves = expanded.split(self.template.marked_answer(_STAND_IN))
            if len(expanded) < _LONGEST_REMEMBERED:
                _remember(self._expanded_prompts, (key, *expansions), halves)
        return self.template.marked_answer(answer).join(halves) if len(halves) == 2 else None

    def _expand(self, text: str, expansions: Expansions) -> str:
        images = [expansion for kind, expansion in expansions if kind == "image"]
        videos = [expansion for kind, expansion in expansions if kind == "video"]
        (text,), replaced = self._replace_placeholders([self._bos + text], images, videos)
        if sum(map(len, replaced)) != len(expansions):
            raise BadSample("bad_conversation", "the chat template leaves out an image or video")
        return text

    def _tokenize(self, text: str, first_answer: int, most: int) -> tuple[list[int], list[int]]:
        """Tokenizers split at control tokens, so the tokens in front of the first answer's header can be remembered."""
        header = list(self.vocabulary.controls.finditer(text, max(0, first_answer - 64), first_answer))
        cut = header[-1].start() if header else 0
        if not self.vocabulary.splits_cleanly or cut >= _LONGEST_REMEMBERED:
            cut = 0
        if (known := self._tokenized_prompts.get(text[:cut])) is None:
            known = self.vocabulary.tokenize(text[:cut], _LONGEST_REMEMBERED)
            _remember(self._tokenized_prompts, text[:cut], known)
        ids, ends = self.vocabulary.tokenize(text[cut:], most)
        return known[0] + ids, known[1] + [cut + end for end in ends]


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= _MOST_REMEMBERED:
        cache.clear()
    cache[key] = value
