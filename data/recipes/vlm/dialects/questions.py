"""Rows whose question and answer are fields of their own."""

import functools
import re
from typing import Any

from ....errors import BadSample
from ....media.kinds import medium_kind
from ....row import Row, as_text, unpacked, words_of
from ....sample import Sample
from ..conversation import Conversation, Turn
from .answers import answer_field, answer_values, find_answer, most_common, read_answer, refuse_answer_in_pieces
from .names import ranked
from .options import option_fields, with_options
from .turns import holds_turns, read_turns

# In order of precedence. The loose ones also name things that ask nothing: a search query, a generator's prompt.
_QUESTIONS = ("question", "questions", "problem", "q", "ques", "instruction")
_LOOSE_QUESTIONS = ("prompt", "query", "input", "inputs", "user", "human", "request", "prefix")
_QUESTION_EXTRAS = frozenset({"text", "txt", "user", "input", "content", "str", "statement"})
_ASKS = re.compile(
    r"[?\uff1f]|<(image|video)>|^\W*(describe|what|which|who|where|when|why|how|write|give|provide|explain|tell|list|"
    r"identify|generate|caption|summari[sz]e|transcribe|read|count|name|find|answer|extract|convert|please)\b",
    re.IGNORECASE,
)
_ABOUT_THE_MEDIUM = {"caption", "captions", "txt", "title", "description", "alt", "comment", "name", "url"}
_ABOUT_A_QUESTION = {"id", "ids", "type", "types", "category", "source", "index", "idx", "family", "language", "lang"}


def find_question(sample: Sample) -> str | None:
    """The name of the row's question, if it has one."""
    row = sample.row
    if chosen := sample.chosen("question"):
        return chosen if row.follow(chosen) is not None else None
    taken = {sample.chosen("text"), sample.chosen("answer"), *sample.roles.get("image", ())}
    names = [name for name in ranked(row, _QUESTIONS + _LOOSE_QUESTIONS, _QUESTION_EXTRAS) if name not in taken]
    if "prompt" in names and holds_turns(unpacked(row.peek("prompt"))):
        return "prompt"
    for name in names:
        value = row.peek(name)
        if isinstance(value, str | bytes | list) and _is_question(sample, name, value):
            return name
    if "text" in row and "text" not in taken and "question_id" in row:  # LLaVA's evaluation files
        return "text"
    if (answer := answer_field(sample)) and answer not in ("label", "labels", sample.chosen("text")):
        asking = [name for name in _asking_fields(row, anywhere=True) if name not in taken and name != answer]
        return asking[0] if len(asking) == 1 else None
    return None


def _is_question(sample: Sample, name: str, value: str | bytes | list[Any]) -> bool:
    if not words_of(sample.row.spelled(name)).isdisjoint(_QUESTIONS) or isinstance(value, list):
        return True
    is_captioned = sample.chosen("text") or sample.row.first("captions", "txt", "caption", "text")
    answer = answer_field(sample)
    is_answered = answer is not None and answer not in ("label", "labels", sample.chosen("text"))
    return not is_captioned or is_answered or bool(_ASKS.search(as_text(value)))


def refuse_unnamed_question(sample: Sample, captions: list[str]) -> None:
    """A row with a question is never a caption row, even if nothing but a question mark shows it."""
    row = sample.row
    asking = [name for name in _asking_fields(row) if row.peek(name).strip() not in captions]
    asking += [name for name in row if _names_a_question(row.spelled(name)) and _is_unread(row, name)]
    if asking:
        raise BadSample(
            "unread_field",
            f"{row.spelled(asking[0])} holds a question, so this is no caption row: "
            "name it in the source's question_field, or in its ignore_fields",
        )
    answer = row.first("answer", "answers")
    if isinstance(row.peek("label"), str) and captions[0].endswith("?"):
        answer = answer or "label"
    if answer and sample.roles.get("text") == ["text"] and not sample.chosen("text"):
        raise BadSample(
            "unread_field",
            f"beside {answer}, text may be a question and not a caption: name it in question_field or text_field",
        )


@functools.lru_cache(maxsize=4096)
def _names_a_question(name: str) -> bool:
    """`question_en` and `vqa_question` do, and `question_type` does not."""
    words = words_of(name)
    return bool(words & {"question", "questions", "instruction"}) and not words & _ABOUT_A_QUESTION


def _is_unread(row: Row, name: str) -> bool:
    return name not in row.used and isinstance(row.peek(name), str | bytes | list | dict)


def _asking_fields(row: Row, anywhere: bool = False) -> list[str]:
    return [
        name
        for name, value in row.items()
        if isinstance(value, str)
        and ("?" in value or "\uff1f" in value)
        and (anywhere or value.rstrip()[-1] in "?\uff1f")
        and "://" not in value
        and any(map(str.isalpha, value))  # LAION writes "?" for an unknown licence
        and not value.startswith(("{", "["))
        and words_of(row.spelled(name)).isdisjoint(_ABOUT_THE_MEDIUM)
    ]


def flat_turns(sample: Sample, name: str, answered: bool = True) -> Conversation:
    """The question in the field `name`, after its `history`. With `answered`, also the row's answer, if it has one."""
    row, value = sample.row, sample.row.follow(name)
    sample.roles["question"] = [name]
    if holds_turns(unpacked(value)):
        found = read_turns(sample, name, value)
        answer = find_answer(sample) if answered else None
    else:
        question = _question_text(sample, name, value)
        answer_name = answer_field(sample, name) if answered else None
        values = answer_values(sample, answer_name)
        question, choices, first = with_options(row, question, values[0] if len(values) == 1 else None)
        if choices:
            sample.roles["options"] = option_fields(row)
        refuse_answer_in_pieces(answer_name, values, choices)
        answer = read_answer(sample, answer_name, [first] if len(values) == 1 else values)
        found = Conversation([*_history(sample), Turn("user", [question])], choices=choices)
    if answer:
        found.turns += answer.turns
        found.references = answer.references
    return found


def listed_pairs(sample: Sample, name: str) -> Conversation | None:
    """`questions` and `answers` as two lists of one length."""
    questions = sample.row.follow(name)
    if not isinstance(questions, list) or holds_turns(questions):
        return None
    answer_name = answer_field(sample, name)
    answers = sample.row.follow(answer_name) if answer_name else None
    if len(questions) == 1:
        return None
    if not answer_name or not isinstance(answers, list) or len(answers) != len(questions):
        raise BadSample("bad_conversation", f"{name} lists {len(questions)} questions, and no field as many answers")
    sample.roles |= {"question": [name], "answer": [answer_name]}
    turns = []
    for question, answer in zip(questions, answers, strict=True):
        texts = [as_text(item) for item in (answer if isinstance(answer, list) else [answer])]
        turns += [Turn("user", [as_text(question)]), Turn("assistant", [most_common(texts)])]
    return Conversation(turns, independent=True, references=texts if len(texts) > 1 else [])


def _question_text(sample: Sample, name: str, value: Any) -> str:
    """What sets the scene comes before the question, and Alpaca's `input` after it."""
    row = sample.row
    texts = [other for other, text in row.items() if other != name and isinstance(text, str) and not _is_file(text)]
    before = [other for other in ("instruction", "context", "passage", "hint") if other in texts]
    taken = {name for names in sample.roles.values() for name in names} | {sample.chosen("answer")}
    after = [other for other in ("input", "inputs") if other in texts and other not in taken]
    names = sample.roles["question"] = [other for other in before if other not in taken] + [name, *after]
    value = value[0] if isinstance(value, list) else value
    return "\n".join(as_text(value if other == name else row[other]) for other in names)


def _is_file(text: str) -> bool:
    return " " not in text.strip() and medium_kind(text) is not None


def _history(sample: Sample) -> list[Turn]:
    if "history" not in sample.row:
        return []
    history = unpacked(sample.row["history"])
    sample.roles["history"] = ["history"]
    if holds_turns(history):
        return read_turns(sample, "history", history).turns
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadSample(
            "unread_field",
            f"history must list [question, answer] pairs, not {history!r:.60}. "
            "If it means something else, list it in the source's ignore_fields",
        )
    return [
        Turn(role, [as_text(text)]) for pair in history for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
