"""`demo://NAME/SPLIT`: small data sets, drawn once into real files in the cache."""

import io
import itertools
import json
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..errors import DataError
from ..stream.shuffle import seeded
from .cache import Cache
from .writers import ArrowWriter, ShardWriter

COLOURS = {
    "red": (220, 40, 40), "green": (40, 170, 60), "blue": (50, 80, 230),
    "yellow": (235, 215, 40), "purple": (150, 60, 190), "white": (240, 240, 240),
}  # fmt: skip
SHAPES = ("circle", "square", "triangle")
PLACES = {"top left": (16, 16), "top right": (48, 16), "bottom left": (16, 48), "bottom right": (48, 48)}
DIRECTIONS = ("left", "right", "up", "down")
WORDS = [
    "apple", "bank", "bell", "bird", "boat", "book", "bread", "cake", "chair", "city", "cloud", "coin", "door",
    "dream", "drum", "exit", "farm", "fire", "fish", "flag", "fox", "frog", "game", "gate", "glass", "gold", "hand",
    "hill", "horse", "hotel", "ice", "jazz", "key", "king", "lamp", "leaf", "lion", "map", "milk", "moon", "night",
    "ocean", "open", "park", "piano", "queen", "rain", "river", "road", "salt", "ship", "shop", "snow", "star",
    "sun", "taxi", "tree", "wind", "wolf", "zoo",
]  # fmt: skip
_SIDE, _VERSION = 64, 1
_CAPTION = "a {colour} {shape} at the {place}"
_CELLS = 10  # a scene's boxes lie on a grid of this many cells a side, so no digit of an answer is left to chance
_SCENE_COLOURS = ("red", "green", "blue")
Box = tuple[int, int, int, int]  # left, top, right, bottom


def demo_path(name: str, cache: Cache) -> str:
    kind, _, split = name.partition("/")
    if kind not in _SETS or split not in ("train", "val"):
        raise DataError(f"demo://{name} does not exist: use demo://NAME/train or /val, with one of {', '.join(_SETS)}")
    write, counts, file = _SETS[kind]

    def build(folder: Path) -> None:
        folder.mkdir()
        write(folder / file, counts[split == "val"], seeded(name))

    return str(cache.entry(f"demo-{kind}-{split}", (_VERSION, counts), build) / file)


def _draw_shape(image: Image.Image, shape: str, colour: tuple[int, ...], x: float, y: float, radius: float) -> None:
    pen, box = ImageDraw.Draw(image), (x - radius, y - radius, x + radius, y + radius)
    if shape == "triangle":
        pen.polygon([(x, y - radius), (x - radius, y + radius), (x + radius, y + radius)], colour)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)(box, colour)


def _draw_in_box(image: Image.Image, shape: str, colour: tuple[int, ...], box: Box) -> None:
    pen, (left, top, right, bottom) = ImageDraw.Draw(image), box
    if shape == "triangle":
        pen.polygon([((left + right - 1) / 2, top), (left, bottom - 1), (right - 1, bottom - 1)], colour)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)((left, top, right - 1, bottom - 1), colour)


def _colour(rng: random.Random, low: int, high: int) -> tuple[int, ...]:
    return tuple(rng.randint(low, high) for _ in range(3))


def _encode(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "JPEG", quality=92)
    return buffer.getvalue()


def _shape_in_a_corner(rng: random.Random) -> tuple[bytes, dict[str, str]]:
    """A picture, and its colour, shape and place."""
    colour, shape, place = rng.choice(list(COLOURS)), rng.choice(SHAPES), rng.choice(list(PLACES))
    image = Image.new("RGB", (_SIDE, _SIDE), _colour(rng, 0, 50))
    x, y = (centre + rng.uniform(-2, 2) for centre in PLACES[place])
    _draw_shape(image, shape, COLOURS[colour], x, y, rng.uniform(10, 13))
    return _encode(image), {"colour": colour, "shape": shape, "place": place}


def _write_shapes(folder: Path, count: int, rng: random.Random) -> None:
    """One of 72 captions: a colour, a shape and a corner."""
    with ShardWriter(folder, 1000) as shards:
        for index in range(count):
            picture, facts = _shape_in_a_corner(rng)
            shards.write(f"{index:06d}", {"jpg": picture, "txt": _CAPTION.format(**facts).encode()})


def _write_shape_pairs(folder: Path, count: int, rng: random.Random) -> None:
    """Preference pairs: the true caption, and one with a wrong colour, shape or corner."""
    possible = {"colour": list(COLOURS), "shape": list(SHAPES), "place": list(PLACES)}
    with ShardWriter(folder, 1000) as shards:
        for index in range(count):
            picture, facts = _shape_in_a_corner(rng)
            changed = rng.choice(list(facts))
            wrong = facts | {changed: rng.choice([value for value in possible[changed] if value != facts[changed]])}
            row = {
                "question": "Describe this in one sentence.",
                "chosen": _CAPTION.format(**facts),
                "rejected": _CAPTION.format(**wrong),
            }
            shards.write(f"{index:06d}", {"jpg": picture, "json": json.dumps(row).encode()})


def _write_drawings(folder: Path, count: int, rng: random.Random) -> None:
    """18 classes, each a colour and a shape. The corner, size and background vary within a class."""
    with ShardWriter(folder, 1000) as shards:
        for index in range(count):
            picture, facts = _shape_in_a_corner(rng)
            shards.write(f"{index:06d}", {"jpg": picture, "cls": "{colour} {shape}".format(**facts).encode()})


def _write_scenes(folder: Path, count: int, rng: random.Random, shapes: int) -> None:
    """Shapes of different colours in a picture of any size, and a question for each, whose answer is its box."""
    with ShardWriter(folder, 1000) as shards:
        for index in range(count):
            cell_width = rng.randint(8, 20)
            cell_height = round(cell_width * rng.uniform(0.75, 1.33))
            image = Image.new("RGB", (_CELLS * cell_width, _CELLS * cell_height), _colour(rng, 0, 50))
            names, boxes = [], []
            for colour, cells in zip(rng.sample(_SCENE_COLOURS, shapes), _boxes_apart(shapes, rng), strict=True):
                left, top, right, bottom = cells
                box = left * cell_width, top * cell_height, right * cell_width, bottom * cell_height
                shape = rng.choice(SHAPES)
                _draw_in_box(image, shape, COLOURS[colour], box)
                names.append(f"{colour} {shape}")
                boxes.append(box)
            questions = [{"q": "Find the <ref-object>.", "a": "<bbox>"}] * shapes
            row = {"QA": questions, "objects": {"ref": names, "bbox": boxes}}
            shards.write(f"{index:06d}", {"jpg": _encode(image), "json": json.dumps(row).encode()})


def _boxes_apart(count: int, rng: random.Random) -> list[Box]:
    """Boxes of three or four cells a side that do not overlap."""
    while True:
        boxes = []
        for _ in range(count):
            side = rng.randint(3, 4)
            left, top = rng.randint(0, _CELLS - side), rng.randint(0, _CELLS - side)
            boxes.append((left, top, left + side, top + side))
        if not any(itertools.starmap(_overlap, itertools.combinations(boxes, 2))):
            return boxes


def _overlap(one: Box, other: Box) -> bool:
    return one[0] < other[2] and other[0] < one[2] and one[1] < other[3] and other[1] < one[3]


def _write_words(path: Path, count: int, rng: random.Random) -> None:
    """Three unrelated words, one a line, so that only the picture can tell a masked one."""
    fonts = [ImageFont.load_default(size) for size in (14, 15, 16)]
    with ArrowWriter(path, "demo") as table:
        for index in range(count):
            dark = rng.random() < 0.5
            back, front = ((0, 110), (170, 255)) if dark else ((145, 255), (0, 85))
            patches = np.array([[_colour(rng, *back) for _ in range(3)] for _ in range(3)], dtype=np.uint8)
            image = Image.fromarray(patches).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
            _draw_shape(
                image,
                rng.choice(SHAPES),
                _colour(rng, *back),
                rng.uniform(0, 64),
                rng.uniform(0, 64),
                rng.uniform(8, 20),
            )
            words = rng.sample(WORDS, 3)
            for line, word in enumerate(words):
                font = rng.choice(fonts)
                corner = (rng.uniform(3, max(3, 61 - font.getlength(word))), 3 + 19 * line + rng.uniform(-2, 2))
                ImageDraw.Draw(image).text(corner, word, _colour(rng, *front), font)
            table.write(f"{index:06d}", _encode(image), [" ".join(words)])


def _write_motion(path: Path, count: int, rng: random.Random) -> None:
    """A shape crosses the picture while it hops at random on the other axis.

    It visits every row and every column once, so only the order of the frames shows its direction.
    """
    import av

    side, steady, rows = 32, [5.5 + 3 * frame for frame in range(8)], []
    for index in range(count):
        direction, shape, colour = rng.choice(DIRECTIONS), rng.choice(SHAPES), rng.choice(list(COLOURS.values()))
        background, radius = _colour(rng, 0, 50), rng.uniform(4, 5.5)
        along, across = steady[:: -1 if direction in ("left", "up") else 1], rng.sample(steady, len(steady))
        with av.open(str(path.parent / f"{index:05d}.mp4"), "w") as container:
            stream = container.add_stream("mpeg4", rate=4, width=side, height=side, bit_rate=200_000)
            for x, y in (
                zip(along, across, strict=True) if direction in ("left", "right") else zip(across, along, strict=True)
            ):
                frame = Image.new("RGB", (side, side), background)
                _draw_shape(frame, shape, colour, x, y, radius)
                container.mux(stream.encode(av.VideoFrame.from_image(frame)))
            container.mux(stream.encode())
        turns = [
            {"from": "human", "value": "<video>\nWhich way does the shape move?"},
            {"from": "gpt", "value": direction},
        ]
        rows.append(json.dumps({"video": f"{index:05d}.mp4", "conversations": turns}) + "\n")
    path.write_text("".join(rows))


_SETS: dict[str, tuple[Callable[[Path, int, random.Random], None], tuple[int, int], str]] = {
    "shapes": (_write_shapes, (4000, 200), "shards"),
    "shape_pairs": (_write_shape_pairs, (2000, 200), "shards"),
    "drawings": (_write_drawings, (8000, 360), "shards"),
    "one_shape": (partial(_write_scenes, shapes=1), (1600, 100), "shards"),
    "scenes": (partial(_write_scenes, shapes=3), (6400, 100), "shards"),
    "words": (_write_words, (12000, 1000), "words.arrow"),
    "motion": (_write_motion, (2000, 200), "motion.jsonl"),
}
