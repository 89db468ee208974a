"""Runs the two sides of a measurement in new processes, each pinned to a CPU of its own."""

import asyncio
import inspect
import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkProcess
from typing import Any

CPUS = sorted(os.sched_getaffinity(0))[:2]
LIMIT = 120


def _run(side: Callable[..., Any], cpu: int, other: Connection, parent: Connection, arguments: tuple[Any, ...]) -> None:
    os.sched_setaffinity(0, {cpu})
    outcome = side(other, *arguments)
    parent.send(asyncio.run(outcome) if inspect.iscoroutine(outcome) else outcome)


def between(server: Callable[..., Any], client: Callable[..., Any], *arguments: Any) -> Any:
    """Gives each side a pipe to the other and then `arguments`, and returns what the client returns."""
    context = multiprocessing.get_context("fork")
    results = [context.Pipe(duplex=False) for _ in range(2)]
    processes = [
        context.Process(target=_run, args=(side, cpu, other, parent, arguments))
        for side, cpu, other, (_, parent) in zip((server, client), CPUS, context.Pipe(), results)
    ]
    for process in processes:
        process.start()
    try:
        running: dict[object, ForkProcess] = {process.sentinel: process for process in processes}
        while running:
            ended = wait([process.sentinel for process in running.values()], LIMIT)
            if not ended:
                raise SystemExit(f"{client.__name__} did not end in {LIMIT} s")
            for sentinel in ended:
                process = running.pop(sentinel)
                process.join()
                if process.exitcode:
                    raise SystemExit(f"a side of {client.__name__} ended with status {process.exitcode}")
        return results[1][0].recv()
    finally:
        for process in processes:
            process.kill()
