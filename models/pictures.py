"""Sheets of pictures with a few lines under each, for a run's `samples/` folder."""

import math
import textwrap
import warnings
from pathlib import Path

import numpy as np

MOST_SHOWN = 16


def draw_sheet(cells: list[tuple[np.ndarray | None, list[str]]], path: Path) -> None:
    """Each cell is an (H, W, 3) uint8 picture or None, and its lines of text."""
    from matplotlib.figure import Figure

    cells = cells[:MOST_SHOWN]
    columns = min(4, len(cells))
    rows = math.ceil(len(cells) / columns)
    figure = Figure(figsize=(3 * columns, 2.6 * rows))
    for index, (picture, lines) in enumerate(cells):
        left, bottom = index % columns / columns, 1 - (index // columns + 1) / rows
        if picture is not None:
            axes = figure.add_axes(
                (left + 0.04 / columns, bottom + 0.38 / rows, 0.92 / columns, 0.58 / rows), anchor="SW"
            )
            axes.imshow(picture)
            axes.set_axis_off()
        text = "\n".join(textwrap.fill(" ".join(line.split()), 46, max_lines=2) for line in lines)
        figure.text(left + 0.04 / columns, bottom + 0.35 / rows, text, fontsize=8, va="top", parse_math=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the font lacks some scripts
        figure.savefig(path, dpi=90)


def draw_boxes(picture: np.ndarray, boxes: list[list[float]], frame: tuple[int, int], colour: str) -> np.ndarray:
    """A copy with boxes (x1, y1, x2, y2) and points (x, y), whose coordinates run to `frame`'s width and height."""
    from PIL import Image, ImageDraw

    image = Image.fromarray(picture)
    pen = ImageDraw.Draw(image)
    for corners in boxes:
        xs = sorted(min(max(x / frame[0], 0), 1) * (image.width - 1) for x in corners[0::2])
        ys = sorted(min(max(y / frame[1], 0), 1) * (image.height - 1) for y in corners[1::2])
        if len(corners) == 2:
            pen.circle((xs[0], ys[0]), 2, colour)
        else:
            pen.rectangle((xs[0], ys[0], xs[1], ys[1]), outline=colour)
    return np.asarray(image)
