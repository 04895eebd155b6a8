"""Reads a row of any layout into a `Conversation`, or refuses it by the name of the field that stands in the way.

A layout (layouts.py) picks the row's turns. The steps after it are the same for all layouts, so a new layout is one
small function. Every field that is read is recorded on `sample.row`; what is left is checked last.
"""

from typing import NamedTuple

from ....sample import Sample
from ..conversation import Conversation, Media, Turn, media_of
from .flags import honour_row_flags
from .layouts import LAYOUTS
from .leftovers import refuse_leftovers, refuse_unused_media
from .media import row_media
from .objects import read_objects
from .order import put_in_order
from .placeholders import place_media
from .reasoning import add_reasoning_of_row
from .tools import read_tools

__all__ = ["Conversation", "Media", "RowLayout", "Turn", "describe_row", "media_of", "read_conversation"]


def read_conversation(sample: Sample, needs_answer: bool = True) -> Conversation:
    """Without `needs_answer`, a row may end with its prompt, or be a bare picture.

    Raises BadSample for a row that cannot be trained as it was meant, and DataError for a medium that would be lost.
    """
    media = row_media(sample)
    conversation = _by_layout(sample, needs_answer)
    if not conversation.captions:
        conversation.tools = read_tools(sample)
    unplaced = place_media(conversation, media, sample)
    refuse_unused_media(sample, media + media_of(conversation.turns))
    if unplaced:
        raise unplaced
    if not conversation.captions:
        put_in_order(conversation, sample, needs_answer)
        add_reasoning_of_row(conversation, sample)
        conversation.objects = read_objects(conversation, sample)
    elif not media:
        raise sample.lacks("image", "no_media")
    honour_row_flags(sample, conversation)
    refuse_leftovers(sample, conversation)
    return conversation


def _by_layout(sample: Sample, needs_answer: bool) -> Conversation:
    for name, read in LAYOUTS.items():
        if conversation := read(sample):
            sample.layout = conversation.layout = name
            return conversation
    if needs_answer or not ("image" in sample.roles or "video" in sample.roles):
        named = next((role for role in ("conversation", "question", "answer") if sample.chosen(role)), "text")
        raise sample.lacks(named, "no_text")
    sample.layout = "media alone"
    return Conversation([Turn("user", [])], is_qa=True, layout=sample.layout)


class RowLayout(NamedTuple):
    layout: str
    roles: dict[str, list[str]]  # the fields taken as the image, video, text, question, answer and so on
    unused: list[str]


def describe_row(sample: Sample) -> RowLayout:
    """What `read_conversation` makes of a row, which need not have an answer. Nothing is decoded."""
    layout = read_conversation(sample, needs_answer=False).layout
    return RowLayout(layout, dict(sample.roles), sample.unused_fields())
