"""Eight frames from a clip, with one decoding thread."""

from functools import partial
from pathlib import Path

import av
import numpy as np

from data.sample import Sample
from data.settings import Limits
from data.video import Clip, FrameSampling, read_video

from .inputs import Inputs, write_clip
from .timing import interleave, report, require


def clips(inputs: Inputs) -> None:
    """8 frames from each clip, at its own size"""
    wanted = {path: _frame_numbers(path) for path in inputs.clips}
    readers = {"full PyAV decode": _full_decode, "decord": _decord, "ours": lambda path, _: _ours(path).frames}
    try:
        import decord  # noqa: F401
    except ImportError:
        print("  decord is not installed, and is left out")
        del readers["decord"]
    for path, numbers in wanted.items():
        frames = [reader(path, numbers).astype(int) for reader in readers.values()]
        require(
            all(np.abs(other - frames[-1]).mean() < 1.5 for other in frames), f"frames of {path}"
        )  # their colour conversions round differently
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
