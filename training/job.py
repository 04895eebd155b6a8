"""The Job contract: all that a script is made of, as one object. Training and every tool use it."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .config import build_config, load_config
from .loop import fit
from .run.checkpoints import Checkpoint, stored_revisions
from .run.folder import start_run
from .settings import RunConfig


class Trained(NamedTuple):
    """A model as the tools use it, with the settings and the recipe of its training."""

    config: Any
    recipe: Any
    model: Any  # a models.Task in eval mode


class Request(NamedTuple):
    """What `tools.generate` was asked for."""

    media: list[str]  # paths or URLs
    prompt: str | None
    output: Path | None  # where a picture goes; None leaves the name to the job
    device: torch.device  # where the model already is


class Sampling(NamedTuple):
    """How `tools.predict` draws each token."""

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token


def load_export_into_new_model(job: "Job", path: str, values: dict[str, Any], overrides: Sequence[str]) -> Trained:
    """The default export loader. `values` is the config that the export recorded."""
    trained = job.build(job.config_from(values, overrides))
    trained.model.load_export(path)
    return trained


@dataclass(frozen=True)
class Job:
    """A file that sets `JOB = Job(...)` trains with `command(JOB.train)`, and every tool takes it as `--job FILE`."""

    name: str  # runs record it, and only a job of the same name opens them
    config_class: type[RunConfig]
    build_recipe: Callable[[Any], Any]  # config -> data.Recipe
    build_model: Callable[[Any, Any], Any]  # config, recipe -> models.Task
    stream_class: Callable[..., Any]  # data.Stream
    # The rest is for the tools.
    open_export: Callable[["Job", str, dict[str, Any], Sequence[str]], Trained] = load_export_into_new_model
    recognises: Callable[[Path], bool] | None = None  # whether a model from elsewhere is of this job's kind
    generate: Callable[[Trained, Request], str] | None = None  # returns the text to print
    prompt_recipe: Callable[[Trained, str | None], Any] | None = None  # the recipe of `predict`, given `--prompt`
    predict: Callable[[Trained, Any, Sampling], list[dict[str, Any]]] | None = None  # a line for each of a batch
    inference_settings: Callable[[dict[str, Any]], dict[str, Any]] = dict  # drops what only the loss needs of a config
    # `models.pin_revisions`, which makes a resume and the tools load the Hub commits that a checkpoint recorded.
    pin_revisions: Callable[[dict[str, str]], None] | None = None

    def fork(self, name: str, **changes: Any) -> "Job":
        """This job under a name of its own, with some fields replaced."""
        return dataclasses.replace(self, name=name, **changes)

    def train(self) -> None:
        """Train from the command line's `CONFIG [key=value ...]`."""
        config = self.load_config()
        with start_run(config) as run:
            if run.is_finished:
                return
            self._pin(config, run.checkpoint)
            with run.ranks.one_per_node_first():
                recipe = self.build_recipe(config)
                stream = self.build_stream(config, recipe, **run.stream_options())  # fails before any weights load
                model = self.build_model(config, recipe)
            fit(run, model, stream)
            del model
            run.finish(lambda: self.build_model(config, recipe))

    def load_config(self, arguments: Sequence[str] | None = None) -> Any:
        """From `CONFIG [key=value ...]`, by default those of the command line."""
        return self._named(load_config(self.config_class, arguments, self.name))

    def config_from(self, values: dict[str, Any], overrides: Sequence[str] = ()) -> Any:
        """From the plain values that a checkpoint or an export recorded."""
        return self._named(build_config(self.config_class, values, overrides))

    def build_stream(self, config: Any, recipe: Any, **options: Any) -> Any:
        return self.stream_class(config.data, recipe, **options)

    def build(self, config: Any, checkpoint: Checkpoint | None = None) -> Trained:
        """The recipe and the model as a run of `config` first has them, on the base model of `checkpoint`."""
        self._pin(config, checkpoint)
        torch.manual_seed(config.seed)
        recipe = self.build_recipe(config)
        return Trained(config, recipe, self.build_model(config, recipe).eval())

    def _pin(self, config: Any, checkpoint: Checkpoint | None) -> None:
        if self.pin_revisions and checkpoint:
            self.pin_revisions(checkpoint.base.revisions)
        elif self.pin_revisions:
            self.pin_revisions(stored_revisions(config.init_from) if config.init_from else {})

    def _named(self, config: Any) -> Any:
        config.job_name = self.name
        return config
