"""Eight frames from a clip, with one decoding thread."""

import importlib.util
from functools import partial
from pathlib import Path

import av
import numpy as np

from data.media.video import Clip, FrameSampling, read_video
from data.sample import Sample
from data.settings import Limits

from .inputs import Inputs, write_clip
from .timing import interleave, report, require


def clips(inputs: Inputs) -> None:
    """8 frames from each clip, at its own size"""
    wanted = {path: _frame_numbers(path) for path in inputs.clips}
    readers = {"full PyAV decode": _full_decode, "ours": lambda path, _: _ours(path).frames}
    if importlib.util.find_spec("decord"):
        readers = {"decord, in order": _decord_in_order, "decord, seeking": _decord, **readers}
    else:
        print("  decord is not installed, and is left out")
    truth = {path: _full_decode(path, numbers).astype(int) for path, numbers in wanted.items()}
    for name, reader in readers.items():
        # The readers' colour conversions round differently.
        wrong = [path for path, numbers in wanted.items() if np.abs(reader(path, numbers) - truth[path]).mean() > 1.5]
        if wrong and name == "decord, seeking":  # it loses its place in some AVI files; its time still counts
            print(f"  {name} gives other frames than a full decode for {len(wrong)} of {len(wanted)} clips")
        else:
            require(not wrong, f"{name} on {wrong}")
    sides = {
        name: partial(lambda reader: [reader(*clip) for clip in wanted.items()], reader)
        for name, reader in readers.items()
    }
    report(interleave({**sides}, inputs.rounds), len(wanted), "clips")


def long_video(inputs: Inputs) -> None:
    """8 frames from a generated video of 1 minute, and of 10"""
    minute = 2 if inputs.options.small else 60
    paths = {
        minutes: write_clip(inputs.folder / f"{minutes}min.mp4", minutes * minute, (256, 144)) for minutes in (1, 10)
    }
    for path in paths.values():
        require(
            np.abs(_ours(path).frames.astype(int) - _full_decode(path, _frame_numbers(path))).mean() < 1.5,
            f"frames of {path}",
        )
    seconds = interleave({f"{minutes}": partial(_ours, path) for minutes, path in paths.items()}, inputs.rounds)
    print(
        f"  1 minute {seconds['1'] * 1e3:.0f} ms, 10 minutes {seconds['10'] * 1e3:.0f} ms: "
        f"{seconds['10'] / seconds['1']:.2f} times the cost"
    )


def _ours(path: Path) -> Clip:
    return read_video(str(path), Sample("", {}, ""), FrameSampling(8), Limits())


def _frame_numbers(path: Path) -> list[int]:
    """Which frames we pick, so that the peers can be asked for the same."""
    with av.open(str(path)) as container:
        times = np.sort([frame.time for frame in container.decode(video=0)])
    return [int(np.abs(times - times[0] - time).argmin()) for time in _ours(path).times]


def _full_decode(path: Path, numbers: list[int]) -> np.ndarray:
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        kept = {
            number: frame.to_ndarray(format="rgb24")
            for number, frame in enumerate(container.decode(video=0))
            if number in numbers
        }
    return np.stack([kept[number] for number in numbers])


def _decord(path: Path, numbers: list[int]) -> np.ndarray:
    import decord

    return decord.VideoReader(str(path), num_threads=1).get_batch(numbers).asnumpy()


def _decord_in_order(path: Path, numbers: list[int]) -> np.ndarray:
    import decord

    reader = decord.VideoReader(str(path), num_threads=1)
    frames = ((number, reader.next()) for number in range(max(numbers) + 1))
    kept = {number: frame.asnumpy() for number, frame in frames if number in numbers}
    return np.stack([kept[number] for number in numbers])
