"""Runs the scripts here or in real processes. Those fork from a server that has done the slow imports once."""

import importlib
import json
import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[2]
SMALL = [
    "train.steps=4",
    "train.global_batch_size=8",
    "train.micro_batch_size=2",
    "log.every=1",
    "checkpoint.every=2",
    "data.val=[]",
    "eval.generate_samples=0",
    "optimizer.warmup_steps=1",
]
SMALLER = {
    "vlm": ["metrics.max_new_tokens=3"],
    "tokenizer": [
        "data.image_size=32",
        "model.width=8",
        "model.latent_channels=8",
        "model.codebook_size=64",
        "model.revive_after=2",
    ],
    "mlm": ["data.image_size=32", "model.text_config.hidden_size=32", "model.text_config.hidden_dropout_prob=0.1"],
}
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["tests.support.preload"])


def arguments(task, output, source, *overrides):
    """The task's demo config at the smallest size, on a source of the test's."""
    sources = json.dumps(source if isinstance(source, list) else [source], default=str)
    config = str(ROOT / "configs" / task / "demo.yaml")
    return [
        f"train_{task}",
        config,
        f"output_dir={output}",
        f"data.train={sources}",
        *SMALL,
        *SMALLER[task],
        *overrides,
    ]


def run(module, *words):
    """A script's or tool's `main`, in this process."""
    with mock.patch.object(sys, "argv", [module, *map(str, words)]):
        importlib.import_module(module).main()


def train(task, output, source, *overrides):
    run(*arguments(task, output, source, *overrides))
    return metrics(output)


def metrics(folder):
    path = Path(folder) / "metrics.jsonl"
    return (
        [json.loads(line) for line in path.read_text().splitlines(keepends=True) if line.endswith("\n")]
        if path.exists()
        else []
    )


def losses(rows):
    return [(row["step"], row["loss"]) for row in rows if "loss" in row]


def assert_close(rows, expected, tolerance=1e-4):
    assert [step for step, _ in losses(rows)] == [step for step, _ in losses(expected)] != []
    assert [loss for _, loss in losses(rows)] == pytest.approx([loss for _, loss in losses(expected)], abs=tolerance)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """One process for each rank, in the environment that torchrun would give it."""

    def __init__(self, logs, words, ranks=1, before=None):
        logs.mkdir(parents=True, exist_ok=True)
        self.logs = [logs / f"rank{rank}.{time.monotonic_ns()}.log" for rank in range(ranks)]
        group = {
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
        }
        self.processes = []
        for rank, log in enumerate(self.logs):
            environment = dict(os.environ) | (group | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {})
            self.processes.append(_SERVER.Process(target=_child, args=(words, environment, log, before)))
            self.processes[-1].start()

    def output(self):
        return "".join(log.read_text() for log in self.logs if log.exists())

    def until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline or not all(process.is_alive() for process in self.processes):
                self.kill()
                pytest.fail(f"the job ended or hung before the awaited moment:\n{self.output()}")
            time.sleep(0.001)

    def send(self, number, rank=0):
        """To a rank and its workers, as a terminal or a scheduler does."""
        os.killpg(self.processes[rank].pid, number)

    def kill(self):
        for rank, process in enumerate(self.processes):
            if process.is_alive():
                self.send(signal.SIGKILL, rank)
            process.join()

    def wait(self, code=0, seconds=150):
        """`code` is the exit code of all ranks, or a list with that of each."""
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        codes = [process.exitcode for process in self.processes]
        self.kill()
        expected = code if isinstance(code, list) else [code] * len(codes)
        assert codes == expected, f"the ranks ended with {codes}, not {expected}:\n{self.output()}"
        return self.output()


def _child(words, environment, log, before):
    from training import command

    os.setsid()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    logging.getLogger("triptych").handlers.clear()
    if before:
        before()
    command(lambda: run(*words))


def record_keys(folder):
    """For `before`: notes the keys of every micro-batch."""
    from training.step import Stepper

    step = Stepper.step

    def noting(self, number, batches):
        with (Path(folder) / f"keys{self.ranks.rank}.jsonl").open("a") as file:
            file.writelines(
                json.dumps([number, batch["index"], batch["sources"], batch["keys"]]) + "\n" for batch in batches
            )
        return step(self, number, batches)

    Stepper.step = noting


def recorded_keys(folder):
    return sorted(
        json.loads(line) for path in Path(folder).glob("keys*.jsonl") for line in path.read_text().splitlines()
    )
