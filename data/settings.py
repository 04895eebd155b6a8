"""The settings of sources and of the stream. Each recipe extends both with its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Self

from .errors import DataError

Positive = Annotated[int, (1, None)]
Count = Annotated[int, (0, None)]
Amount = Annotated[float, (0, None)]
Fraction = Annotated[float, (0, 1)]
EDITABLE = {"editable": True}  # may change on a resume, because it leaves the order of samples alone


@dataclass
class SourceConfig:
    # Shards, `datasets://...`, Arrow, annotations or an image folder.
    path: str | list[str] = field(metadata=EDITABLE)
    name: str | None = None  # Its name in logs. Null: taken from the path.
    weight: Amount | None = None  # The chance of drawing from it, whatever its size. On all sources or on none.
    # Where relative media paths start. Null: beside the file.
    root: str | None = field(default=None, metadata=EDITABLE)
    split: str | None = None  # The split of a dataset, or of a folder of Arrow files.
    config: str | None = None  # A dataset's configuration.
    revision: str | None = None  # A Hub dataset's branch, tag or commit. It is pinned at the first launch.
    skip: Count = 0  # Leave out this many first rows.
    take: Positive | None = None  # Use at most this many rows.
    holdout: Annotated[float, (0, 0.9)] = 0.0  # The share of a training source's media that validates instead.
    batch_size: Positive | None = None  # Its own micro-batch size, with `data.one_source_batches`.
    sequential: bool | None = None  # Read local tars in order, with no index. Null: from 1,000 shards on.
    allow_urls: bool = False  # Fetch media whose path in a row is a URL.
    image_field: str | None = None  # Null, here and below: found by convention.
    video_field: str | None = None  # The field with the video.
    text_field: str | None = None  # The field with the caption; `json.title` looks inside `json`.
    label_field: str | None = None  # The field with the class label.
    conversation_field: str | None = None  # The field with the turns.
    question_field: str | None = None  # The field with the question.
    answer_field: str | None = None  # The field with the answer, or with several references.
    ignore_fields: list[str] = field(default_factory=list)  # Fields that are left unused on purpose.
    count_rows: bool = False  # Read the footers of remote parquet files at launch, even if there are over 1,000.


@dataclass
class SkipLimits:
    rate: Fraction = 0.25  # Stop when a source's share of bad samples passes this, once 100 were read.
    run: Positive = 100  # Stop after this many bad samples in a row from one source.


@dataclass
class Limits:
    image_megapixels: Amount = 150.0  # The largest image or video frame.
    member_bytes: Positive = 2 << 30  # The largest tar member.
    row_bytes: Positive = 16 << 20  # The longest annotation row.
    video_seconds: Amount = 120.0  # The time to decode one video.
    network_tries: Positive = 10  # Failed remote reads in a row, with growing waits, before the run stops.
    media_tries: Positive = 2  # Attempts to read a local media file before its row is skipped.


@dataclass
class DataConfig:
    train: Sequence[SourceConfig] = field(default_factory=list)  # The training sources.
    val: Sequence[SourceConfig] = field(default_factory=list)  # The validation sources; `[]` is none.
    # Processes that decode samples for each rank; 0 decodes in the training process.
    num_workers: Count = field(default=4, metadata=EDITABLE)
    prefetch: Positive = field(default=2, metadata=EDITABLE)  # Micro-batches that each worker reads ahead.
    lanes: Positive | None = None  # Independent readers. Null: `lcm(32, processes)` at the first launch.
    shuffle_block: Positive = 512  # Samples that a lane shuffles at once, for sources read in order.
    interleave: Positive = 4  # Distant stretches of such a source that feed each block.
    # Megabytes of such blocks that a rank keeps in memory. The rest waits in temporary files.
    shuffle_memory_mb: Count = field(default=512, metadata=EDITABLE)
    group_by_length: Count = 0  # Serve runs of this many samples of similar length; 0 is off.
    one_source_batches: bool = False  # Draw each micro-batch from a single source.
    # For indexes and demo data. Null: `~/.cache/triptych`.
    cache_dir: str | None = field(default=None, metadata=EDITABLE)
    # Fingerprints of sources that were changed on purpose, as a refused resume prints them.
    accept_changed: list[str] = field(default_factory=list, metadata=EDITABLE)
    max_skipped: SkipLimits = field(default_factory=SkipLimits, metadata=EDITABLE)
    limits: Limits = field(default_factory=Limits, metadata=EDITABLE)

    def __post_init__(self) -> None:
        weighted = [source.weight is not None for source in self.train]
        if any(weighted) and not all(weighted):
            raise DataError(f"data.train.{weighted.index(False)} has no weight: give one to every source, or to none")
        if any(weighted) and not any(source.weight for source in self.train):
            raise DataError("every weight in data.train is 0")
        if not self.one_source_batches and any(source.batch_size for source in self.train):
            raise DataError("a source's batch_size needs data.one_source_batches=true")
        for index, source in enumerate(self.val):
            for key in ("weight", "holdout", "batch_size"):
                if getattr(source, key):
                    raise DataError(f"data.val.{index}.{key} only applies to training sources")

    def for_source(self, source: SourceConfig) -> Self:
        """These settings, with the ones that `source` sets for itself."""
        merged, own = object.__new__(type(self)), vars(source)  # `copy.copy` would cost a tenth of a JPEG's decoding
        vars(merged).update(vars(self))
        vars(merged).update((name, own[name]) for name in own.keys() & vars(self).keys() if own[name] is not None)
        return merged
