"""Config loading, the loop, optimizers, parallelism, checkpoints and logging."""

from .config import load_config
from .errors import RunError, command
from .job import Job, Request, Trained
from .loop import fit
from .run.folder import start_run
from .settings import RunConfig

__all__ = ["Job", "Request", "RunConfig", "RunError", "Trained", "command", "fit", "load_config", "start_run"]
