"""Train a vision-language model: `accelerate launch train_vlm.py CONFIG [key=value ...]`.

To change what a sample becomes, see data/recipes/vlm/recipe.py; for the loss, models/vlm/task.py; for the step,
training/step.py.
"""

from dataclasses import dataclass, field
from typing import ClassVar

from data import Stream, VLMData, VLMRecipe
from models import VLMConfig, VLMLoss, VLMMetrics, VLMTask, load_processor
from training import RunConfig, command, fit, load_config, start_run


@dataclass
class Config(RunConfig):
    task: ClassVar[str] = "vlm"
    parts: ClassVar[tuple[str, ...]] = ("vision", "connector", "language", "lora")

    data: VLMData = field(default_factory=VLMData)
    model: VLMConfig = field(default_factory=VLMConfig)
    loss: VLMLoss = field(default_factory=VLMLoss)
    metrics: VLMMetrics = field(default_factory=VLMMetrics)


def build_recipe(config: Config) -> VLMRecipe:
    return VLMRecipe(config.data, load_processor(config.model))


def build_model(config: Config, recipe: VLMRecipe, task: type[VLMTask] = VLMTask) -> VLMTask:
    return task(config.model, config.loss, config.metrics, recipe.processor, recipe.chat.stop_id)


def main(task: type[VLMTask] = VLMTask) -> None:
    config = load_config(Config)
    with start_run(config) as run:
        with run.ranks.one_per_node_first():
            recipe = build_recipe(config)
            stream = Stream(config.data, recipe, **run.stream_options())  # tries every source before any weights load
            model = build_model(config, recipe, task)
        fit(run, model, stream)
        del model
        run.finish(lambda: build_model(config, recipe, task))


if __name__ == "__main__":
    command(main)
