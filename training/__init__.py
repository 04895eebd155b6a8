"""Config loading, the loop, optimizers, parallelism, checkpoints and logging."""

from .config import load_config
from .errors import RunError, command
from .job import Job, Request, Sampling, Trained
from .loop import fit
from .optimizers import Group, optimizer_kind
from .run.folder import start_run
from .settings import OptimizerConfig, RunConfig

__all__ = [
    "Group",
    "Job",
    "OptimizerConfig",
    "Request",
    "RunConfig",
    "RunError",
    "Sampling",
    "Trained",
    "command",
    "fit",
    "load_config",
    "optimizer_kind",
    "start_run",
]
