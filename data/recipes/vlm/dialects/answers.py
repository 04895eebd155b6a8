"""An answer that is a field of its own: one text, several references, or turns."""

from collections import Counter
from typing import Any, NamedTuple

from ....errors import BadSample
from ....row import as_text, is_empty, is_missing, unpacked, words_of
from ....sample import Sample
from ..conversation import Turn
from .names import ranked
from .turns import holds_turns, read_turns

# In order of precedence.
_ANSWERS = ("answer", "answers", "ans", "truth", "gt", "correct")
_RESPONSES = ("completion", "output", "outputs", "response", "assistant", "reply", "gpt")
_LAST_ANSWERS = ("solution", "target", "targets", "suffix", "a", "label", "labels")
_ANSWER_EXTRAS = frozenset(
    {"text", "txt", "ground", "correct", "final", "gold", "multiple", "choice", "option", "reference", "expected"}
    | {"idx", "index", "key", "letter", "content", "str"}
)


class Answer(NamedTuple):
    turns: list[Turn]
    references: list[str]


def find_answer(sample: Sample, beside_turns: bool = False) -> Answer | None:
    name = answer_field(sample, "prompt")
    if beside_turns and name in ("label", "labels") and not sample.chosen("answer"):
        return None
    return read_answer(sample, name, answer_values(sample, name))


def answer_field(sample: Sample, question: str = "question") -> str | None:
    """A `question` goes with an `answer`; a `prompt` or an `instruction` goes with a `completion` or an `output`."""
    row = sample.row
    if chosen := sample.chosen("answer"):
        return chosen
    order = _ANSWERS + _RESPONSES if words_of(question) & {"question", "q"} else _RESPONSES + _ANSWERS
    names = ranked(row, order + _LAST_ANSWERS, _ANSWER_EXTRAS)
    names = [name for name in names if not (name == "a" and "b" in row) and name != "correct"]
    text_field = sample.chosen("text")
    if text_field and text_field != question and (text_field in names or not names):
        return text_field
    return names[0] if names else None


def answer_values(sample: Sample, name: str | None) -> list[Any]:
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


def read_answer(sample: Sample, name: str | None, values: list[Any]) -> Answer | None:
    if name is None or not values:
        return None
    row = sample.row
    sample.roles["answer"] = [name]
    if holds_turns(values[0]):
        turns, references = read_turns(sample, name, values[0]).turns, []
    else:
        references = [as_text(value) for value in values]
        turns = [Turn("assistant", [most_common(references)])]
    if sample.chosen("text") not in (None, name) and not sample.chosen("answer"):
        raise BadSample(
            "unread_field",
            f"text_field asks for captions, and the row has a question with the answer {name}: "
            "drop text_field, or list the question in the source's ignore_fields",
        )
    other = row.first("answers") or (row.first("answer") if name in _RESPONSES else None)
    if other and other != name and not sample.chosen("answer"):
        references = [as_text(value) for value in answer_values(sample, other)]
        sample.roles["references"] = [other]
    return Answer(turns, references)


def most_common(references: list[str]) -> str:
    return Counter(references).most_common(1)[0][0] if references else ""


def refuse_answer_in_pieces(name: str | None, values: list[Any], choices: dict[str, str] | None) -> None:
    """One reference of a list is trained. That would be wrong for a box, or for several ticked options."""
    counts = Counter(map(str, values))
    if name is None or len(counts) < 2 or 2 * max(counts.values()) > len(values):
        return
    are_coordinates = not name.endswith("s") and len(values) in (2, 4) and not any(isinstance(v, str) for v in values)
    if are_coordinates or (choices and counts.keys() <= choices.keys()):
        raise BadSample(
            "bad_text",
            f"{name}={values!r:.60} may be one answer in pieces, and a list is read as references of which one is "
            "trained: give it as a string, in the form to be trained",
        )
