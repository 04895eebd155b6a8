"""What tokenizers are worth: their reconstructions, and the samples of a generator that was trained on each.

Every Fréchet distance is to the same test pictures. That of as many training pictures is the best that a model could
reach at this sample count, and that of decoded random codes shows what no learning gives.
"""

import argparse
import json
from collections.abc import Callable

import torch

from data import make_loader
from examples.train_generator import JOB
from models.tokenizer.metrics import frechet_distance, psnr, to_bytes
from models.tokenizer.perceptual import Backbone
from tools.jobs import open_trained
from training import RunError, command

BATCH_SIZE = 100


def in_batches(function: Callable[[torch.Tensor], torch.Tensor], inputs: torch.Tensor) -> torch.Tensor:
    return torch.cat([function(batch) for batch in inputs.split(BATCH_SIZE)])


def random_pictures(source: str, count: int, side: int) -> tuple[torch.Tensor, list[int | str]]:
    """(count, 3, side, side) in [-1, 1], and their labels. The source is read whole, so it must be small."""
    batches = list(make_loader(source, batch_size=BATCH_SIZE))
    pictures = [picture for batch in batches for picture in batch["images"]]
    labels = [label for batch in batches for label in batch["labels"]]
    if len(pictures) < count or any(picture.shape != (3, side, side) for picture in pictures):
        raise RunError(f"{source} must hold at least {count} pictures, all of {side} x {side} px")
    chosen = torch.randperm(len(pictures), generator=torch.Generator().manual_seed(0))[:count].tolist()
    return torch.stack([pictures[index] for index in chosen]) / 127.5 - 1, [labels[index] for index in chosen]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.compare_tokenizers", description=__doc__)
    parser.add_argument("train", help="the source of training pictures")
    parser.add_argument("test", help="the source of test pictures")
    parser.add_argument("generators", nargs="+", help="runs or exports of examples/train_generator.py")
    parser.add_argument("--samples", type=int, default=500, help="pictures in each set")
    parser.add_argument("--backbone", default="facebook/dinov2-small")
    parser.add_argument("--side", type=int, default=84, help="at which the backbone sees the pictures")
    return parser.parse_args()


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    generators = {path: open_trained(path, [], JOB) for path in arguments.generators}
    side = generators[arguments.generators[0]].config.data.image_size
    backbone = Backbone(arguments.backbone, "--backbone").eval()

    def features(pictures: torch.Tensor) -> torch.Tensor:
        return in_batches(lambda batch: backbone.features(to_bytes(batch) / 127.5 - 1, arguments.side), pictures)

    real, labels = random_pictures(arguments.test, arguments.samples, side)
    real_features = features(real)

    def distance(pictures: torch.Tensor) -> float:
        return round(frechet_distance(features(pictures), real_features), 1)

    training_pictures, _ = random_pictures(arguments.train, arguments.samples, side)
    print(json.dumps({"training_pictures": distance(training_pictures)}), flush=True)
    for path, (_, recipe, model) in generators.items():
        torch.manual_seed(0)
        codes = in_batches(model.tokenizer.encode, real)
        reconstructions = in_batches(model.tokenizer.decode, codes)
        figures = {
            "generator": path,
            "tokens": codes[0].numel(),
            "psnr": round(psnr(reconstructions, real).mean().item(), 2),
            "reconstructions": distance(reconstructions),
            "samples": distance(model.sample(torch.tensor([recipe.class_number(label) for label in labels]))),
            "random_codes": distance(in_batches(model.tokenizer.decode, torch.randint_like(codes, model.codes))),
        }
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    command(main)
