"""Rows whose question and answer are fields of their own."""

import functools
import re
from collections import Counter
from typing import Any, NamedTuple

from ....errors import BadSample
from ....row import Row, as_text, is_empty, is_missing, unpacked, words_of
from ....sample import Sample
from ..conversation import Conversation, Turn
from .options import option_fields, with_options
from .turns import holds_turns, read_reasoning, read_turns

# In order of precedence. The loose ones also name things that ask nothing: a search query, a generator's prompt.
_QUESTIONS = ("question", "questions", "problem", "q", "instruction")
_LOOSE_QUESTIONS = ("prompt", "query", "input", "user", "human", "request")
_ANSWERS = ("answer", "answers", "truth", "gt", "correct")
_RESPONSES = ("completion", "output", "response", "assistant", "reply", "gpt")
_LAST_ANSWERS = ("solution", "target", "a", "label", "labels")
_QUESTION_EXTRAS = frozenset({"text", "user", "input", "content", "str", "statement"})
_ANSWER_EXTRAS = frozenset(
    {"text", "ground", "correct", "final", "gold", "multiple", "choice", "option", "reference", "expected"}
    | {"idx", "index", "key", "letter", "content", "str"}
)
_ASKS = re.compile(
    r"[?\uff1f]|<(image|video)>|^\W*(describe|what|which|who|where|when|why|how|write|give|provide|explain|tell|list|"
    r"identify|generate|caption|summari[sz]e|transcribe|read|count|name|find|answer|extract|convert|please)\b",
    re.IGNORECASE,
)
_ABOUT_THE_MEDIUM = {"caption", "captions", "txt", "title", "description", "alt", "comment", "name", "url"}


class Answer(NamedTuple):
    turns: list[Turn]
    references: list[str]


def find_question(sample: Sample) -> str | None:
    """The name of the row's question, if it has one."""
    row = sample.row
    if chosen := sample.chosen("question"):
        return chosen if row.follow(chosen) is not None else None
    taken = {sample.chosen("text"), sample.chosen("answer"), *sample.roles.get("image", ())}
    names = [name for name in _ranked(row, _QUESTIONS + _LOOSE_QUESTIONS, _QUESTION_EXTRAS) if name not in taken]
    if "prompt" in names and holds_turns(unpacked(row.peek("prompt"))):
        return "prompt"
    for name in names:
        value = row.peek(name)
        if isinstance(value, str | bytes | list) and _is_question(sample, name, value):
            return name
    if "text" in row and "text" not in taken and "question_id" in row:  # LLaVA's evaluation files
        return "text"
    if (answer := _answer_field(sample)) and answer not in ("label", "labels", sample.chosen("text")):
        asking = [name for name in _asking_fields(row, anywhere=True) if name not in taken and name != answer]
        return asking[0] if len(asking) == 1 else None
    return None


def _is_question(sample: Sample, name: str, value: str | bytes | list[Any]) -> bool:
    if not words_of(sample.row.spelled(name)).isdisjoint(_QUESTIONS) or isinstance(value, list):
        return True
    is_captioned = sample.chosen("text") or sample.row.first("captions", "txt", "caption", "text")
    answer = _answer_field(sample)
    is_answered = answer is not None and answer not in ("label", "labels", sample.chosen("text"))
    return not is_captioned or is_answered or bool(_ASKS.search(as_text(value)))


def refuse_unnamed_question(sample: Sample, captions: list[str]) -> None:
    """A row with a question is never a caption row, even if nothing but a question mark shows it."""
    row = sample.row
    asking = [name for name in _asking_fields(row) if row.peek(name).strip() not in captions]
    if asking:
        raise BadSample(
            "unread_field",
            f"{row.spelled(asking[0])} holds a question, so this is no caption row: "
            "name it in the source's question_field, or in its ignore_fields",
        )
    answer = row.first("answer", "answers")
    if answer and sample.roles.get("text") == ["text"] and not sample.chosen("text"):
        raise BadSample(
            "unread_field",
            f"beside {answer}, text may be a question and not a caption: name it in question_field or text_field",
        )


def _asking_fields(row: Row, anywhere: bool = False) -> list[str]:
    return [
        name
        for name, value in row.items()
        if isinstance(value, str)
        and ("?" in value or "\uff1f" in value)
        and (anywhere or value.rstrip()[-1] in "?\uff1f")
        and "://" not in value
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
        answer_name = _answer_field(sample, name) if answered else None
        values = _answer_values(sample, answer_name)
        question, choices, first = with_options(row, question, values[0] if len(values) == 1 else None)
        if choices:
            sample.roles["options"] = option_fields(row)
        answer = _answer(sample, answer_name, [first] if len(values) == 1 else values)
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
    answer_name = _answer_field(sample, name)
    answers = sample.row.follow(answer_name) if answer_name else None
    if len(questions) == 1:
        return None
    if not answer_name or not isinstance(answers, list) or len(answers) != len(questions):
        raise BadSample("bad_conversation", f"{name} lists {len(questions)} questions, and no field as many answers")
    sample.roles |= {"question": [name], "answer": [answer_name]}
    turns = []
    for question, answer in zip(questions, answers, strict=True):
        texts = [as_text(item) for item in (answer if isinstance(answer, list) else [answer])]
        turns += [Turn("user", [as_text(question)]), Turn("assistant", [_most_common(texts)])]
    return Conversation(turns, independent=True, references=texts if len(texts) > 1 else [])


def find_answer(sample: Sample, beside_turns: bool = False) -> Answer | None:
    name = _answer_field(sample, "prompt")
    if beside_turns and name in ("label", "labels") and not sample.chosen("answer"):
        return None
    return _answer(sample, name, _answer_values(sample, name))


def _question_text(sample: Sample, name: str, value: Any) -> str:
    """What sets the scene comes before the question, and Alpaca's `input` after it."""
    row = sample.row
    texts = [other for other, text in row.items() if other != name and isinstance(text, str)]
    before = [other for other in ("instruction", "context", "passage", "hint") if other in texts]
    taken = {name for names in sample.roles.values() for name in names} | {sample.chosen("answer")}
    after = ["input"] if "input" in texts and "input" not in taken else []
    names = sample.roles["question"] = [other for other in before if other not in taken] + [name, *after]
    value = value[0] if isinstance(value, list) else value
    return "\n".join(as_text(value if other == name else row[other]) for other in names)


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


def _answer_field(sample: Sample, question: str = "question") -> str | None:
    """A `question` goes with an `answer`; a `prompt` or an `instruction` goes with a `completion` or an `output`."""
    row = sample.row
    if chosen := sample.chosen("answer"):
        return chosen
    order = _ANSWERS + _RESPONSES if words_of(question) & {"question", "q"} else _RESPONSES + _ANSWERS
    names = _ranked(row, order + _LAST_ANSWERS, _ANSWER_EXTRAS)
    names = [name for name in names if not (name == "a" and "b" in row) and name != "correct"]
    text_field = sample.chosen("text")
    if text_field and text_field != question and (text_field in names or not names):
        return text_field
    return names[0] if names else None


def _answer_values(sample: Sample, name: str | None) -> list[Any]:
    """The field's references as a list. It is a list of one if the field holds turns."""
    value = sample.row.follow(name) if name else None
    if name is None or is_empty(value):
        return []
    if name.endswith("s") or holds_turns(unpacked(value)):  # any other answer that looks like a list is its text
        value = unpacked(value)
    if holds_turns(value):
        return [value]
    if isinstance(value, dict) and isinstance(value.get("text") or value.get("answer"), list):  # as SQuAD has them
        value = sample.row.open(name, value).take("text", "answer")
    values = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict) for item in values):  # as VQAv2 has them
        values = [
            sample.row.open(name, item).take("answer", "text") if isinstance(item, dict) else item for item in values
        ]
        if all(map(is_missing, values)):
            raise BadSample("bad_text", f"{name} holds data, not text: give it as a string, in the form to be trained")
    return sample.named_classes(name, [item for item in values if not is_empty(item)])


def _answer(sample: Sample, name: str | None, values: list[Any]) -> Answer | None:
    if name is None or not values:
        return None
    row = sample.row
    sample.roles["answer"] = [name]
    if holds_turns(values[0]):
        turns, references = read_turns(sample, name, values[0]).turns, []
    else:
        references = [as_text(value) for value in values]
        turns = [Turn("assistant", [_most_common(references)], reasoning=read_reasoning(row))]
    if sample.chosen("text") not in (None, name) and not sample.chosen("answer"):
        raise BadSample(
            "unread_field",
            f"text_field asks for captions, and the row has a question with the answer {name}: "
            "drop text_field, or list the question in the source's ignore_fields",
        )
    other = row.first("answers") or (row.first("answer") if name in _RESPONSES else None)
    if other and other != name and not sample.chosen("answer"):
        references = [as_text(value) for value in _answer_values(sample, other)]
        sample.roles["references"] = [other]
    return Answer(turns, references)


def _most_common(references: list[str]) -> str:
    return Counter(references).most_common(1)[0][0] if references else ""


def _ranked(row: Row, words: tuple[str, ...], extras: frozenset[str]) -> list[str]:
    """The fields that are named by one of `words`, best first."""
    ranks = {name: rank for name in row if (rank := _rank(row.spelled(name), words, extras)) is not None}
    return sorted(ranks, key=ranks.__getitem__)


@functools.lru_cache(maxsize=4096)
def _rank(name: str, words: tuple[str, ...], extras: frozenset[str]) -> tuple[int, int] | None:
    own = words_of(name)
    return next(((index, len(own)) for index, word in enumerate(words) if word in own and own <= extras | {word}), None)
