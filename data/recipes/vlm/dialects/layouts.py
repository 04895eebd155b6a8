"""One function a layout. Each returns None for a row that is not its own; the first that takes a row has it.

A function gives the turns as the row has them. Media, tools, flags and the system message are dealt with afterwards.
"""

from collections.abc import Callable

from ....sample import Sample
from ..conversation import Conversation, Turn
from .answers import find_answer
from .preferences import preference_pair
from .questions import find_question, flat_turns, listed_pairs, refuse_unnamed_question
from .turns import find_turns


def conversation(sample: Sample) -> Conversation | None:
    """A list of turns or of question and answer pairs: LLaVA, ShareGPT, messages, VideoChat, FineVision."""
    found = find_turns(sample)
    if found and found.turns[-1].role != "assistant" and (answer := find_answer(sample, beside_turns=True)):
        found.turns += answer.turns
        found.references = answer.references
    elif found and sample.chosen("answer") and (answer := find_answer(sample)):
        found.references = answer.references or [answer.turns[-1].text]
    return found


def question_and_answer(sample: Sample) -> Conversation | None:
    """Flat fields: `question` and `answer`, Alpaca's, TRL's `prompt` and `completion`, with options or without."""
    if name := find_question(sample):
        return listed_pairs(sample, name) or flat_turns(sample, name)
    return None


def answer_alone(sample: Sample) -> Conversation | None:
    """A class name, or the field that `answer_field` names, as the answer to one of `data.prompts`."""
    text_field = sample.chosen("text")
    if text_field in ("label", "cls", "answer", "answers") or text_field in sample.class_names:
        texts = sample.captions()
        turns, references = [Turn("assistant", [*texts[:1]])], texts
    elif sample.chosen("answer") and (answer := find_answer(sample)):
        turns, references = answer.turns, answer.references
    else:
        return None
    if not turns[-1].parts:
        return None
    refuse_unnamed_question(sample, references)
    if "image" not in sample.roles and "video" not in sample.roles:
        raise sample.lacks("question", "no_text")
    return Conversation([Turn("user", []), *turns], is_qa=True, references=references)


def captions(sample: Sample) -> Conversation | None:
    if not (texts := sample.captions()):
        return None
    refuse_unnamed_question(sample, texts)
    return Conversation([Turn("user", []), Turn("assistant", [])], captions=texts)


LAYOUTS: dict[str, Callable[[Sample], Conversation | None]] = {
    "preference pair": preference_pair,
    "conversation": conversation,
    "question and answer": question_and_answer,
    "answer alone": answer_alone,
    "captions": captions,
}
