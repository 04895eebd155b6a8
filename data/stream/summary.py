"""What start-up prints about the stream."""

import math
from typing import TYPE_CHECKING

from ..settings import DataConfig
from ..sources.base import Source
from .reader import Reading
from .room import OVERHEAD

if TYPE_CHECKING:
    from .stream import Stream


def describe(stream: "Stream", samples: int) -> str:
    lines = [f"data: {stream.lanes} lanes, {counted(stream.workers, 'worker')} a process"]
    for source, passes in zip(stream.train, stream.passes(samples), strict=True):
        lines.append(f"  train {_summary(source)}" + ("" if passes is None else f", {passes:.2f} passes"))
        lines += _fields(stream, source)
    for source in stream.val:
        lines += [f"  val {_summary(source)}", *_fields(stream, source)]
    if any(not source.seekable or stream.config.group_by_length for source in stream.train):
        memory, disk = memory_and_disk(stream)
        line = f"  reading and shuffle blocks of about {memory / 1e6:.0f} MB a process"
        lines.append(line + (f", and {disk / 1e6:.0f} MB in temporary files" if disk else ""))
    return "\n".join(lines)


def warnings(stream: "Stream") -> list[str]:
    found = []
    for source in stream.train:
        if source.size is None:
            found.append(
                f"source {source.name} has no sample counts, so lanes take whole files "
                "and samples of smaller files repeat sooner"
            )
    if stream.train and all(source.seekable for source in stream.train):
        config = stream.config
        idle = ["interleave"] if config.group_by_length else ["interleave", "shuffle_block"]
        found += [
            f"data.{key} has no effect, because every training source is read by position and shuffled whole"
            for key in idle
            if getattr(config, key) != getattr(DataConfig, key)
        ]
    return found


def memory_and_disk(stream: "Stream") -> tuple[float, float]:
    """Bytes that one rank's workers hold when all their lanes have full blocks and all are reading."""
    blocks = 0.0
    for reading in stream.readings:
        if findings := stream.findings.get(reading.source):
            blocks += _block_bytes(reading, stream.config, findings.sample_bytes) * stream.lanes / stream.world_size
    in_memory = min(blocks, stream.config.shuffle_memory_mb * 1e6)
    return in_memory + max(1, stream.lane_workers) * reading_bytes(stream.train), blocks - in_memory


def reading_bytes(sources: list[Source]) -> int:
    return max((shard.reading_bytes for source in sources for shard in source.shards), default=0)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _block_bytes(reading: Reading, config: DataConfig, sample_bytes: float) -> float:
    source = reading.source
    if source.seekable and not config.group_by_length:
        return 0
    size = sample_bytes + OVERHEAD
    share = math.inf if source.size is None else source.size / reading.shares.lanes
    if source.seekable:
        return min(share, config.shuffle_block) * size
    # A stretch gives its part of a block, and reads on to where it can pause, such as the end of a row group.
    wanted = math.ceil(min(config.shuffle_block, reading.block_bytes / size) / config.interleave)
    run = size * next(shard for shard in source.shards if shard.count != 0).next_pause(wanted)
    runs = min(config.interleave, math.ceil(reading.block_bytes / run))
    return min(share * size, runs * run)


def _fields(stream: "Stream", source: Source) -> list[str]:
    findings = stream.findings.get(source)
    return [f"    {findings.fields_line}"] if findings and findings.fields_line else []


def _summary(source: Source) -> str:
    size = "an unknown number of" if source.size is None else f"{source.size:,}"
    revision = f" at revision {source.revision[:10]}" if source.revision else ""
    return f"{source.name}: {size} samples in {counted(len(source.shards), 'file')}{revision}"
