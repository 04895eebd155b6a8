"""The runner of `make gpu-check`. CI runs the parts themselves, with `make gpu-check ARGS=--small`."""

import multiprocessing
import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil

from benchmarks.gpu_check.runner import Skip, report_of, run_parts

FORK = multiprocessing.get_context("fork")


def fails(folder):
    os.write(1, b"## a line of its own")
    os._exit(3)


def is_skipped(folder):
    raise Skip("no such device")


def test_the_check_goes_on_past_a_failure_and_a_crash(tmp_path):
    parts = {
        "fails": fails,
        "crashes": lambda _: os.kill(os.getpid(), signal.SIGKILL),
        "skips": is_skipped,
        "passes": lambda _: "all is well",
    }
    outcomes = run_parts(parts, tmp_path, FORK, 1, 600)
    assert [outcome.status for outcome in outcomes] == ["failed", "failed", "skipped", "passed"]
    assert [outcome.is_bad for outcome in outcomes] == [True, True, False, False]
    report = report_of("A machine.", outcomes)
    for text in ("| fails | failed |", "\n    ## a line of its own", "exit status -9", "no such device", "all is well"):
        assert text in report


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_part_that_hangs_is_stopped_with_its_children(tmp_path):
    def hangs(folder):
        child = subprocess.Popen(["sleep", "60"])
        (folder / f"{child.pid}.pid").touch()
        child.wait()

    outcomes = run_parts({"hangs": hangs, "late": lambda _: ""}, tmp_path, FORK, 1, 2)
    assert [outcome.status for outcome in outcomes] == ["out of time"] * 2 and "not started" in outcomes[1].text
    children = [int(path.stem) for path in tmp_path.glob("hangs/*.pid")]
    deadline = time.monotonic() + 30
    while any(map(is_running, children)):
        assert time.monotonic() < deadline, "a child outlived its part"
        time.sleep(0.01)
