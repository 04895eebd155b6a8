"""Run a config's real data pipeline without loading any weights, and show what the model would see."""

import argparse
import itertools
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from data import DataError, Stream
from data.stream.skips import skip_log, too_many_skips
from data.stream.summary import counted
from training import command

from .inspection import Inspection, inspect
from .jobs import open_config, parser_for
from .page import render_page

_TIMED_SAMPLES = 512
_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}


def parse_arguments() -> argparse.Namespace:
    parser = parser_for("check", __doc__)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--samples", type=int, default=256, metavar="N", help="how many samples to read (default 256)")
    parser.add_argument("--full", action="store_true", help="read one whole pass, and list every bad row")
    parser.add_argument("--split", choices=("train", "val"), default="train")
    parser.add_argument(
        "--json", action="store_true", help="print the samples, skip counts and unused fields as JSON, and nothing else"
    )
    parser.add_argument(
        "--html", type=Path, help="where the page goes (default: check.html in the run folder; none with --json)"
    )
    arguments = parser.parse_intermixed_args()
    if arguments.samples < 1:
        parser.error("--samples must be at least 1; --full reads everything")
    return arguments


@contextmanager
def _skips_unlogged() -> Iterator[None]:
    """This tool lists them itself."""
    skip_log.disabled = True
    try:
        yield
    finally:
        skip_log.disabled = False


@_skips_unlogged()
def main() -> None:
    arguments = parse_arguments()
    job, config = open_config(arguments.config, arguments.overrides, arguments.job)
    options = {"seed": config.seed, "batch_size": config.train.micro_batch_size, "probe": False}
    stream = job.build_stream(config, job.build_recipe(config), **options)
    train = arguments.split == "train"
    if not (stream.train if train else stream.validates):
        raise DataError(f"data.{arguments.split} lists no source")
    found = inspect(stream, train, None if arguments.full else arguments.samples, keep_text=arguments.json)

    for skip in found.skips:
        print(f"bad row: {skip}", file=sys.stderr if arguments.json else sys.stdout)
    try:
        require_samples(found, arguments.split)
        probe_as_a_launch_does(stream, found)
    finally:
        if arguments.json:  # also with a refusal, which its counts explain
            print(json.dumps(as_json(found)))
    if arguments.json and not arguments.html:
        return
    lines = summary(stream, config, found)
    if not arguments.json:
        print("\n".join(lines))
        if train:
            speed = loader_speed(stream, min(len(found.examples), _TIMED_SAMPLES))
            lines.append(f"loader: {speed:.0f} samples/s with {counted(stream.workers, 'worker')}")
            print(lines[-1])
    page = arguments.html or Path(config.output_dir) / "check.html"
    page.parent.mkdir(parents=True, exist_ok=True)
    shown = [example for example in found.examples if example["on_page"]]
    page.write_text(render_page(arguments.config, lines, shown, found.skips), encoding="utf-8", errors="replace")
    print(f"samples as the model sees them: {page}", file=sys.stderr)


def as_json(found: Inspection) -> dict[str, Any]:
    samples = []
    for example in found.examples:
        media = [{name: item[name] for name in ("kind", "width", "height", "times")} for item in example["media"]]
        samples.append({name: example[name] for name in ("key", "source", "text", "target")} | {"media": media})
    return {
        "samples": samples,
        "skipped": Counter(skip.reason for skip in found.skips),
        "unused_fields": {source.name: report.unused for source, report in found.fields.items()},
    }


def require_samples(found: Inspection, split: str) -> None:
    usable = {example["source"] for example in found.examples}
    for name in (source.name for source in found.fields):
        skips = [skip for skip in found.skips if skip.source == name]
        if skips and name not in usable:
            raise too_many_skips(f"source {name} gave no usable sample", skips)
    if not usable:
        raise DataError(f"data.{split} has no samples")


def probe_as_a_launch_does(stream: Stream, found: Inspection) -> None:
    """A launch tries rows from all over a source. What they leave unused joins the report on the rows read here."""
    stream.probe()
    for source, report in found.fields.items():
        findings = stream.findings[source]
        report.unreached |= dict.fromkeys(findings.unused_fields)
        if report.rows:
            stream.findings[source] = findings._replace(fields_line=report.line)


def summary(stream: Stream, config: Any, found: Inspection) -> list[str]:
    train = config.train
    if train.steps is not None:
        total = train.steps * train.global_batch_size
    else:
        total = round(train.epochs * stream.epoch_size()) if stream.train and train.epochs else 0
    lines = stream.describe(total).splitlines()
    sources = Counter(example["source"] for example in found.examples)
    lines.append(f"read {sources.total()} samples: " + ", ".join(f"{n} from {name}" for name, n in sources.items()))
    notes = [note for example in found.examples for note in example["notes"]]
    lines.append(_counts("skipped", [skip.reason for skip in found.skips]))
    lines.append(_counts("shortened", [note for note in notes if note.startswith("cut/")]))
    if others := [note for note in notes if not note.startswith("cut/")]:
        lines.append(_counts("noted", others))
    if tokens := [example["tokens"] for example in found.examples if example["tokens"] is not None]:
        lengths = (f"{name} {np.percentile(tokens, percent):.0f}" for name, percent in _PERCENTILES.items())
        lines.append(f"tokens a sample: {', '.join(lengths)}")
    return lines


def _counts(title: str, events: list[str]) -> str:
    each = ", ".join(f"{count} {event}" for event, count in Counter(events).most_common())
    return f"{title} {len(events)}: {each}" if events else f"{title} 0"


def loader_speed(stream: Stream, samples: int) -> float:
    """Samples a second of the training stream, once its workers have started."""
    with closing(stream.batches()) as batches:
        next(batches)
        started = time.perf_counter()
        counts = [len(batch["keys"]) for batch in itertools.islice(batches, max(2, samples // stream.batch_size))]
        return sum(counts) / (time.perf_counter() - started)


if __name__ == "__main__":
    command(main)
