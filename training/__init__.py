"""Config loading, the loop, optimizers, parallelism, checkpoints and logging."""

from .config import load_config
from .errors import RunError, command
from .loop import fit
from .run.folder import start_run
from .settings import RunConfig

__all__ = ["RunConfig", "RunError", "command", "fit", "load_config", "start_run"]
