"""Use a trained model once, with the preprocessing of its training.

VLM: caption the images or videos, or answer --prompt about them.
Tokenizer: write the image's reconstruction to --output.
MLM: fill each mask token in --prompt, looking at the image.
"""

import copy
import dataclasses
import random
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from data.media.images import looks_like_picture
from data.recipes.base import make_batch
from data.sample import Sample
from data.settings import SourceConfig
from data.sources.paths import is_url, open_shard
from training import RunError, command
from training.protocols import to_device

from .jobs import Trained, open_trained, parser_for, split_overrides


def answer(trained: Trained, media: list[str], prompt: str | None, device: torch.device) -> str:
    parts = [{"type": _kind_of(path, trained.config.data.limits.network_tries), "path": path} for path in media]
    if not media and not prompt:
        raise RunError("give an image or a video, or a --prompt")
    parts.append({"type": "text", "text": prompt or _settings(trained).prompts[0]})
    # The recipe cuts the prompt off in front of an answer, so any answer will do.
    turns = [{"role": "user", "content": parts}, {"role": "assistant", "content": "unknown"}]
    return trained.model.generate(_batch(trained, {"messages": turns}, device))[0]


def reconstruct(trained: Trained, media: list[str], output: Path, device: torch.device) -> str:
    if len(media) != 1:
        raise RunError("give one image to reconstruct")
    tokenizer = trained.model.tokenizer
    codes = tokenizer.encode(_batch(trained, {"image": media[0]}, device)["images"] / 127.5 - 1)
    pixels = ((tokenizer.decode(codes)[0] + 1) * 127.5).round().byte()
    output.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy()).save(output)
    return f"{codes.shape[1]} x {codes.shape[2]} codes, reconstructed to {output}"


def fill(trained: Trained, media: list[str], prompt: str | None, device: torch.device) -> str:
    tokenizer = trained.recipe.tokenizer
    if tokenizer.mask_token not in (prompt or ""):
        raise RunError(f"give a --prompt with {tokenizer.mask_token} in it")
    if len(media) != trained.recipe.images:
        raise RunError("give one image" if trained.recipe.images else "this model reads text only")
    images = trained.recipe.picture(_sample(trained, {"image": media[0]}))["image"][None].to(device) if media else None
    ids = tokenizer(
        prompt, return_tensors="pt", truncation=True, max_length=trained.config.data.max_length
    ).input_ids.to(device)
    guesses = trained.model.model(ids, images=images).argmax(-1)
    return tokenizer.decode(torch.where(ids == tokenizer.mask_token_id, guesses, ids)[0], skip_special_tokens=True)


def _kind_of(path: str, tries: int) -> str:
    if Path(path).is_dir():
        return "video"
    with open_shard(path, tries) as file:
        return "image" if looks_like_picture(file.read(16)) else "video"


def _source(trained: Trained) -> SourceConfig:
    """A run with one source may have put its settings there; they then apply here too."""
    sources = trained.config.data.train
    source = copy.copy(sources[0]) if len(sources) == 1 else SourceConfig("")
    for item in dataclasses.fields(SourceConfig):
        setattr(source, item.name, getattr(SourceConfig("", allow_urls=True), item.name))
    return source


def _settings(trained: Trained) -> Any:
    return trained.config.data.for_source(_source(trained))


def _sample(trained: Trained, fields: dict[str, Any]) -> Sample:
    return Sample("input", fields, "the command line", config=_source(trained))


def _batch(trained: Trained, fields: dict[str, Any], device: torch.device) -> dict[str, Any]:
    examples = trained.recipe.examples(_sample(trained, fields), random.Random(0), train=False)
    return to_device(make_batch(trained.recipe, [examples[0] | {"key": "input", "source": ""}]), device)


@torch.no_grad()
def main() -> None:
    parser = parser_for("generate", __doc__)
    parser.add_argument("model", help="an export, or a run or checkpoint folder")
    parser.add_argument(
        "words",
        nargs="*",
        metavar="MEDIA | key=value",
        help="files or URLs, and overrides such as metrics.max_new_tokens=200",
    )
    parser.add_argument("--prompt", help="the question, or the text with masks")
    parser.add_argument(
        "--output", type=Path, default=Path("reconstruction.png"), help="where a tokenizer's picture goes"
    )
    arguments = parser.parse_intermixed_args()
    media, overrides = split_overrides(arguments.words)
    if missing := [path for path in media if not is_url(path) and not Path(path).exists()]:
        raise RunError(f"{missing[0]} does not exist")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    trained = open_trained(arguments.model, overrides)
    trained.model.to(device)
    if trained.config.task == "tokenizer":
        print(reconstruct(trained, media, arguments.output, device))
    else:
        print((answer if trained.config.task == "vlm" else fill)(trained, media, arguments.prompt, device))


if __name__ == "__main__":
    command(main)
