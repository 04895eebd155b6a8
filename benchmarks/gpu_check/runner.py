"""Runs each part in a process of its own, so that a failure, a crash or a hang ends only that part."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

import psutil

Part = Callable[[Path], str]  # gets an empty folder, and returns its findings or raises
_SKIPPED = 77  # an exit status
_LINES_SHOWN = 30  # of a failed part's output


class Skip(Exception):
    """The part cannot run on this machine."""


class Outcome(NamedTuple):
    name: str
    status: str  # passed, skipped, failed or out of time
    seconds: float
    text: str

    @property
    def is_bad(self) -> bool:
        return self.status not in ("passed", "skipped")


def run_parts(parts: dict[str, Part], folder: Path, context: Any, at_once: int, seconds: float) -> list[Outcome]:
    """`context` is multiprocessing's. What has not ended after `seconds` in all is stopped, or never started."""
    deadline, waiting = time.monotonic() + seconds, list(parts)
    running: dict[str, tuple[Any, float]] = {}
    outcomes = {name: Outcome(name, "out of time", 0.0, "It was not started.") for name in parts}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < at_once:
                name = waiting.pop(0)
                (folder / name).mkdir(parents=True)
                (folder / name / "output.log").touch()
                process = context.Process(target=_run_part, args=(parts[name], folder / name))
                process.start()
                running[name] = process, time.monotonic()
            wait([process.sentinel for process, _ in running.values()], deadline - time.monotonic())
            for name in [name for name, (process, _) in running.items() if not process.is_alive()]:
                outcomes[name] = _finish(folder / name, *running.pop(name))
    finally:
        outcomes |= {name: _finish(folder / name, *started) for name, started in running.items()}
    return list(outcomes.values())


def _run_part(part: Part, folder: Path) -> None:
    with (folder / "output.log").open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        findings, status = part(folder), 0
    except Skip as reason:
        findings, status = str(reason), _SKIPPED
    (folder / "findings.txt").write_text(findings)
    sys.exit(status)


def _finish(folder: Path, process: Any, started: float) -> Outcome:
    if process.is_alive():
        status = "out of time"
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        process.kill()
    else:
        status = {0: "passed", _SKIPPED: "skipped"}.get(process.exitcode, "failed")
    process.join()
    if status in ("passed", "skipped"):
        text = (folder / "findings.txt").read_text()
    else:
        last_lines = (folder / "output.log").read_text(errors="replace").splitlines()[-_LINES_SHOWN:]
        text = "\n".join([*last_lines, f"(exit status {process.exitcode}; all output is in {folder / 'output.log'})"])
    print(f"{folder.name}: {status}", flush=True)
    return Outcome(folder.name, status, time.monotonic() - started, text)


def report_of(machine: str, outcomes: list[Outcome]) -> str:
    lines = ["# GPU check", "", machine, "", "| Part | Result | Seconds |", "|---|---|--:|"]
    lines += [f"| {outcome.name} | {outcome.status} | {outcome.seconds:.0f} |" for outcome in outcomes]
    for outcome in outcomes:
        lines += [
            "",
            f"## {outcome.name}: {outcome.status}",
            "",
            *(f"    {line}" for line in outcome.text.splitlines()),
        ]
    return "\n".join(lines) + "\n"
