"""What a launch does with a folder that holds a run: move it aside, continue it, leave it as finished, or refuse."""

import logging
from pathlib import Path

from ..errors import RunError
from ..settings import RunConfig
from .edits import Edit, find_edits, listed
from .history import History

log = logging.getLogger("triptych")
_START_ANEW = "choose another output_dir, or pass resume=false to move the old run aside."


def repeats_its_fresh_start(config: RunConfig, history: History) -> bool:
    """A scheduler requeues the very command that began the run, `resume=false` and all."""
    if config.resume or history.config is None or history.fresh_start is None:
        return False
    return not find_edits(history.config | history.fresh_start, config)


def only_metrics_of_other_settings(config: RunConfig, history: History) -> bool:
    """A run with no weights left starts at step 0. With other settings, that makes another run."""
    if history.checkpoint_step is not None or history.export_step is not None or history.finished_step is not None:
        return False
    if not history.logged_step or history.config is None:
        return False
    return not all(edit.keeps_results for edit in find_edits(history.config, config))


def refuse_fixed_edits(folder: Path, edits: list[Edit]) -> None:
    if fixed := [edit for edit in edits if not edit.editable or _names_other_weights(edit)]:
        raise RunError(
            f"cannot resume {folder}, because these settings changed:{listed(fixed)}Undo the edits, {_START_ANEW}"
        )


def _names_other_weights(edit: Edit) -> bool:
    """A run that has begun cannot start from other weights. Its own may have moved."""
    if edit.key != "init_from":
        return False
    if edit.old is None or edit.new is None:
        return True
    old, new = (Path(path).expanduser().resolve() for path in (edit.old, edit.new))
    return old.exists() and old != new


def is_finished(folder: Path, config: RunConfig, history: History, step: int | None) -> bool:
    """Whether nothing is left to do. `step` is that of the newest whole checkpoint."""
    finished = history.finished_step
    edits = find_edits(history.config, config) if history.config else []
    if finished is None or _asks_for_more(config, finished, edits):
        if step is None and (finished is not None or history.export_step is not None):
            raise _no_checkpoint(folder, history)
        return False

    refuse_unusable_edits(folder, edits, finished, config.train.steps)
    wants_an_export = history.lost_its_export or any(edit.sets_export for edit in edits)
    if wants_an_export and step is None:
        raise _no_checkpoint(folder, history)
    last_is_damaged = history.checkpoint_step == finished != step
    if wants_an_export or last_is_damaged:
        return False
    if edits:
        log.warning("a finished run has no use for these edits:%s", listed(edits).rstrip())
    log.info("%s is finished at step %d, and nothing was changed. A longer run needs more steps", folder, finished)
    return True


def _asks_for_more(config: RunConfig, finished_step: int, edits: list[Edit]) -> bool:
    if config.train.steps is not None:
        return config.train.steps > finished_step
    return any(edit.key == "train.epochs" and edit.new > (edit.old or 0) for edit in edits)


def refuse_unusable_edits(folder: Path, edits: list[Edit], step: int, steps: int | None) -> None:
    """For a launch that has no step to train. It may only end the run where it stands."""
    unusable = [edit for edit in edits if not edit.keeps_results and not (edit.sets_length and steps == step)]
    if not unusable:
        return
    lines = [
        f"{folder} is finished: it has trained {step} steps, and this launch asks for no more. Nothing was changed, "
        f"because these edits could not take effect:{listed(unusable)}"
        f"To train on, set train.steps above {step}. For a new run, {_START_ANEW}"
    ]
    if swept := next((edit.key for edit in unusable if isinstance(edit.new, int | float | str)), None):
        lines.append(f"To sweep, give each value its own folder: 'output_dir={folder}_${{{swept}}}'")
    if any(edit.sets_length for edit in unusable):
        lines.append(f"To end a run where it stands, set train.steps={step}.")
    if any(edit.section in ("eval", "metrics") for edit in unusable):
        lines.append(f"To score it with other settings: python -m tools.evaluate {folder} KEY=VALUE")
    raise RunError("\n".join(lines))


def _no_checkpoint(folder: Path, history: History) -> RunError:
    message = f"{folder} holds the results of a run whose checkpoints are gone, so it cannot be continued. "
    if history.export_step is not None:
        message += f"A new run can start from its export with init_from={folder / 'export'}. "
    return RunError(f"{message}Nothing was changed: {_START_ANEW}")
