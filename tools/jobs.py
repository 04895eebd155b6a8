"""Finds the Job behind a config or a trained model, so that the tools run the very same code as training.

A fork's job comes only from `--job FILE`. The name that a run recorded is compared, and never imported.
"""

import argparse
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from training import Job, RunError, Trained
from training.config import read_config
from training.run.checkpoints import find_checkpoint
from training.run.export import exported_config

TREE = Path(__file__).resolve().parent.parent
SCRIPTS = ("train_vlm", "train_tokenizer", "train_mlm")


def shipped_jobs() -> list[Job]:
    return [importlib.import_module(script).JOB for script in SCRIPTS]


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    """A tool's parser. Its `job` is the Job of `--job`, or None."""
    program = f"triptych {name}" if "triptych" in sys.modules else f"python -m tools.{name}"
    parser = argparse.ArgumentParser(
        program, description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--job", action=_LoadJob, metavar="FILE", help="the Python file of a fork's job")
    return parser


class _LoadJob(argparse.Action):
    """As a `type`, argparse would replace the file's own errors with "invalid value"."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, file: Any, option_string: Any = None) -> None:
        namespace.job = load_job(file)


def split_overrides(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Paths, and `key=value` overrides."""
    paths: list[str] = []
    overrides: list[str] = []
    for word in words:
        key, equals, _ = word.partition("=")
        is_override = equals and "/" not in key and not os.path.exists(word)
        (overrides if is_override else paths).append(word)
    return paths, overrides


def load_job(file: str) -> Job:
    """The `JOB` of a Python file, or the job of the one task class that it would pass to `train_vlm.main`."""
    path = next((path for path in (Path(file).expanduser(), TREE / file) if path.is_file()), None)
    if path is None or path.suffix != ".py":
        raise RunError(f"--job: {file} is not a Python file")
    module = _import_file(path.resolve())
    if isinstance(job := getattr(module, "JOB", None), Job):
        return job
    import train_vlm

    own_classes = [value for value in vars(module).values() if getattr(value, "__module__", None) == module.__name__]
    tasks = [value for value in own_classes if isinstance(value, type) and issubclass(value, train_vlm.VLMTask)]
    if len(tasks) != 1:
        raise RunError(f"--job: {file} must set JOB to a training.Job, or define exactly one subclass of VLMTask")
    return train_vlm.job_with(tasks[0])


@functools.cache
def _import_file(path: Path) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(f"triptych_job_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # it may import its neighbours, as it can when it is run
    spec.loader.exec_module(module)
    return module


def job_of(values: dict[str, Any], given: Job | None, origin: object) -> Job:
    """The job for a recorded config: the one given, which must be the one recorded, or else a shipped one."""
    task, recorded = values.get("task"), values.get("job")
    for job in [given] if given else shipped_jobs():
        if task in (None, job.config_class.task) and recorded in (None, job.name):
            return job
    name = recorded or task
    if given:
        raise RunError(f"{origin} belongs to the job {name!r}, and --job gives {given.name!r}")
    raise RunError(f"{origin} belongs to the job {name!r}: pass the file of that job as --job FILE")


def open_config(path: str, overrides: Sequence[str], job: Job | None = None) -> tuple[Job, Any]:
    """The job and its config. A file with no `task` key goes to the one shipped job whose keys it fits."""
    values = read_config(path)
    if job or values.get("task") or values.get("job"):
        job = job_of(values, job, path)
        return job, job.load_config([path, *overrides])
    fitting, problems = [], []
    for candidate in shipped_jobs():
        try:
            fitting.append((candidate, candidate.load_config([path, *overrides])))
        except ValueError as error:
            problems.append(f"\n  as {candidate.config_class.task}: {error}")
    if len(fitting) != 1:
        tasks = ", ".join(candidate.config_class.task for candidate in shipped_jobs())
        raise RunError(
            f"{path} does not say which script it is for: add `task:` with one of {tasks}, or pass --job"
            + "".join(problems)
        )
    return fitting[0]


def open_trained(path: str, overrides: Sequence[str], job: Job | None = None) -> Trained:
    return open_model(path, overrides, job)[1]


def open_model(
    path: str, overrides: Sequence[str], job: Job | None = None, config_file: str | None = None, inference: bool = False
) -> tuple[Job, Trained]:
    """A run or checkpoint folder, an export, a model from elsewhere, or the untrained model of a config file.

    The model is on the CPU, with the settings of its training or else those of `config_file`. With `inference`, it
    need not be able to compute its loss.
    """
    folder = Path(path).expanduser()
    if folder.suffix.lower() in (".yaml", ".yml"):
        return _open_untrained(path, overrides, job)
    settings = read_config(config_file) if config_file else None
    if checkpoint := find_checkpoint(folder):
        recorded = checkpoint.state["config"]
        job = job_of(recorded, job, path)
        values = _with_model_of(recorded, settings)
        config = job.config_from(job.inference_settings(values) if inference else values, overrides)
        trained = job.build(config, checkpoint)
        checkpoint.load_weights(trained.model.float())
        return job, trained
    if (folder / "export").is_dir():
        folder = folder / "export"
    if recorded := exported_config(folder):
        job, values = job_of(recorded, job, path), _with_model_of(recorded, settings)
    else:
        _require_model(folder)
        job, values = job_of(settings or {}, job or _job_that_recognises(folder), config_file), settings or {}
    values = job.inference_settings(values) if inference else values
    return job, job.open_export(job, str(folder) if folder.exists() else path, values, overrides)


def _with_model_of(recorded: dict[str, Any], settings: dict[str, Any] | None) -> dict[str, Any]:
    """Stored weights fit only the `model` section that they were trained with."""
    if settings is None:
        return recorded
    return settings | {key: recorded[key] for key in ("model",) if key in recorded}


def _open_untrained(path: str, overrides: Sequence[str], job: Job | None) -> tuple[Job, Trained]:
    job, config = open_config(path, overrides, job)
    trained = job.build(config)
    if config.init_from and (checkpoint := find_checkpoint(config.init_from)):
        checkpoint.load_weights(trained.model.float(), strict=False)
    elif config.init_from:
        trained.model.load_export(config.init_from)
    return job, trained


def _require_model(path: Path) -> None:
    """What is not on disk must at least look like a name on the Hub."""
    is_local = str(path).startswith((".", "/", "runs/")) or str(path).count("/") != 1 or path.parent.exists()
    if is_local and not path.exists():
        raise RunError(f"{path} does not exist")


def _job_that_recognises(path: Path) -> Job:
    for job in shipped_jobs():
        if job.recognises and job.recognises(path):
            return job
    raise RunError(f"{path} is not an export, a model folder, or a run with a checkpoint")
