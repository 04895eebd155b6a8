"""Samples from the generator's demo, and judges each drawing from its pixels by a rule that knows no model."""

import argparse
import json
from typing import NamedTuple

import torch

from data.sources.demo import COLOURS
from examples.train_generator import JOB
from tools.jobs import open_trained
from training import command


class Verdict(NamedTuple):
    name: str  # the class, such as "red circle"
    corner: tuple[bool, bool]  # whether it is at the bottom, and at the right


def judge(picture: torch.Tensor) -> Verdict | None:
    """For (3, 64, 64) in [0, 255]. None unless it shows exactly one shape, of about the size that the data has."""
    background = picture.flatten(1).median(dim=1).values
    contrast = (picture - background[:, None, None]).norm(dim=0)
    inside = contrast > max(60, 0.5 * contrast.flatten().topk(100).values[-1].item())
    rows, columns = inside.nonzero().unbind(1)
    if len(rows) < 100:
        return None
    height, width = (int(places.max() - places.min()) + 1 for places in (rows, columns))
    if min(height, width) < 16 or max(height, width) > 32:
        return None
    filled = len(rows) / (height * width)  # a triangle fills half of its box, a circle 0.785 and a square all
    shape = "triangle" if filled < 0.65 else "circle" if filled < 0.87 else "square"
    paint = picture[:, inside].median(dim=1).values
    colour = min(COLOURS, key=lambda name: (paint - torch.tensor(COLOURS[name])).norm().item())
    return Verdict(f"{colour} {shape}", (bool(rows.float().mean() > 32), bool(columns.float().mean() > 32)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.judge_drawings", description=__doc__)
    parser.add_argument("generator", help="the run or the export of configs/generator/demo.yaml")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as metrics.guidance=1")
    parser.add_argument("--samples", type=int, default=20, help="of each class")
    arguments = parser.parse_intermixed_args()
    _, recipe, model = open_trained(arguments.generator, arguments.overrides, JOB)
    torch.manual_seed(0)
    classes = torch.arange(len(recipe.classes)).repeat_interleave(arguments.samples)
    pictures = (model.sample(classes) + 1) * 127.5
    right, corners = {}, {}
    for name, of_class in zip(recipe.classes, pictures.split(arguments.samples), strict=True):
        matching = [verdict for verdict in map(judge, of_class) if verdict and verdict.name == name]
        right[name], corners[name] = len(matching), len({verdict.corner for verdict in matching})
    figures = {
        "samples": len(pictures),
        "distinct_samples": len(pictures.round().unique(dim=0)),
        "accuracy": sum(right.values()) / len(pictures),
        "accuracy_of_the_worst_class": min(right.values()) / arguments.samples,
        "mean_corners_of_a_class": sum(corners.values()) / len(corners),
    }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    command(main)
