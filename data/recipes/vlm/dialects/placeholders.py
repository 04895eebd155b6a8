"""Puts a row's media where its `<image>` and `<video>` tags stand. A tag with no medium left for it may be text."""

import re
from typing import NamedTuple

from ....errors import BadSample
from ....sample import Sample
from ..conversation import Conversation, Media, Turn, media_of
from .embedded import read_paths_in_text

# The line feed beside a placeholder belongs to the dialect, not to the text.
_TAG = re.compile(r"\n?<(image|video)>\s*\Z|<(image|video)>\n?")
_SPOKEN_OF = re.compile(r"[`'\"]|\s+(tags?|elements?|tokens?|placeholders?)\b")


class _Tag(NamedTuple):
    turn: Turn
    part: int
    match: re.Match[str]

    @property
    def kind(self) -> str:
        return self.match[1] or self.match[2]


def place_media(conversation: Conversation, media: list[Media], sample: Sample) -> BadSample | None:
    """Media without a placeholder go in front of the first question.

    A mismatch is returned and not raised, since a medium in a field that nobody read would explain it better.
    """
    turns, problem = conversation.turns, None
    if conversation.captions:
        turns[0].parts[:0] = media
        unplaced = []
    else:
        for turn in turns:
            read_paths_in_text(turn, sample, has_media=bool(media))
        try:
            unplaced = _fill(turns, media, sample)
        except BadSample as mismatch:
            unplaced, problem = [], mismatch
    if first := next((turn for turn in turns if turn.role == "user"), None):
        first.parts[:0] = unplaced
    for item in media_of(turns):
        if item.kind not in sample.roles and item.value is not None:
            sample.roles[item.kind] = sample.roles.get("conversation") or sample.roles.get("question") or ["chosen"]
        if sample.row.members:  # looking a member up marks it as used
            for value in item.value if isinstance(item.value, list) else [item.value]:
                if isinstance(value, str):
                    sample.member(value)
    return problem


def _fill(turns: list[Turn], media: list[Media], sample: Sample) -> list[Media]:
    """Returns the media that have no placeholder."""
    given = [item.value for item in media_of(turns) if item.value is not None]
    given += [sample.member(value) for value in given if isinstance(value, str) and sample.row.members]
    typed = [item for item in media_of(turns) if item.value is None]
    tags = [tag for turn in turns for tag in _tags_in(turn)]
    asked = [slot.kind for slot in typed] + [tag.kind for tag in tags if tag.turn.role != "assistant"]
    # LLaVA-Video's files mark a video with <image>.
    as_video = bool(media and asked) and all(item.kind == "video" for item in media) and "video" not in asked

    unplaced, slots = [], {}
    for kind in ("image", "video"):
        marked_as = ("image" if kind == "video" else "") if as_video else kind
        items = [item for item in media if item.kind == kind]
        open_parts = [slot for slot in typed if slot.kind == marked_as]
        own_tags = _placeholders([tag for tag in tags if tag.kind == marked_as], len(items) - len(open_parts))
        count = len(open_parts) + len(own_tags)
        if not count:
            unplaced += [item for item in items if item.value not in given]
        elif count != len(items):
            raise BadSample(
                "placeholder_mismatch", f"the row has {count} <{kind}> placeholders and {len(items)} {kind}s"
            )
        slots[kind] = open_parts, own_tags
    for kind, (open_parts, _) in slots.items():
        for slot in open_parts:
            slot.kind = kind
    kinds = {id(tag): kind for kind, (_, own_tags) in slots.items() for tag in own_tags}
    for tag in reversed(tags):  # from the back, so that the places of the earlier ones hold
        if id(tag) in kinds:
            _cut_out(tag, Media(kinds[id(tag)]))
    for kind in ("image", "video"):
        open_slots = [slot for slot in media_of(turns) if slot.value is None and slot.kind == kind]
        for slot, item in zip(open_slots, (item for item in media if item.kind == kind), strict=False):
            slot.value, slot.fps = item.value, slot.fps or item.fps
            if slot.start is None and slot.end is None:
                slot.start, slot.end = item.start, item.end
    for turn in turns:
        turn.parts = [part for part in turn.parts if part != ""]
    return unplaced


def _tags_in(turn: Turn) -> list[_Tag]:
    """A turn that holds its media itself has no use for placeholders."""
    if any(item.value is not None for item in media_of([turn])):
        return []
    texts = [(index, part) for index, part in enumerate(turn.parts) if isinstance(part, str) and "<" in part]
    return [_Tag(turn, index, match) for index, text in texts for match in _TAG.finditer(text)]


def _placeholders(tags: list[_Tag], media: int) -> list[_Tag]:
    """The tags that stand for one of the row's `media` media. Those of questions come first."""
    asked = [tag for tag in tags if tag.turn.role != "assistant"]
    if len(asked) > media or all(map(_is_spoken_of, asked)):
        asked = [tag for tag in asked if not _is_spoken_of(tag)]
    if len(asked) > media:  # a web page in a tool's result
        asked = [tag for tag in asked if tag.turn.role != "tool" or _stands_alone(tag)]
    answered = [tag for tag in tags if tag.turn.role == "assistant" and not _is_spoken_of(tag)]
    if not asked:
        answered = list(filter(_stands_alone, answered))
    return asked + answered if len(asked) + len(answered) == media else asked


def _is_spoken_of(tag: _Tag) -> bool:
    """As in "the <video> element", or in markup that closes it."""
    text, end = tag.match.string, tag.match.end()
    return not _stands_alone(tag) and (bool(_SPOKEN_OF.match(text, end)) or f"</{tag.kind}>" in text[end:])


def _stands_alone(tag: _Tag) -> bool:
    """At the start or the end of a line, and not as a word of a sentence."""
    text, (start, end) = tag.match.string, tag.match.span()
    before, after = _TAG.sub("", text[:start]), _TAG.sub("", text[end:])
    if f"</{tag.kind}>" in after:
        return False
    opens_line = not before or before.endswith("\n")
    ends_line = not after or tag.match.group().endswith("\n")
    return (opens_line and not re.match(r" [a-z]", after)) or (ends_line and not re.search(r"\w $", before))


def _cut_out(tag: _Tag, slot: Media) -> None:
    text = tag.turn.parts[tag.part]
    assert isinstance(text, str)
    tag.turn.parts[tag.part : tag.part + 1] = [text[: tag.match.start()], slot, text[tag.match.end() :]]
