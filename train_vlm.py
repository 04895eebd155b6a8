"""Train a vision-language model: `accelerate launch train_vlm.py CONFIG [key=value ...]`.

To change what a sample becomes, see data/recipes/vlm/recipe.py; for the loss, models/vlm/objectives/;
for the step, training/step.py. examples/distill.py forks this job.
"""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar

from data import Stream, VLMData, VLMRecipe
from models import VLMConfig, VLMLoss, VLMMetrics, VLMTask, check_score_names, load_processor, pin_revisions
from tools.trained import vlm as trained
from training import Job, RunConfig, command


@dataclass
class Config(RunConfig):
    task: ClassVar[str] = "vlm"
    parts: ClassVar[tuple[str, ...]] = ("vision", "connector", "language", "lora")

    data: VLMData = field(default_factory=VLMData)
    model: VLMConfig = field(default_factory=VLMConfig)
    loss: VLMLoss = field(default_factory=VLMLoss)
    metrics: VLMMetrics = field(default_factory=VLMMetrics)

    def __post_init__(self) -> None:
        super().__post_init__()
        for source in (*self.data.train, *self.data.val):
            check_score_names(source.scores or [], f"the scores of source {source.name or source.path}")

    def unused_keys(self) -> dict[str, str]:
        """A resume refuses an edit of these, since it would change nothing."""
        padded = {} if self.model.flat_rows else {"model.share_prompts": "model.flat_rows is false"}
        return self.loss.unused_keys() | padded


def build_recipe(config: Config) -> VLMRecipe:
    return VLMRecipe(config.data, load_processor(config.model), reads=config.loss.reads)


def build_model(config: Config, recipe: VLMRecipe, task: type[VLMTask] = VLMTask) -> VLMTask:
    model = task(config.model, config.loss, config.metrics, recipe.processor, recipe.chat.stop_id)
    trained_parts = [part for part in config.parts if config.optimizer.rate(part)]
    model.add_reference(trained_parts, config.init_from)  # only where the objective has one, as DPO does
    return model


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
    prompt_recipe=trained.prompt_recipe,
    predict=trained.predict,
    inference_settings=trained.inference_settings,
)


def job_with(task: type[VLMTask]) -> Job:
    """This job with a subclass of the task, under that class's name."""
    return JOB if task is VLMTask else JOB.fork(task.__name__, build_model=partial(build_model, task=task))


def main(task: type[VLMTask] = VLMTask) -> None:
    job_with(task).train()


if __name__ == "__main__":
    command(main)
