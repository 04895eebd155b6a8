"""Train an image tokenizer: `accelerate launch train_tokenizer.py CONFIG [key=value ...]`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from data import Stream, TokenizerData, TokenizerRecipe
from models import TokenizerConfig, TokenizerLoss, TokenizerMetrics, TokenizerTask, pin_revisions
from tools.trained import tokenizer as trained
from training import Job, RunConfig, RunError, command


@dataclass
class Config(RunConfig):
    task: ClassVar[str] = "tokenizer"
    parts: ClassVar[tuple[str, ...]] = ("encoder", "quantizer", "decoder", "discriminator", "alignment")

    data: TokenizerData = field(default_factory=TokenizerData)
    model: TokenizerConfig = field(default_factory=TokenizerConfig)
    loss: TokenizerLoss = field(default_factory=TokenizerLoss)
    metrics: TokenizerMetrics = field(default_factory=TokenizerMetrics)

    def __post_init__(self) -> None:
        super().__post_init__()
        side, gan = self.data.image_size, self.loss.gan
        if side % self.model.downsampling:
            raise RunError(
                f"data.image_size ({side}) must be a multiple of the model's downsampling ({self.model.downsampling})"
            )
        if gan.weight and side < 3 * 2**gan.layers:
            raise RunError(f"loss.gan.layers={gan.layers} needs a data.image_size of at least {3 * 2**gan.layers}")

    def unused_keys(self) -> dict[str, str]:
        """A resume refuses an edit of these, since it would change nothing."""
        return self.loss.unused_keys(self.model.quantizer)


def build_recipe(config: Config) -> TokenizerRecipe:
    rows, columns = config.model.grid(config.data.image_size)
    return TokenizerRecipe(config.data, config.model.downsampling, tokens=rows * columns)


def build_model(config: Config, recipe: TokenizerRecipe) -> TokenizerTask:
    model = replace(config.model, image_size=config.model.image_size or config.data.image_size)
    return TokenizerTask(model, config.loss, config.metrics)


JOB = Job(
    name=Path(__file__).stem,  # so a copy of this file is another job
    config_class=Config,
    build_recipe=build_recipe,
    build_model=build_model,
    stream_class=Stream,
    pin_revisions=pin_revisions,
    open_export=trained.open_export,
    recognises=trained.recognises,
    generate=trained.generate,
)


def main() -> None:
    JOB.train()


if __name__ == "__main__":
    command(main)
