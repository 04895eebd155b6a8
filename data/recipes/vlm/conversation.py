"""The one form that every row takes, whatever its layout. `dialects/` reads rows into it; the recipe makes tokens."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Media:
    kind: str  # "image" or "video"
    value: Any = None  # a path, bytes or frames; None until a placeholder is matched with the row's media
    start: float | None = None  # seconds
    end: float | None = None
    loaded: Any = None  # what the recipe decoded
    fps: float | None = None  # the rate at which a list or folder of frames was saved, where the row states it


@dataclass
class ToolCall:
    name: str
    arguments: dict[str, Any]


@dataclass
class Turn:
    role: str  # "user", "assistant" or "tool" (one result). Media occur only in user and tool turns.
    parts: list[str | Media]
    train: bool = True  # False for an assistant turn that is only context
    reasoning: str = ""  # from a field or part of its own; a `<think>` block in the answer's text stays text
    tool_calls: list[ToolCall] = field(default_factory=list)  # made in parallel, after the text

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


@dataclass
class Objects:
    """What the `<ref-object>` and `<bbox>` tags in the turns' text stand for. Each list is used up in order."""

    refs: list[str]
    boxes: list[list[float]]  # x1, y1, x2, y2, or x, y for a point
    pictures: list[int]  # for each box, its picture's place among the row's images
    normalised: bool = False  # from 0 to 1; otherwise in the original picture's pixels


@dataclass
class Conversation:
    turns: list[Turn]  # from a user's to the assistant's last; a row read without an answer ends with the prompt
    system: str | None = None
    # For a caption row, whose prompt and answer the recipe fills in.
    captions: list[str] = field(default_factory=list)
    is_qa: bool = False  # a user turn without text asks for a caption: VideoChat's rows, and bare pictures
    independent: bool = False  # its question and answer pairs do not build on each other
    # Each is {"type": "function", "function": {"name", "description", "parameters"}}.
    tools: list[dict[str, Any]] = field(default_factory=list)
    references: list[str] = field(default_factory=list)  # all right answers to the last question, if it lists them
    choices: dict[str, str] | None = None  # {letter: text}; the question's text already lists them
    # In a preference row, `turns[:prompt_turns]` is the prompt and the rest is the chosen answer.
    # `rejected` is what follows the same prompt instead: usually one assistant turn.
    rejected: list[Turn] = field(default_factory=list)
    prompt_turns: int = 0
    objects: Objects | None = None
    instruction: str = ""  # VideoChat's `i`, with which the first question's text begins
    layout: str = ""  # the name of the reader that took the row


def media_of(turns: list[Turn]) -> list[Media]:
    return [part for turn in turns for part in turn.parts if isinstance(part, Media)]
