"""Train a BERT that reads the picture: `accelerate launch train_mlm.py CONFIG [key=value ...]`."""

from dataclasses import dataclass, field
from typing import ClassVar

from data import MLMData, MLMRecipe, Stream, text_corpus
from models import MLMConfig, MLMLoss, MLMTask, build_image_bert, load_text_tokenizer
from training import RunConfig, RunError, command, fit, load_config, start_run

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


def main() -> None:
    config = load_config(Config)
    with start_run(config) as run:
        with run.ranks.one_per_node_first():
            recipe = build_recipe(config)
            stream = Stream(config.data, recipe, **run.stream_options())
            model = build_model(config, recipe)
        fit(run, model, stream)
        del model
        run.finish(lambda: build_model(config, recipe))


if __name__ == "__main__":
    command(main)
