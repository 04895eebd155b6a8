"""Train a BERT that reads the picture: `accelerate launch train_mlm.py CONFIG [key=value ...]`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from data import MLMData, MLMRecipe, Stream, text_corpus
from models import MLMConfig, MLMLoss, MLMTask, build_image_bert, load_text_tokenizer, pin_revisions
from tools.trained import mlm as trained
from training import Job, RunConfig, RunError, command

VOCABULARY_ROWS = 200_000  # of each source, when a vocabulary is made from the training text


@dataclass
class Config(RunConfig):
    task: ClassVar[str] = "mlm"
    parts: ClassVar[tuple[str, ...]] = ("vision", "connector", "language")

    data: MLMData = field(default_factory=MLMData)
    model: MLMConfig = field(default_factory=MLMConfig)
    loss: MLMLoss = field(default_factory=MLMLoss)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.loss.contrastive_weight and any(source.batch_size for source in self.data.train):
            raise RunError("loss.contrastive_weight needs one micro-batch size: remove the sources' batch_size")


def build_recipe(config: Config) -> MLMRecipe:
    tokenizer = load_text_tokenizer(config.model, lambda: text_corpus(config.data, VOCABULARY_ROWS))
    return MLMRecipe(config.data, tokenizer, images=config.model.vision is not None)


def build_model(config: Config, recipe: MLMRecipe) -> MLMTask:
    bert = build_image_bert(config.model, recipe.tokenizer, config.data.image_size, config.data.max_length)
    return MLMTask(bert, recipe.tokenizer, config.loss)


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
