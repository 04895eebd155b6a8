"""A dialogue to labelled token sequences within `data.max_length`."""

import dataclasses
from dataclasses import dataclass

from ...errors import BadSample
from ..batch import Shown
from ..masking import IGNORED
from .chat import Chat, Expansions, Tokens
from .conversation import Conversation, Media, Turn, media_of
from .families.stock import Inputs
from .loading import MediaLoader
from .template import Answer, no_place_for_reasoning
from .vocabulary import LONGEST_TOKEN


@dataclass
class Pixels:
    """Some of a row's media, ready for the model. Sequences with the same media hold the same object."""

    shown: list[Shown]
    expansions: Expansions
    inputs: list[Inputs]


@dataclass
class Sequence:
    """What one stock row would hold."""

    ids: list[int]
    labels: list[int]
    turns: list[Turn]  # up to its last answer
    pixels: Pixels
    first_label: int
    last_answer: int  # where that starts


class RowEncoder:
    """Encodes the dialogues of one row. What was cut on the way is added to `notes`."""

    def __init__(self, chat: Chat, loader: MediaLoader, conversation: Conversation, notes: list[str]) -> None:
        self.chat, self.loader, self.family, self.config, self.notes = chat, loader, loader.family, loader.config, notes
        self.system = self.config.system if conversation.system is None else conversation.system
        self.tools, self.limit = conversation.tools, self.config.longest_example
        self._pixels: dict[tuple[int, ...], Pixels] = {}

    def sequences(self, turns: list[Turn], may_cut: bool) -> list[Sequence]:
        """One, as a rule. An answer whose reasoning the template drops from the history ends a sequence of its own."""
        waiting = [index for index, turn in enumerate(turns) if turn.role == "assistant" and turn.train]
        reach = self._load_within_limit(turns[: waiting[-1] + 1])
        if reach <= waiting[-1]:
            waiting = self._drop_late_answers(waiting, sum(index < reach for index in waiting), may_cut)

        sequences: list[Sequence] = []
        while waiting:
            kept = turns[: waiting[-1] + 1]
            pixels = self._pixels_of(kept)
            tokens = self.chat.encode(self.system, self._spelled(kept), self.tools, pixels.expansions, self.limit)
            answers = _answers_by_turn(tokens, kept)
            if answers[waiting[-1]].lost_reasoning:
                raise no_place_for_reasoning()
            if answers[waiting[-1]].end > self.limit:
                if not may_cut or answers[waiting[0]].start >= self.limit:
                    raise self._too_long(f"{answers[waiting[0]].start} of them in front of its first answer")
                if len(waiting) > 1:
                    whole = sum(answers[index].end <= self.limit for index in waiting)
                    waiting = self._drop_late_answers(waiting, max(1, whole), may_cut)
                    continue
                self._note("cut/text")
            trained = [answers[index] for index in waiting if not answers[index].lost_reasoning]
            sequences.insert(0, self._labelled(tokens.ids[: self.limit], trained, kept, pixels))
            waiting = [index for index in waiting if answers[index].lost_reasoning]
        if len(sequences) > 1:
            self._note("reasoning/split")
        return sequences

    def prompt(self, turns: list[Turn]) -> tuple[list[int], Pixels]:
        """The generation prompt after these turns. It is never cut."""
        if self._load_within_limit(turns) == len(turns):
            pixels = self._pixels_of(turns)
            ids = self.chat.prompt(self.system, self._spelled(turns), self.tools, pixels.expansions, self.limit)
            if len(ids) <= self.limit:
                return ids, pixels
        raise self._too_long("all in its prompt")

    def _load_within_limit(self, turns: list[Turn]) -> int:
        """Decode the media of the turns that can start within the limit, and return how many turns those are.

        Only lower bounds are counted, so no turn is lost that would fit, and the work on a huge row is bounded.
        """
        least = 0
        for index, turn in enumerate(turns):
            for part in turn.parts:
                if least > self.limit:
                    return index
                if isinstance(part, str):
                    least += len(part) // LONGEST_TOKEN
                else:
                    least += self.family.least_tokens(self.loader.load(part))
            least += 1
        return len(turns)

    def _drop_late_answers(self, waiting: list[int], kept: int, may_cut: bool) -> list[int]:
        if not kept:
            raise self._too_long("even in front of its first answer")
        if not may_cut:
            raise self._too_long("and may not be cut")
        self._note("cut/turns")
        return waiting[:kept]

    def _labelled(self, ids: list[int], trained: list[Answer], turns: list[Turn], pixels: Pixels) -> Sequence:
        labels = [IGNORED] * len(ids)
        for start, end, _ in trained:
            labels[start:end] = ids[start:end]
        return Sequence(ids, labels, turns, pixels, trained[0].start, trained[-1].start)

    def _pixels_of(self, turns: list[Turn]) -> Pixels:
        media = media_of(turns)
        key = tuple(map(id, media))
        if key not in self._pixels:
            taken = [piece.loaded for item in media for piece in self._as_the_model_takes(item)]
            texts, inputs = self.family.encode(taken, self.config)
            expansions: Expansions = [(shown["kind"], text) for shown, text in zip(taken, texts, strict=True)]
            self._pixels[key] = Pixels([item.loaded for item in media], expansions, inputs)
        return self._pixels[key]

    def _spelled(self, turns: list[Turn]) -> list[Turn]:
        """The turns with each video as this model takes it, and with the sentence about its frames."""
        if self.family.takes_video and not self.config.state_frame_times:
            return turns
        spelled = []
        for turn in turns:
            parts: list[str | Media] = []
            for part in turn.parts:
                parts += [part] if isinstance(part, str) else self._as_the_model_takes(part)
                if self.config.state_frame_times and isinstance(part, Media) and part.kind == "video":
                    times = [f"{time:.1f}" for time in part.loaded["times"]]
                    parts.append(f"The video shows {len(times)} frames, taken at {', '.join(times)} seconds. ")
            spelled.append(dataclasses.replace(turn, parts=parts))
        return spelled

    def _as_the_model_takes(self, item: Media) -> list[Media]:
        if item.kind == "image" or self.family.takes_video:
            return [item]
        clip = item.loaded
        pictures = [Shown(kind="image", frames=frame[None], size=clip["size"], times=None) for frame in clip["frames"]]
        return [Media("image", loaded=picture) for picture in pictures]

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _too_long(self, detail: str) -> BadSample:
        return BadSample("too_long", f"it has over {self.limit} tokens (data.max_length), {detail}")


def _answers_by_turn(tokens: Tokens, turns: list[Turn]) -> dict[int, Answer]:
    answering = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
    return dict(zip(answering, tokens.answers, strict=True))
