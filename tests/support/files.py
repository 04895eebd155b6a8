"""Data files written with the formats' own libraries, not with ours."""

import io
import json
import random
import tarfile

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

WORDS = "red green blue circle square triangle top bottom left right".split()  # noqa: SIM905


def jpeg(seed, size=(48, 32), kind="JPEG"):
    coarse = np.random.default_rng(seed).integers(0, 255, (4, 4, 3), dtype=np.uint8)
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def captioned(count, prefix="s"):
    """(key, members) for each sample."""
    rng = random.Random(prefix)
    captions = [" ".join(rng.choices(WORDS, k=rng.randint(2, 9))) for _ in range(count)]
    return [
        (f"{prefix}{index:04d}", {"jpg": jpeg(index, (32 + 16 * (index % 2), 32)), "txt": captions[index].encode()})
        for index in range(count)
    ]


def write_tar(path, samples, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w", **options) as archive:
        for key, members in samples:
            for suffix, data in members.items():
                header = tarfile.TarInfo(f"{key}.{suffix}")
                header.size = len(data)
                archive.addfile(header, io.BytesIO(data))
    return path


def table(samples):
    return pa.table({
        "image": pa.array([members.get("jpg") for _, members in samples], pa.binary()),
        "caption": pa.array([[members["txt"].decode()] for _, members in samples], pa.list_(pa.string())),
        "image_id": pa.array([key for key, _ in samples], pa.string()),
    })  # fmt: skip


def write_arrow(path, samples, stream=False, **options):
    content = samples if isinstance(samples, pa.Table) else table(samples)
    path.parent.mkdir(parents=True, exist_ok=True)
    with (pa.ipc.new_stream if stream else pa.ipc.new_file)(str(path), content.schema, **options) as writer:
        writer.write_table(content, max_chunksize=16)
    return path


def write_parquet(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table(samples), path, row_group_size=7)
    return path


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_video(path, frames=40, codec="libx264", rate=10, size=(48, 32), times=None, **options):
    """A moving gradient. `times` gives each frame's milliseconds, for a variable rate."""
    from fractions import Fraction

    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, width=size[0], height=size[1], options=options)
        stream.pix_fmt = "rgb8" if codec == "gif" else "yuv420p"
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        for index in range(frames):
            ramp = (
                np.arange(size[0])[None, :, None] * 4
                + np.arange(size[1])[:, None, None] * 2
                + index * np.array([3, 5, 7])
            ) % 256
            frame = av.VideoFrame.from_ndarray(ramp.astype(np.uint8), format="rgb24")
            if times:
                frame.pts, frame.time_base = times[index], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
