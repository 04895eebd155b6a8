"""Rows of any layout to items. They are read by training's own code, so both agree on what each field means."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from data import BadSample, DataError
from data.fields import FieldReport
from data.media.kinds import is_held, medium_kind
from data.recipes.vlm.dialects import Conversation, media_of, read_conversation
from data.recipes.vlm.dialects.layouts import LAYOUTS
from data.row import unpacked
from data.sample import Sample, as_text
from data.settings import SourceConfig
from data.sources.paths import is_url
from data.sources.splits import SPLITS

from .item import Item, Options, bad_item, clean_name, media_folder, row_name, say_columns
from .whole_rows import RowMedia, whole_row

Samples = Callable[[], Iterable[Sample | Item]]  # one pass over the input; an `Item` is a problem that its reader met
_LOOKED_AT = 50
_FLAGS_FOR_SETTINGS = {
    r"ignore_fields: \[(.*?)\]": r"--ignore-column \1",
    r"in (?:the source's |its )?ignore_fields": "with --ignore-column",
    r"(?:[Tt]he source's )?\b(?:image|video)_field": "--media-column",
    r"(?:[Tt]he source's )?\b(text|question|answer)_field": r"--\1-column",
    r"the source's config\b": "--config",
    r"the source's allow_urls=true fetches it": "download it first",
    r"^source [^,]*, ": "",
}


def source_config(path: Path, options: Options, head: list[Sample]) -> SourceConfig:
    """The flags as a source's settings. `head` are the first rows, which show what kind `--media-column` holds."""
    config = SourceConfig(
        str(path),
        root=str(options.media) if options.media else None,
        text_field=options.text_column,
        question_field=options.question_column,
        answer_field=options.answer_column,
        ignore_fields=options.ignore_columns,
    )
    if not options.media_column:
        return config
    values = []
    for sample in head:
        with contextlib.suppress(BadSample):
            value = unpacked(sample.row.follow(options.media_column.strip().lower()))
            values += value if isinstance(value, list) else [value]
    if "video" in map(medium_kind, values):
        return dataclasses.replace(config, video_field=options.media_column)
    return dataclasses.replace(config, image_field=options.media_column)


def asks_something(sample: Sample) -> bool:
    """Whether the row is more than captions or a class, even if it cannot be read whole."""
    if sample.chosen("question") or sample.chosen("answer"):
        return True
    sample = dataclasses.replace(sample, roles={})  # so that the caller's record of used fields stays empty
    sample.find("image")
    sample.find("video")
    try:
        return any(read(sample) for name, read in LAYOUTS.items() if name not in ("captions", "answer alone"))
    except BadSample:
        return True


def read_rows(path: Path, samples: Samples, options: Options, bare: bool = False, say: bool = True) -> Iterator[Item]:
    """With `bare`, a medium needs no text. With `say`, the columns that were chosen are printed at the end."""
    captioned, whole = FieldReport(), FieldReport()
    unanswered = uncaptioned = 0
    with with_flag_names():
        folder = _folder_of_media(path, samples, options) if path.is_file() and not options.media else None
        for sample in samples():
            if isinstance(sample, Item):
                yield sample
                continue
            sample.folder = folder or sample.folder
            try:
                conversation = _read(sample)
                item = _item(sample, conversation, bare)
            except BadSample as bad:
                yield bad_item(
                    sample.origin if path.is_file() else f"{sample.key} in {sample.origin}", _flags(bad.detail)
                )
                continue
            (captioned if item.row is None else whole).add(_report(sample))
            unanswered += item.row is not None and conversation.turns[-1].role != "assistant"
            uncaptioned += item.row is None and not item.captions and item.label is None
            yield item
    for report in (captioned, whole):
        if say and report.rows:
            say_columns(", ".join(report.layouts), report.roles, report.unused, kept=report is whole)
    if uncaptioned:
        print(f"media without a caption or class: {uncaptioned}")
    if unanswered:
        print(f"rows without an answer, which can be predicted but not trained on: {unanswered}")


@contextlib.contextmanager
def with_flag_names() -> Iterator[None]:
    """Training's advice names a source's settings. Here the same is said with flags."""
    try:
        yield
    except DataError as error:
        raise DataError(_flags(str(error))) from None


def _flags(message: str) -> str:
    for setting, flag in _FLAGS_FOR_SETTINGS.items():
        message = re.sub(setting, flag, message)
    return message


def _read(sample: Sample) -> Conversation:
    # Beside a question, a `label` of 0 marks a bad answer. Elsewhere it is a class, and is taken as one first.
    has_label = sample.row.first("label", "cls") and not isinstance(sample.row.peek("label"), bool)
    if has_label and not asks_something(sample):
        sample.label()
    conversation = read_conversation(sample, needs_answer=False)
    for role in ("text", "question", "answer"):
        if (name := sample.chosen(role)) and sample.row.follow(name) is None:
            raise sample.lacks(role, "no_text")
    return conversation


def _item(sample: Sample, conversation: Conversation, bare: bool) -> Item:
    stated = sample.row.get("split")
    split = sample.source if sample.source in SPLITS else stated if isinstance(stated, str) else None
    shown, media = media_of(conversation.turns), RowMedia(sample)
    has_only_captions = sample.layout in ("captions", "media alone") or "text" in sample.roles
    has_one_whole_medium = len(shown) == 1 and shown[0].start is None and shown[0].end is None
    if has_only_captions and has_one_whole_medium and isinstance(media.marks(shown[0]), str):  # frames give a list
        return _captioned(sample, conversation, media, split, bare)
    row, box_media = whole_row(sample, conversation, media)
    return Item(row_name(sample.key), media=media.found, row=row, box_media=box_media, split=split)


def _captioned(sample: Sample, conversation: Conversation, media: RowMedia, split: str | None, bare: bool) -> Item:
    captions, label = conversation.captions or conversation.references, sample.label()
    if not bare and not captions and label is None:
        raise sample.lacks("text", "no_text")
    (medium,) = media.found
    name = medium.name
    if isinstance(medium.place, bytes):  # shards that were prepared before recall the file's name
        recalled = sample.row.get("file")
        name = recalled if isinstance(recalled, str) else row_name(sample.key)
    item = Item(name, captions=captions, media=media.found, split=split)
    if label is not None:
        item.label, item.label_name = _class_of(sample, label)
    return item


def _class_of(sample: Sample, label: object) -> tuple[str, str | None]:
    """The class as the row gives it, and its name where that is a number and the input names it."""
    if isinstance(label, list | dict):
        raise BadSample("bad_label", f"its label is {label!r:.60}, not one class; ignore_fields: [label] leaves it out")
    (field,) = sample.roles["label"]
    names = sample.named_classes(field, [label]) if field in sample.class_names else []
    name = names[0] if names else sample.row.get("label") if field == "cls" else None
    return as_text(label), None if name is None else as_text(name)


def _report(sample: Sample) -> FieldReport:
    report = FieldReport.of(sample)
    if sample.layout == "media alone" and "label" in sample.roles:
        report.layouts.clear()
        report.layouts["classes"] = 1
    return report


def _folder_of_media(path: Path, samples: Samples, options: Options) -> str | None:
    """Where the files of the first rows lie. None if the rows name no files."""
    names: list[str] = []
    holding = 0
    for sample in samples():
        if isinstance(sample, Item):
            continue
        try:
            values = [item.value for item in media_of(_read(sample).turns)]
        except BadSample:
            continue
        for value in (value[0] if isinstance(value, list) else value for value in values):
            if isinstance(value, str) and not is_held(value) and not is_url(value) and not sample.row.members:
                names.append(clean_name(value))
            else:
                holding += 1
        if max(len(names), holding) >= _LOOKED_AT:
            break
    return str(media_folder(path, names, options)) if names else None
