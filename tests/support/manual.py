"""The code blocks of the manual's pages, and a way to run their commands."""

import re
import runpy
import sys
from unittest import mock

from tests.support import jobs


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (jobs.ROOT / page).read_text(), re.DOTALL)


def save_named_blocks(page, folder):
    """A block whose first line is `# NAME.yaml` or `# NAME.py` is a file that the reader saves."""
    for block in blocks(page, "(?:yaml|python)"):
        if named := re.match(r"# (\w+\.(?:yaml|py))\n", block):
            (folder / named[1]).write_text(block)


def commands(page):
    """What follows `triptych` in each of the page's commands."""
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    return [line.removeprefix("triptych ") for line in lines if line.startswith("triptych ")]


def run(name, *words):
    """`triptych NAME WORDS`, in this process."""
    if name.endswith(".py"):
        with mock.patch.object(sys, "argv", [name, *words]):
            runpy.run_path(name, run_name="__main__")
    else:
        jobs.run(name if name.startswith("train_") else f"tools.{name}", *words)
