"""Flags that say whether a turn or a row is to be trained. A flag is told by the words of its name and by its value.

One whose meaning is clear is honoured. One that might forbid training, but not clearly, refuses its row by name.
"""

import functools
from typing import Any, NamedTuple

from ....errors import BadSample
from ....row import Row, words_of
from ....sample import Sample
from ..conversation import Conversation

_TRAINS = {"loss", "train", "trainable", "trained", "training", "learn", "supervise", "supervised", "weight", "weights"}
_GOOD = {"label", "kto", "desirable", "good", "correct", "accepted", "preferred", "chosen", "approved", "keep"}
_FORBIDS = {"masked", "ignore", "ignored", "skip", "exclude", "excluded", "no", "not", "dont"}
_BAD = {"bad", "undesirable", "rejected", "wrong", "incorrect"}
_FILLERS = {
    *("is", "should", "use", "for", "in", "on", "do", "to", "from", "compute", "calculate", "apply", "include"),
    *("enable", "this", "turn", "message", "sample", "row", "step", "tag", "flag", "scale", "answer", "response"),
}
_TRUTHS = {"true": True, "false": False, "yes": True, "no": False, "1": 1, "0": 0, "1.0": 1, "0.0": 0}


class Flag(NamedTuple):
    trains_when: bool | None  # the value that lets the answer be trained; None if the name does not tell
    is_clear: bool  # the name has no word that could give it another meaning
    judges: bool  # it says that the answer is good or bad, as KTO's label does
    is_weight: bool


@functools.lru_cache(maxsize=4096)
def flag_named(name: str) -> Flag | None:
    words = words_of(name) - _FILLERS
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
        verdict = _verdict(flag, value, row, name)
        if verdict is not None:
            row.used.add(name)
        if verdict is False:
            reason, what = ("marked_bad", "its answer as bad") if flag.judges else ("not_trained", "it as not trained")
            raise BadSample(reason, f"{row.spelled(name)}={value!r} marks {what}. {_advice(row, name)}")


def refuse_odd_flag(answers: list[Row]) -> None:
    """An unknown field that is false on one answer and not on another has the shape of a loss flag."""
    for entry in answers:
        for name, value in entry.items():
            if value is False and name not in entry.used and any(other.peek(name) is not False for other in answers):
                _refuse(entry, name, "sets some answers apart, and may be a loss flag")


def refuse_flag_in_part(path: str, name: str, value: Any) -> None:
    """A turn is trained whole or not at all."""
    flag = flag_named(name)
    if flag is None or flag.judges or not isinstance(value, int | float):
        return
    if value != flag.trains_when and (flag.is_clear or isinstance(value, bool)):
        raise BadSample("unread_field", f"{path}={value!r} flags a part of a turn; only whole turns can be flagged")


def _verdict(flag: Flag, value: Any, fields: Row, name: str) -> bool | None:
    """Whether to train, or None if the value shows that this is no flag."""
    if isinstance(value, str):
        value = _TRUTHS.get(value.strip().lower(), _as_weight(value) if flag.is_weight else None)
    if isinstance(value, list | dict):
        if value and not flag.judges and flag.trains_when is not None and _is_about_loss(name):
            _refuse(fields, name, "flags parts of the text; only whole turns can be flagged")
        return None
    if not isinstance(value, int | float):
        return None
    if value not in (0, 1):
        if flag.is_weight and (flag.is_clear or _is_about_loss(name)):
            _refuse(fields, name, "is a weight other than 0 or 1, which the loss cannot apply")
        return None
    if flag.trains_when is None or not flag.is_clear:
        if bool(value) != flag.trains_when:
            _refuse(fields, name, "may say that this is not to be trained; `loss` says so clearly")
        return None
    return bool(value) == flag.trains_when


def _as_weight(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _is_about_loss(name: str) -> bool:
    return bool(words_of(name) & (_TRAINS - {"weight", "weights"})) or name in ("weights", "sample_weight")


def _refuse(fields: Row, name: str, why: str) -> None:
    raise BadSample("unread_field", f"{fields.path_of(name)}={fields.peek(name)!r:.40} {why}. {_advice(fields, name)}")


def _advice(fields: Row, name: str) -> str:
    return f"If it means something else, list {fields.path_of(name)} in the source's ignore_fields"
