"""Sends figures to wandb, TensorBoard and the other experiment trackers, through Accelerate's classes for them."""

import json
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import tracking
from PIL import Image

from ..errors import RunError
from .records import write_atomically
from .settings import LogConfig


def tracker_names(config: LogConfig) -> list[str]:
    """Accelerate would pass over a tracker that is not installed; this refuses it."""
    installed = [str(name) for name in tracking.get_available_trackers()]
    names = [] if config.wandb == "disabled" else ["wandb"]
    for name in config.trackers:
        if name != "all" and name not in tracking.LOGGER_TYPE_TO_CLASS:
            raise RunError(
                f"log.trackers: no tracker is named {name!r}; use {', '.join(tracking.LOGGER_TYPE_TO_CLASS)}"
            )
        if name != "all" and name in tracking.LoggerType and name not in installed:
            raise RunError(f"log.trackers: {name} is not installed: pip install {name}")
        names += installed if name == "all" else [name]
    return list(dict.fromkeys(names))


class Trackers:
    """`first_step` is the first step whose figures this launch will log."""

    def __init__(self, config: LogConfig, folder: Path, settings: dict[str, Any], first_step: int) -> None:
        self.trackers: dict[str, Any] = {}
        for name in tracker_names(config):
            if name == "wandb":
                self.trackers[name] = _start_wandb(config, folder, settings)
                continue
            kind = tracking.LOGGER_TYPE_TO_CLASS[name]
            place = [str(folder / name)] if kind.requires_logging_directory else []
            # TensorBoard then hides the steps that are run again.
            options = {"purge_step": first_step} if name == "tensorboard" else {}
            tracker = self.trackers[name] = kind(config.project, *place, **options)
            tracker.start()
            tracker.store_init_configuration(_as_scalars(flat_settings(settings)))

    def log(self, step: int, values: dict[str, Any], picture: Path | None) -> None:
        for name, tracker in self.trackers.items():
            if name == "wandb":
                import wandb

                tracker.log({"step": step, **values, **({"samples": wandb.Image(str(picture))} if picture else {})})
                continue
            tracker.log({key: value for key, value in values.items() if value is not None}, step=step)
            if picture and name == "tensorboard":
                with Image.open(picture) as image:
                    pixels = np.array(image.convert("RGB"))
                tracker.log_images({"samples": pixels[None]}, step=step, dataformats="NHWC")

    def close(self) -> None:
        for tracker in self.trackers.values():
            tracker.finish()


def flat_settings(values: Any, prefix: str = "") -> dict[str, Any]:
    """A config's values under the keys that an override would use. A list of plain values stays whole."""
    if isinstance(values, list) and any(isinstance(item, dict) for item in values):
        values = dict(enumerate(values))
    if not isinstance(values, dict):
        return {prefix.removesuffix("."): values}
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flat_settings(value, f"{prefix}{name}.")
    return flat


def _as_scalars(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value if isinstance(value, int | float | str) else json.dumps(value) for key, value in settings.items()
    }


def _start_wandb(config: LogConfig, folder: Path, settings: dict[str, Any]) -> Any:
    import wandb

    id_file = folder / "wandb_id"
    if not id_file.exists():
        write_atomically(id_file, uuid.uuid4().hex[:12])
    mode = None if config.wandb == "disabled" else config.wandb  # named in `log.trackers`, it follows WANDB_MODE
    tracker = tracking.WandBTracker(
        config.project,
        name=folder.name,
        id=id_file.read_text(),
        resume=None if mode == "offline" else "allow",
        mode=mode,
        dir=folder,
        config=settings,
        # Its system metadata would hold the command line, and with it any token in an override.
        settings=wandb.Settings(x_disable_meta=True, console="off"),
    )
    tracker.start()
    # wandb drops a step below the last one it saw, so a resumed run plots against a field of its own.
    tracker.tracker.define_metric("*", step_metric="step")
    return tracker
