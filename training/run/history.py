"""What earlier launches left in a run folder, and what this launch adds to that record."""

import json
import logging
import platform
import shutil
import subprocess
import time
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from ..errors import RunError
from .checkpoints import list_checkpoints
from .export import export_record
from .records import json_lines, read_lines, unused_path, write_atomically, writing

FORMAT = 1  # of `finished.json`, and of the lines of `launches.jsonl`; the first release's lines state none
log = logging.getLogger("triptych")
_LIBRARIES = ("torch", "torchvision", "transformers", "accelerate", "datasets", "peft", "pyarrow", "pillow", "av")


@dataclass(frozen=True)
class History:
    """Each step is None where the folder holds no such thing."""

    launched: bool
    config: dict[str, Any] | None  # of the last launch
    fresh_start: dict[str, Any] | None  # if `resume=false` began this run, that launch's `init_from` as it was given
    logged_step: int | None
    checkpoint_step: int | None  # the newest, whole or not
    export_step: int | None
    finished_step: int | None
    lost_its_export: bool

    @property
    def holds_a_run(self) -> bool:
        return self.launched or self.checkpoint_step is not None or self.export_step is not None


def read_history(folder: Path) -> History:
    launches = read_lines(folder / "launches.jsonl")
    exported = export_record(folder / "export")
    export_step = exported["step"] if exported else None
    checkpoints = list_checkpoints(folder / "checkpoints")
    checkpoint_step = int(checkpoints[-1].name.removeprefix("step_")) if checkpoints else None
    finished = _read_finished(folder)
    if any(launch.get("format", 1) > FORMAT for launch in (*launches, finished)):
        raise RunError(f"{folder} was written by a later release: upgrade Triptych")

    if launches and "config" in launches[-1]:
        config = launches[-1]["config"]
    else:
        # The first release has its config only in `config.yaml`, which may have been edited since.
        is_current = exported and exported["step"] >= (checkpoint_step or 0)
        config = exported["config"] if exported and is_current else _saved_config(folder) if launches else None
        if exported and is_current and exported["config"]["train"]["steps"] == export_step:
            finished = finished or {"step": export_step, "exported": True}
    fresh_start = launches[0].get("fresh_start") if launches else None
    if config and config.get("resume") is False:  # only the first release stored that
        fresh_start = {"init_from": config.get("init_from")}

    return History(
        launched=(folder / "launches.jsonl").exists(),
        config=config,
        fresh_start=fresh_start,
        logged_step=max((row["step"] for row in read_lines(folder / "metrics.jsonl")), default=None),
        checkpoint_step=checkpoint_step,
        export_step=export_step,
        finished_step=finished.get("step"),
        lost_its_export=finished.get("exported", False) and exported is None,
    )


def _read_finished(folder: Path) -> dict[str, Any]:
    lines = read_lines(folder / "finished.json")
    return lines[0] if lines else {}


def _saved_config(folder: Path) -> dict[str, Any] | None:
    try:
        values = yaml.safe_load((folder / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        return None
    return values if isinstance(values, dict) else None


def record_launch(folder: Path, config: dict[str, Any], facts: dict[str, Any]) -> None:
    """Add a line to `launches.jsonl`, and write `config.yaml`."""
    launch = {
        "format": FORMAT,
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        **facts,
        "commit": _commit(),
        "versions": {"python": platform.python_version(), **{name: metadata.version(name) for name in _LIBRARIES}},
        "config": config,
    }
    earlier = read_lines(folder / "launches.jsonl")
    if not earlier and (folder / "config.yaml").exists():  # the user's own, with its comments
        keep_a_copy(folder / "config.yaml")
    (folder / "finished.json").unlink(missing_ok=True)
    write_atomically(folder / "launches.jsonl", json_lines([*earlier, launch]))
    write_atomically(folder / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def record_finish(folder: Path, step: int, exported: bool) -> None:
    write_atomically(folder / "finished.json", json_lines([{"format": FORMAT, "step": step, "exported": exported}]))


def keep_a_copy(path: Path) -> None:
    with writing(path.parent / "replaced"):
        kept = shutil.copy(path, _place_among_replaced(path))
    log.warning("this run writes its own %s; the one that was there is kept as %s", path.name, kept)


def keep_export(folder: Path, export_step: int, step: int) -> None:
    """A run that goes back to an earlier step may never arrive at the weights of its export again."""
    with writing(folder / "replaced"):
        kept = (folder / "export").rename(_place_among_replaced(folder / "export"))
    log.warning("the run goes back to step %d, so its export of step %d has moved to %s", step, export_step, kept)


def _place_among_replaced(path: Path) -> Path:
    replaced = path.parent / "replaced"
    replaced.mkdir(exist_ok=True)
    return unused_path(replaced, path.stem, path.suffix)


def _commit() -> str | None:
    """The clone's commit, or the one that pip installed from."""
    tree = Path(__file__).resolve().parents[2]
    try:
        if (tree / ".git").exists():
            describe = ["git", "-C", str(tree), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(describe, capture_output=True, text=True, check=False).stdout.strip() or None
        origin = json.loads(metadata.distribution("triptych").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    except (OSError, metadata.PackageNotFoundError):
        return None
