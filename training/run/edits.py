"""What changed between two launches' configs, and which of those edits a run can take."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..config import build_config, config_values
from ..conversion import join_key
from ..errors import RunError
from ..redaction import redact

log = logging.getLogger("triptych")

# Every other key, a fork's too, is fixed unless its field or section has `metadata={"editable": True}`.
EDITABLE_SECTIONS = ("train", "optimizer", "checkpoint", "eval", "log", "metrics", "init_from")
_ABOUT_THE_LAUNCH = ("resume", "output_dir")
_REPORTING = ("checkpoint", "eval", "log", "metrics")


class Edit(NamedTuple):
    key: str
    old: Any
    new: Any
    editable: bool

    def __str__(self) -> str:
        return f"{self.key}: {_brief(self.old)} -> {_brief(self.new)}"

    @property
    def section(self) -> str:
        return self.key.partition(".")[0]

    @property
    def sets_length(self) -> bool:
        return self.key in ("train.steps", "train.epochs")

    @property
    def sets_export(self) -> bool:
        return self.editable and self.key.rpartition(".")[2].startswith("export")

    @property
    def keeps_results(self) -> bool:
        """Whether it only changes how a run goes about its work, as the number of workers does."""
        how = self.section in ("checkpoint", "log", "data", "model") or self.key == "train.stall_seconds"
        return self.sets_export or (self.editable and how)


def find_edits(recorded: dict[str, Any], config: Any) -> list[Edit]:
    """`recorded` holds the plain values of an earlier launch. The first release recorded no job."""
    current = config_values(config)
    for key in ("task", "job"):
        if recorded.get(key) not in (None, current.get(key)):
            return [Edit(key, recorded[key], current.get(key), editable=False)]
    try:
        old = build_config(type(config), recorded)
    except ValueError as error:  # a key that a fork has removed or renamed since
        return [Edit("the config's keys", "those of this run", f"others ({error})", editable=False)]
    found = _differences(old, build_config(type(config), current), "", editable=False)
    return [edit for edit in found if edit.key not in _ABOUT_THE_LAUNCH]


def _differences(old: Any, new: Any, key: str, editable: bool) -> Iterator[Edit]:
    editable = editable or key in EDITABLE_SECTIONS
    if dataclasses.is_dataclass(new) and type(old) is type(new):
        for item in dataclasses.fields(new):
            marked = editable or item.metadata.get("editable", False)
            if item.init:
                pair = getattr(old, item.name), getattr(new, item.name)
                yield from _differences(*pair, join_key(key, item.name), marked)
    elif isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(*pair, join_key(key, index), editable)
    elif isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differences(old.get(name), new.get(name), join_key(key, name), editable)
    elif old != new and not (isinstance(new, str) and old == redact(new)):  # the first release redacted prompts too
        yield Edit(key, old, new, editable)


def _brief(value: Any) -> str:
    nested = isinstance(value, list) and value and dataclasses.is_dataclass(value[0])
    return f"{len(value)} entries" if nested else repr(value)


def listed(edits: list[Edit]) -> str:
    return "".join(f"\n  {edit}" for edit in edits) + "\n"


def with_effect(edits: list[Edit], config: Any) -> list[Edit]:
    """An edit to an unused key is refused if it is about training, and else left out with a warning.

    A config class lists such keys in `unused_keys()`, each with its reason. A return to a default is never refused.
    """
    unused = _unused_reporting_keys(config) | (config.unused_keys() if hasattr(config, "unused_keys") else {})
    effective = []
    for edit in edits:
        key = next((key for key in unused if f"{edit.key}.".startswith(f"{key}.")), None)
        if key is None:
            effective.append(edit)
        elif edit.section in _REPORTING or edit.keeps_results:
            log.warning("the edit %s changes nothing: %s", edit, unused[key])
        elif not _has_its_default(config, key):
            raise RunError(f"the edit {edit} would change nothing: {unused[key]}. Undo it")
    return effective


def _unused_reporting_keys(config: Any) -> dict[str, str]:
    unused: dict[str, str] = {}
    data: Any = getattr(config, "data", None)
    if hasattr(data, "val") and not data.val and not any(source.holdout for source in data.train):
        unused |= dict.fromkeys(("eval", "metrics"), "this run has no validation data")
    if config.checkpoint.best is None:
        unused["checkpoint.best_mode"] = "checkpoint.best names no metric"
    if config.log.wandb == "disabled" and not config.log.trackers:
        unused["log.project"] = "no tracker is on"
    return unused


def _has_its_default(config: Any, key: str) -> bool:
    *sections, name = key.split(".")
    for section in sections:
        config = config[int(section)] if section.isdigit() else getattr(config, section)
    item = next(item for item in dataclasses.fields(config) if item.name == name)
    default = item.default if item.default_factory is dataclasses.MISSING else item.default_factory()
    return getattr(config, name) == default
