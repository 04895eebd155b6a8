"""Media whose paths are written into a question's text."""

import os
import re

from ....errors import DataError
from ....media.kinds import medium_kind
from ....sample import Sample
from ..conversation import Media, Turn

_EMBEDDED = re.compile(
    r"""(?: <(?P<tag>img|image|video|audio)> (?P<enclosed>[^<>\n]+) </(?P=tag)>  # the first Qwen-VL's
          | <(?:img|video|audio)\s (?:[^<>]{0,200}\s)? src=["'](?P<html>[^"'<>]+)["'] [^<>]{0,200}> (?:</video>)?
          | !\[[^\]\n]{0,200}\] \((?P<markdown>[^()\n]+)\)
        )\n?""",
    re.IGNORECASE | re.VERBOSE,
)


def read_paths_in_text(turn: Turn, sample: Sample, has_media: bool) -> None:
    """`<img>path</img>` is always a medium. HTML and Markdown may be what the question is about; see `_is_shown`."""
    if turn.role == "assistant":
        return
    parts: list[str | Media] = []
    for part in turn.parts:
        at = 0
        for match in _EMBEDDED.finditer(part) if isinstance(part, str) else ():
            path = (match["enclosed"] or match["html"] or match["markdown"]).strip()
            kind = medium_kind(path)
            if kind is None or not (match["enclosed"] or _is_shown(match, path, turn, sample, has_media)):
                continue
            if kind == "audio":
                where = f"source {sample.source}, {sample.origin}"
                raise DataError(f"{where}: {match.group().strip():.80} is audio, which no model here takes")
            parts += [match.string[at : match.start()], Media(kind, path)]
            at = match.end()
        parts.append(part[at:] if isinstance(part, str) else part)
    turn.parts = [part for part in parts if part != ""]


def _is_shown(match: re.Match[str], path: str, turn: Turn, sample: Sample, has_media: bool) -> bool:
    """In a row without other media: if the file is there, or if the question opens with it, as with a placeholder."""
    if has_media or turn.role != "user":
        return False
    return match.start() == 0 or path.startswith("data:") or os.path.isfile(sample.path_of(path))
