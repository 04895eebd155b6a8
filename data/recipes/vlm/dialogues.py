"""From a row's conversation to the dialogues that the model is shown.

A dialogue is a list of turns, as one chat would hold them. Most rows give one. A row with several captions, independent
questions or a preference pair gives one for each, and they share their `Media`, so that nothing is decoded twice.
"""

import dataclasses
import random
from collections.abc import Iterator

from ...errors import BadSample
from .chat import Chat
from .conversation import Conversation, Media, Turn, media_of
from .settings import VLMData

Dialogue = list[Turn]


def answer_dialogues(
    conversation: Conversation, config: VLMData, chat: Chat, rng: random.Random | None, notes: list[str]
) -> list[Dialogue]:
    """For supervised training. `rng` is None in validation, which takes the first caption and the first prompt."""
    if not conversation.captions:
        return question_dialogues(conversation, config, rng)
    captions = conversation.captions
    if config.captions == "all":
        chosen = list(_captions_within_limits(captions, config, chat))
        notes += ["cut/captions"] * (len(captions) - len(chosen))
    else:
        chosen = [next(_captions_within_limits(rng.sample(captions, len(captions)) if rng else captions, config, chat))]
    _ask_for_captions(conversation, config, rng)
    return [_with_media_turn([conversation.turns[0], Turn("assistant", [caption])], config) for caption in chosen]


def question_dialogues(conversation: Conversation, config: VLMData, rng: random.Random | None) -> list[Dialogue]:
    """The row's own turns: as one dialogue, or as one for each independent question."""
    _ask_for_captions(conversation, config, rng)
    turns = conversation.turns
    if asks_separately(conversation, config):
        media, pairs = _media_and_pairs(turns)
        dialogues = [[_after(media, question), answer] for question, answer in pairs if answer.train]
    elif rng and config.shuffle_qa and _are_pairs(turns):
        media, pairs = _media_and_pairs(turns)
        first, *rest = (turn for pair in rng.sample(pairs, len(pairs)) for turn in pair)
        dialogues = [[_after(media, first), *rest]]
    else:
        dialogues = [turns]
    return [_with_media_turn(dialogue, config) for dialogue in dialogues]


def pair_dialogues(conversation: Conversation, config: VLMData) -> list[Dialogue]:
    """The chosen and the rejected answer after the same prompt. Earlier answers are part of that prompt."""
    if not conversation.rejected:
        raise BadSample("no_preference", "preference tuning needs rows with a chosen and a rejected answer")
    prompt = [dataclasses.replace(turn, train=False) for turn in conversation.turns[: conversation.prompt_turns]]
    chosen = conversation.turns[conversation.prompt_turns :]
    return [_with_media_turn(prompt + answer, config) for answer in (chosen, conversation.rejected)]


def with_prompt(conversation: Conversation, prompt: str) -> Conversation:
    """The row's media with another question. Captions remain references; answers to its own questions do not."""
    question = Turn("user", [*media_of(conversation.turns), prompt])
    return Conversation([question], conversation.system, references=conversation.captions, tools=conversation.tools)


def asks_separately(conversation: Conversation, config: VLMData) -> bool:
    return config.independent_questions and conversation.independent and _are_pairs(conversation.turns)


def _are_pairs(turns: list[Turn]) -> bool:
    """Several questions, each with its answer, about the media of the first."""
    if len(turns) <= 2 or media_of(turns[1:]):
        return False
    return [turn.role for turn in turns] == ["user", "assistant"] * (len(turns) // 2)


def _media_and_pairs(turns: list[Turn]) -> tuple[list[Media], list[tuple[Turn, Turn]]]:
    questions = [Turn("user", [turn.text]) for turn in turns[::2]]
    return media_of(turns), list(zip(questions, turns[1::2], strict=True))


def _after(media: list[Media], question: Turn) -> Turn:
    return Turn("user", [*media, *question.parts])


def _ask_for_captions(conversation: Conversation, config: VLMData, rng: random.Random | None) -> None:
    """In caption and `QA` rows, a question without text gets one of `data.prompts`."""
    if not (conversation.captions or conversation.is_qa):
        return
    turns = conversation.turns
    for index, turn in enumerate(turns):
        is_answered_next = index + 1 == len(turns) or turns[index + 1].role == "assistant"
        if turn.role == "user" and is_answered_next and not turn.text.strip():
            turn.parts.append(rng.choice(config.prompts) if rng else config.prompts[0])


def _with_media_turn(turns: Dialogue, config: VLMData) -> Dialogue:
    if config.media_turn and (media := media_of(turns[:1])) and turns[0].text:
        return [Turn("user", [*media]), Turn("user", [turns[0].text]), *turns[1:]]
    return turns


def _captions_within_limits(captions: list[str], config: VLMData, chat: Chat) -> Iterator[str]:
    """At least one, or the row is skipped."""
    least, most, found = config.min_caption_tokens, config.max_caption_tokens, False
    for caption in captions:
        # A token is at least a byte and at most a word, which spares most captions the counting.
        surely_fits = len(caption.encode()) < most and least <= len(caption.split())
        count = least if surely_fits else chat.count(caption, most)
        if least <= count <= most:
            found = True
            yield caption
    if found:
        return
    kept = f"{least} to {most} are kept (data.min_caption_tokens and data.max_caption_tokens)"
    if count < least:
        raise BadSample("caption_too_short", f"{caption[:60]!r} has {count} tokens; {kept}")
    raise BadSample("caption_too_long", f"{caption[:60]!r} has over {most} tokens; {kept}")
