"""Use a trained model once, with the preprocessing of its training.

VLM: caption the images or videos, or answer --prompt about them.
Tokenizer: write the image's reconstruction to --output.
MLM: fill each mask token in --prompt, looking at the image.
"""

from pathlib import Path

import torch

from data.sources.paths import is_url
from training import Request, RunError, command

from .jobs import open_model, parser_for, split_overrides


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
    parser.add_argument("--output", type=Path, help="where a picture goes (a tokenizer's default: reconstruction.png)")
    arguments = parser.parse_intermixed_args()
    media, overrides = split_overrides(arguments.words)
    if missing := [path for path in media if not is_url(path) and not Path(path).exists()]:
        raise RunError(f"{missing[0]} does not exist")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    job, trained = open_model(arguments.model, overrides, arguments.job, inference=True)
    if job.generate is None:
        raise RunError(f"the job {job.name} has no `generate` function")
    trained.model.to(device)
    print(job.generate(trained, Request(media, arguments.prompt, arguments.output, device)))


if __name__ == "__main__":
    command(main)
