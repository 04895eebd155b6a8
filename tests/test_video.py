import os
import random
import select

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from data import BadSample
from data.media import video_decode
from data.media.guarded import call_guarded
from data.media.video import FrameSampling, read_video
from data.sample import Sample
from data.settings import Limits
from tests.support import files

FORMATS = [
    ("mp4", "libx264", {"g": "12", "bf": "3"}),
    ("mp4", "libx264", {"x264-params": "keyint=12:bframes=3:b-adapt=0:open-gop=1"}),
    ("mov", "libx265", {"x265-params": "keyint=12:log-level=none"}),
    ("mkv", "libx264", {"g": "12", "bf": "2"}),
    ("webm", "libvpx", {"g": "12"}),
    ("avi", "mpeg4", {"g": "12", "bf": "2"}),
    ("avi", "libx264", {"g": "12", "bf": "2"}),
    ("gif", "gif", {}),
]


def clip_of(value, sampling, rng=None, limits=None, **options):
    return read_video(
        str(value) if isinstance(value, os.PathLike) else value,
        Sample("", {}, ""),
        sampling,
        limits or Limits(),
        rng,
        **options,
    )


def full_decode(path):
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    pictures = [
        np.rot90(frame.reformat(format="rgb24", interpolation="BICUBIC").to_ndarray(), frame.rotation // 90)
        for frame in frames
    ]
    return np.array(sorted(frame.time for frame in frames)) - frames[0].time, pictures


def indices_in(clip, times, pictures):
    indices = [int(np.abs(times - time).argmin()) for time in clip.times]
    assert clip.times == pytest.approx(times[indices], abs=1e-6)
    assert all(np.array_equal(frame, pictures[index]) for frame, index in zip(clip.frames, indices, strict=True))
    return indices


@pytest.mark.parametrize(("suffix", "codec", "options"), FORMATS)
def test_sampled_frames_and_times_equal_a_full_decode(tmp_path, suffix, codec, options):
    path = files.write_video(tmp_path / f"clip.{suffix}", 120, codec, size=(64, 64), **options)
    times, pictures = full_decode(path)
    path = path.rename(tmp_path / "misnamed.jpg")
    assert indices_in(clip_of(path, FrameSampling(8)), times, pictures) == [7, 22, 37, 52, 67, 82, 97, 112]
    assert indices_in(clip_of(path.read_bytes(), FrameSampling(4, start=6.0, end=8.0)), times, pictures) == [
        62,
        67,
        72,
        77,
    ]
    assert (
        len(clip_of(path, FrameSampling(99, fps=0.5)).times) == 6
        and clip_of(path, FrameSampling(3, fps=2)).times[-1] > 9
    )
    for seed in range(6):
        indices = indices_in(clip_of(path, FrameSampling(5), random.Random(seed)), times, pictures)
        assert [index // 24 for index in indices] == [0, 1, 2, 3, 4]


def test_a_variable_rate_is_sampled_by_time(tmp_path):
    stamps = [20 * index for index in range(50)] + [1000 + 300 * index for index in range(10)]
    path = files.write_video(tmp_path / "clip.mkv", 60, rate=50, times=stamps, bf="0")
    clip = clip_of(path, FrameSampling(4, end=3.6))
    assert indices_in(clip, *full_decode(path)) == [22, 51, 54, 57]


def test_only_what_is_needed_is_decoded(tmp_path, monkeypatch):
    path, made, shot = files.write_video(tmp_path / "long.mkv", 1500, g="10"), [], video_decode._Shot
    monkeypatch.setattr(video_decode, "_Shot", lambda *parts: made.append(1) or shot(*parts))
    with path.open("rb") as file:
        clip = video_decode.decode_clip(file, FrameSampling(4), lambda *_: (16, 24), 1)
    assert clip.frames.shape == (4, 16, 24, 3) and clip.size == (48, 32) and 4 < len(made) < 80


def test_a_short_clip_repeats_its_last_frame_or_is_skipped(tmp_path):
    path = files.write_video(tmp_path / "clip.mp4", 3)
    assert indices_in(clip_of(path, FrameSampling(5)), *full_decode(path)) == [0, 1, 2, 2, 2]
    with pytest.raises(BadSample, match="short_video"):
        clip_of(path, FrameSampling(5, skip_short=True))


def test_a_frame_folder_is_in_numeric_order_and_honours_the_range(tmp_path):
    for index in range(20):
        Image.new("RGB", (8, 8), (index, 0, 0)).save(tmp_path / f"frame{index}.png")
    for value in (tmp_path, [str(tmp_path / f"frame{index}.png") for index in range(20)]):
        clip = clip_of(value, FrameSampling(2, start=4, end=8), folder_fps=2)
        assert clip.frames[:, 0, 0, 0].tolist() == [10, 14] and clip.times == [5, 7]


def test_a_picture_under_a_video_s_name_is_a_clip_of_one_frame():
    assert clip_of(files.jpeg(0), FrameSampling(2)).frames.shape == (2, 32, 48, 3)


def test_broken_videos_are_skipped_with_their_name(tmp_path):
    whole = files.write_video(tmp_path / "whole.avi", 300, "mpeg4").read_bytes()
    playlist = f"ffconcat version 1.0\nfile '{tmp_path}/whole.avi'\n".encode()
    for name, data in (("junk.mp4", b"junk" * 100), ("empty.mp4", b""), ("playlist.mp4", playlist)):
        (tmp_path / name).write_bytes(data)
        with pytest.raises(BadSample, match=f"bad_video: .*{name}"):
            clip_of(tmp_path / name, FrameSampling())
    with pytest.raises(BadSample, match="missing_file"):
        clip_of(tmp_path / "gone.mp4", FrameSampling())
    with pytest.raises(BadSample, match="bad_time_range"):
        clip_of(whole, FrameSampling(start=40))


def test_a_stalled_decode_is_killed_and_the_next_one_works(tmp_path):
    os.mkfifo(tmp_path / "stuck.mp4")
    helper = call_guarded(os.getpid, (), 30)
    with pytest.raises(BadSample, match=r"video_timeout.*data\.limits\.video_seconds"):
        clip_of(tmp_path / "stuck.mp4", FrameSampling(), limits=Limits(video_seconds=0.3))
    assert not psutil.pid_exists(helper)
    assert len(clip_of(files.write_video(tmp_path / "clip.mp4"), FrameSampling()).frames) == 8


def test_real_files_equal_a_full_decode(real_data):
    paths = sorted((real_data / "video-formats").iterdir())
    assert len(paths) == 9
    for path in paths:
        times, pictures = full_decode(path)
        indices = indices_in(clip_of(path, FrameSampling(3)), times, pictures)
        assert indices == pytest.approx([len(times) * part / 6 for part in (1, 3, 5)], abs=2.5), path
        indices_in(clip_of(path, FrameSampling(8), random.Random(0)), times, pictures)
    assert clip_of(real_data / "video-formats/video_90.mov", FrameSampling(1)).size == (320, 568)


def test_a_decoding_helper_ends_with_its_parent_even_if_another_process_holds_its_pipe():
    (alive, held_by_helper), (waiting, release) = os.pipe(), os.pipe()
    if not (parent := os.fork()):
        try:
            os.write(held_by_helper, call_guarded(bytes, (1,), 60))
            os.close(held_by_helper)
            if not os.fork():  # as a later helper does, it inherits the parent's end of the first one's pipe
                os.read(waiting, 1)
        finally:
            os._exit(0)
    os.close(held_by_helper)
    os.waitpid(parent, 0)
    try:
        assert os.read(alive, 1) == b"\0"
        assert select.select([alive], [], [], 60)[0] and os.read(alive, 1) == b""
    finally:
        os.write(release, b"x")
        for end in (alive, waiting, release):
            os.close(end)


def test_a_relative_path_follows_the_working_folder(tmp_path, monkeypatch):
    for name, frames in (("first", 10), ("second", 20)):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        files.write_video(tmp_path / name / "clip.mp4", frames)
        assert clip_of("clip.mp4", FrameSampling(2)).duration == pytest.approx(frames / 10)
