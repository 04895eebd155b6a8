"""Says which files of a folder are not read, so that none goes missing in silence."""

import logging
import posixpath
import re
from collections import Counter
from collections.abc import Iterable

from ..errors import redact
from .annotations import JSON_SUFFIXES
from .archives import ARCHIVE_SUFFIXES
from .paths import file_name, has_suffix

log = logging.getLogger("triptych")
# What describes a dataset, or is left by a file manager, and holds no samples.
_PAPERWORK = re.compile(
    r"(readme|license|licence|citation)(\.md|\.txt|\.cff)?|thumbs\.db|desktop\.ini|.*\.offsets|shards\.index|skipped\.txt"
    r"|(shards|sizes|_info|state|dataset_dict|dataset_infos?|.*_stats)\.json",
    re.IGNORECASE,
)
_ADVICE = {
    (".xml",): "tools.prepare reads Pascal VOC's boxes",
    (*JSON_SUFFIXES, ".parquet"): "a file that lists the samples is read when it is the source's path",
    (".csv", ".tsv"): "tools.prepare reads tables",
    ARCHIVE_SUFFIXES: "archives must be unpacked first",
}


def is_paperwork(name: str) -> bool:
    return _PAPERWORK.fullmatch(file_name(name)) is not None


def describe_files(names: Iterable[str]) -> str:
    """Such as `3 .psd (a.psd), 1 .cr2 (b.cr2)`, with an example of each suffix."""
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for name in names:
        suffix = posixpath.splitext(name)[1].lower() or "without a suffix"
        counts[suffix] += 1
        examples.setdefault(suffix, name)
    return ", ".join(f"{count} {suffix} ({examples[suffix]})" for suffix, count in counts.most_common(12))


def passed_over_note(names: Iterable[str], why: str = "") -> str | None:
    names = [name for name in names if not is_paperwork(name)]
    if not names:
        return None
    advice = [text for suffixes, text in _ADVICE.items() if any(has_suffix(name, suffixes) for name in names)]
    note = f"passed over {describe_files(names)}{why}"
    return f"{note}. Note that {'; '.join(advice)}" if advice and not why else note


def report(folder: str, *notes: str | None) -> None:
    for note in filter(None, notes):
        log.warning("%s: %s", redact(folder), note)
