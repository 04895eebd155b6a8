"""Flags that say whether a turn or a row is to be trained. A flag is told by the words of its name and by its value.

One whose meaning is clear is honoured. One that might forbid training, but not clearly, refuses its row by name.
"""

import functools
import re
from typing import Any, NamedTuple

from ....errors import BadSample
from ....row import Row, Unused, words_of
from ....sample import Sample
from ..conversation import Conversation

_TRAINS = {"loss", "train", "trainable", "trained", "training", "learn", "supervise", "supervised", "weight", "weights"}
_GOOD = {
    "label",
    "labels",
    "kto",
    "desirable",
    "good",
    "correct",
    "accepted",
    "preferred",
    "chosen",
    "approved",
    "keep",
}
_FORBIDS = {"masked", "ignore", "ignored", "skip", "exclude", "excluded", "no", "not", "dont"}
_BAD = {"bad", "undesirable", "rejected", "wrong", "incorrect"}
_FILLERS = {
    *("is", "should", "use", "for", "in", "on", "do", "to", "from", "compute", "calculate", "apply", "include"),
    *("enable", "this", "turn", "message", "sample", "row", "step", "tag", "flag", "scale", "answer", "response"),
}
_TRUTHS = {
    **dict.fromkeys(("true", "yes", "y", "on"), True),
    **dict.fromkeys(("false", "no", "n", "off"), False),
}
_JUDGEMENTS = dict.fromkeys(("good", "desirable", "chosen", "accepted", "correct"), True) | dict.fromkeys(_BAD, False)
_SYNONYMS = {frozenset({"thumbs", "up"}): "good", frozenset({"thumbs", "down"}): "bad"}
_ONLY_CONTEXT = {"context", "history", "demo", "demonstration", "shot", "fewshot", "frozen"}


class Flag(NamedTuple):
    trains_when: bool | None  # the value that lets the answer be trained; None if the name does not tell
    is_clear: bool  # the name has no word that could give it another meaning
    judges: bool  # it says that the answer is good or bad, as KTO's label does
    is_weight: bool


@functools.lru_cache(maxsize=4096)
def flag_named(name: str) -> Flag | None:
    words = words_of(name) - _FILLERS
    if words in _SYNONYMS:
        words = frozenset({_SYNONYMS[words]})
    negations = words & (_FORBIDS | _BAD)
    if not (words & (_TRAINS | _GOOD | _BAD) or negations - {"no", "not", "dont"} or "mask" in words):
        return None
    known = _TRAINS | _GOOD | _FORBIDS | _BAD | {"mask"}
    # A `loss_mask` of 1 trains; a plain `mask` is used in both senses.
    trains_when = None if len(negations) > 1 or words == {"mask"} else not negations
    is_weight = bool(words & {"weight", "weights"}) or "scale" in words_of(name)
    return Flag(trains_when, words <= known, bool(words & (_GOOD | _BAD)), is_weight)


def is_trained(entry: Row, role: str) -> bool:
    """What the flags of one turn say. Only the assistant's turns can be trained."""
    trained = True
    for name, value in entry.items():
        if (flag := flag_named(entry.spelled(name))) and (verdict := _verdict(flag, value, entry, name)) is not None:
            if verdict and role != "assistant" and not flag.judges:
                _refuse(entry, name, f"asks to train a {role} turn, and only the assistant's are trained")
            entry.used.add(name)
            trained = trained and verdict
    return trained or role != "assistant"


def honour_row_flags(sample: Sample, conversation: Conversation) -> None:
    row = sample.row
    for name, value in row.items():
        flag = flag_named(row.spelled(name))
        if flag is None or name in sample.class_names or any(name in names for names in sample.roles.values()):
            continue
        # Beside a caption, numbers and text are classes and measurements. Only true and false are flags there.
        if conversation.captions and not isinstance(value, bool) and not (flag.is_clear and _is_about_loss(name)):
            continue
        if not flag.is_clear and not isinstance(value, bool) and not _is_about_loss(name):
            continue
        if _is_a_class(name, value, conversation):
            continue
        verdict = _verdict(flag, value, row, name)
        if verdict is not None:
            row.used.add(name)
        if verdict is False:
            reason, what = ("marked_bad", "its answer as bad") if flag.judges else ("not_trained", "it as not trained")
            raise BadSample(reason, f"{row.spelled(name)}={value!r} marks {what}. {_advice(row, name)}")


def _is_a_class(name: str, value: Any, conversation: Conversation) -> bool:
    """A label that is the answer itself, or a word such as `bad` that the answer uses, does not judge that answer."""
    if name not in ("label", "labels") or isinstance(value, bool | list):
        return False
    label, words = str(value).strip().lower(), re.findall(r"-?\w+", conversation.turns[-1].text.lower())
    return name == "labels" or words == [label] or (label in _JUDGEMENTS and label in words)


def refuse_odd_flag(answers: list[Row]) -> None:
    """An unknown field that is false on one answer and not on another has the shape of a loss flag."""
    for entry in answers:
        for name, value in entry.items():
            if not isinstance(value, bool) or name in entry.used:
                continue
            sets_apart = any(other.peek(name) is not value for other in answers)
            if sets_apart and (not value or words_of(entry.spelled(name)) & _ONLY_CONTEXT):
                _refuse(entry, name, "sets some answers apart, and may be a loss flag")


def refuse_unread_flags(item: Unused, row: Row) -> None:
    """A flag that no turn or row has honoured: in a part of a turn, in a mapping of notes, or with an unknown value."""
    if isinstance(item.value, dict):
        for name, value in item.value.items():
            if not row.ignores(path := f"{item.path}.{name}"):
                refuse_unread_flags(Unused(path, str(name), value), row)
    flag, value = flag_named(item.name), item.value
    if flag is None or not item.nested or item.path.startswith("json.") or value == flag.trains_when:
        return
    is_in_turn = item.path.partition(".")[0].lower() in row.used
    if isinstance(value, bool):
        may_forbid = flag.is_clear or not flag.judges
    elif is_in_turn and isinstance(value, str):
        may_forbid = flag.is_clear and _is_about_loss(item.name.lower())
    else:
        may_forbid = flag.is_clear and not flag.judges and isinstance(value, int | float) and (is_in_turn or value == 0)
    if may_forbid:
        raise BadSample(
            "unread_field",
            f"{item.path}={value!r:.40} may be a loss flag, which is read only as true or false of a turn or row. "
            f"If it means something else, list {item.path} in the source's ignore_fields",
        )


def _verdict(flag: Flag, value: Any, fields: Row, name: str) -> bool | None:
    """Whether to train, or None if the value shows that this is no flag."""
    if isinstance(value, str):
        value = _spelled_value(value, flag)
    if isinstance(value, list | dict):
        flags_parts = not flag.judges and flag.trains_when is not None and _is_about_loss(name)
        judges_parts = flag.judges and flag.is_clear and any(item is (not flag.trains_when) for item in value)
        if value and (flags_parts or judges_parts):
            _refuse(fields, name, "flags parts of the text; only whole turns can be flagged")
        return None
    if not isinstance(value, int | float):
        return None
    if value == -1 and flag.judges and flag.is_clear and flag.trains_when:  # labels of 1 and -1
        return False
    if value not in (0, 1):
        if flag.is_weight and (flag.is_clear or _is_about_loss(name)):
            _refuse(fields, name, "is a weight other than 0 or 1, which the loss cannot apply")
        return None
    if flag.trains_when is None or not flag.is_clear:
        if bool(value) != flag.trains_when:
            _refuse(fields, name, "may say that this is not to be trained; `loss` says so clearly")
        return None
    return bool(value) == flag.trains_when


def _spelled_value(text: str, flag: Flag) -> float | None:
    """Tables hold every value as text."""
    text = text.strip().lower()
    if flag.judges and flag.trains_when and text in _JUDGEMENTS:
        return _JUDGEMENTS[text]
    try:
        return _TRUTHS[text] if text in _TRUTHS else float(text)
    except ValueError:
        return None


def _is_about_loss(name: str) -> bool:
    return bool(words_of(name) & (_TRAINS - {"weight", "weights"})) or name in ("weights", "sample_weight")


def _refuse(fields: Row, name: str, why: str) -> None:
    raise BadSample("unread_field", f"{fields.path_of(name)}={fields.peek(name)!r:.40} {why}. {_advice(fields, name)}")


def _advice(fields: Row, name: str) -> str:
    return f"If it means something else, list {fields.path_of(name)} in the source's ignore_fields"
