"""The options of a multiple-choice question. They are listed under the question, each behind its letter."""

import re
import string
from typing import Any

from ....errors import BadSample, DataError
from ....row import Row, as_text, is_missing, unpacked, words_of

_LIST_WORDS = {"choices", "options", "opts", "candidates", "alternatives"}
_COLUMN = re.compile(r"(?:(?:option|choice|opt)[ _-]?([a-j]|\d)|([a-j])|a(\d))")
_LETTERS = string.ascii_uppercase


def with_options(fields: Row, question: str, answer: Any) -> tuple[str, dict[str, str] | None, Any]:
    """The question with its options, the options by letter, and the answer with an option's number as its letter."""
    options = _listed(fields) or _in_columns(fields)
    if not options:
        return question, None, answer
    if len(options) > len(_LETTERS):
        raise BadSample("bad_options", f"the question has {len(options)} choices, and there are 26 letters")
    choices = {letter: _without_letter(letter, as_text(option).strip()) for letter, option in options.items()}
    lines = [f"{letter}. {text}" for letter, text in choices.items()]
    if not all(re.search(rf"\b{letter}[.:)]\s*{re.escape(text)}", question) for letter, text in choices.items()):
        question = "\n".join([question.rstrip(), *lines]).lstrip()
    return question, choices, _as_option(answer, options)


def option_fields(fields: Row) -> list[str]:
    return [name for name in fields if name in fields.used and (_lists_options(name) or _COLUMN.fullmatch(name))]


def _lists_options(name: str) -> bool:
    words = words_of(name)
    is_plural = words & _LIST_WORDS or words in ({"choice", "list"}, {"option", "list"})
    return bool(is_plural) and words <= _LIST_WORDS | {"answer", "multiple", "multi", "choice", "option", "list"}


def _listed(fields: Row) -> dict[str, Any]:
    name = next(filter(_lists_options, fields), None)
    if name is None:
        return {}
    value = unpacked(fields[name])
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC's {"label": [...], "text": [...]}
        columns = fields.open(name, value)
        return dict(zip(map(str, columns.get("label", _LETTERS)), columns["text"], strict=False))
    if isinstance(value, dict):
        return {str(letter).upper(): option for letter, option in value.items() if not is_missing(option)}
    if not isinstance(value, list) or any(isinstance(option, dict | list | bytes) for option in value):
        raise BadSample("bad_options", f"{fields.path_of(name)} must be a list of texts, not {value!r:.80}")
    value = [option for option in value if not is_missing(option)]
    return {_LETTERS[index] if index < len(_LETTERS) else str(index): option for index, option in enumerate(value)}


def _in_columns(fields: Row) -> dict[str, Any]:
    """`A`, `B`, ..., or `option_a`, `choice1`, `a0` and so on. Alone, `a` is an answer and `i` VideoChat's."""
    marks = {name: found.group(found.lastindex or 0) for name in fields if (found := _COLUMN.fullmatch(name))}
    if "h" not in marks:
        marks.pop("i", None)
    names = sorted(marks, key=marks.__getitem__)
    if len(names) < 2:
        return {}
    lettered = all(mark.isalpha() for mark in marks.values())
    if lettered and [marks[name] for name in names[:2]] != ["a", "b"]:
        return {}
    letters = [marks[name].upper() for name in names] if lettered else _LETTERS
    return {letter: fields[name] for letter, name in zip(letters, names, strict=False)}


def _without_letter(letter: str, option: str) -> str:
    return re.sub(rf"^\(?{re.escape(letter)}[.:)]\s+", "", option)


def _as_option(answer: Any, options: dict[str, Any]) -> Any:
    """A letter or an option's text stays as it is. A number counts the options from 0."""
    texts = [str(option).strip() for option in options.values()]
    if isinstance(answer, str) and answer.strip().isdecimal() and answer.strip() not in [*texts, *options]:
        answer = int(answer)
    if isinstance(answer, float) and answer.is_integer() and str(answer) not in texts:
        answer = int(answer)  # pandas makes floats of a column with gaps
    if not isinstance(answer, int) or isinstance(answer, bool):
        return answer
    is_index = 0 <= answer < len(options)
    if str(answer) in texts and not (is_index and all(isinstance(option, str) for option in options.values())):
        if is_index and texts.index(str(answer)) != answer:
            raise BadSample("bad_options", f"the answer {answer} is both an option and the number of another one")
        return answer
    if answer == len(options):
        raise DataError(
            f"a question with {answer} choices has the answer {answer}, so its file counts them from 1, and they are "
            "read as counted from 0: give the answers as letters"
        )
    if not is_index:
        raise BadSample("bad_options", f"the answer {answer} is none of the {len(options)} choices")
    return list(options)[answer]
