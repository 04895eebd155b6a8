"""Runs the sides of a training benchmark in turns. Each has a process of its own, for its peak memory."""

import multiprocessing
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from training.throughput import peak_memory

from .timing import DEVICE, clock

Side = Callable[[Callable[..., None]], None]  # trains, and calls its argument after each step


class Step(NamedTuple):
    seconds: float
    peak_bytes: int
    loss: float
    grad_norm: float
    tokens: int = 0  # only our side counts these two
    flops: float = 0.0


def take_turns(sides: dict[str, Side], steps: int, cpu_time: bool) -> dict[str, list[Step]]:
    """One step of each side, then the next of each, so that a slow minute hits all alike."""
    context = multiprocessing.get_context("spawn")
    pipes, processes = {}, []
    for name, side in sides.items():
        pipes[name], theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(side, theirs, cpu_time)))
        processes[-1].start()
        theirs.close()
    results: dict[str, list[Step]] = {name: [] for name in sides}
    try:
        for _ in range(steps):
            for name, pipe in pipes.items():
                pipe.send("go")
                results[name].append(pipe.recv())
    except EOFError:
        raise SystemExit(f"{name} failed: its error is above") from None
    finally:
        for process in processes:
            process.kill()
            process.join()
    return results


def _serve(side: Side, pipe: Any, cpu_time: bool) -> None:
    now = time.process_time if cpu_time else clock
    pipe.recv()
    started = now()

    def step_done(*figures: Any) -> None:
        nonlocal started
        pipe.send(Step(now() - started, peak_memory(DEVICE), *figures))
        pipe.recv()
        started = now()

    side(step_done)
