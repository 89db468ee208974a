"""Making a job of a process group's ranks, through torch's store."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from .._job import Job
from .._node import Node
from .errors import Timeout

_MOST_IN_MESH = 32
"""Up to this size all pairs connect at once, so that each rank sees for itself how another has gone."""


def _network() -> str:
    """The same for processes that can reach each other over loopback."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/net').st_ino}"


@contextlib.contextmanager
def _shared(store: Any, topic: str, rank: int, size: int, value: Any, timeout: timedelta) -> Iterator[list[Any]]:
    """Every rank's value. The key is deleted afterwards, since the next process group may get the same store."""
    keys = [f"farwrite/{topic}/{other}" for other in range(size)]
    store.set(keys[rank], json.dumps(value))
    try:
        try:
            store.wait(keys, timeout)
        except RuntimeError as cause:
            missing = [other for other, key in enumerate(keys) if not store.check([key])]
            waited = timeout.total_seconds()
            raise Timeout(f"timed out after {waited:g} s waiting for ranks {missing} to join the group") from cause
        yield [json.loads(text) for text in store.multi_get(keys)]
    finally:
        with contextlib.suppress(RuntimeError):
            store.delete_key(keys[rank])


def meet(store: Any, rank: int, size: int, timeout: timedelta) -> tuple[Job, list[int]]:
    """Returns the job with the id of each rank's node, once every rank has come."""
    with contextlib.ExitStack() as on_failure:
        with _shared(store, "hosts", rank, size, [_network(), os.urandom(32).hex()], timeout) as hosts:
            networks = [network for network, _ in hosts]
            is_local = len(set(networks)) == 1
            node = Node(
                "127.0.0.1:0" if is_local else "[::]:0",
                secret=None if os.environ.get("FARWRITE_SECRET") else hosts[0][1],
                local_rank=networks[:rank].count(networks[rank]),
            )
            on_failure.callback(node.abort)
            with _shared(store, "nodes", rank, size, [node.address, node.id], timeout) as nodes:
                job = Job.from_addresses(node, rank, [address for address, _ in nodes])
                job.barrier(timeout.total_seconds())
        for other in range(size if size <= _MOST_IN_MESH else 0):
            job.peer(other, timeout.total_seconds())
        # After this, no rank can read a key of this meeting in a later one.
        job.barrier(timeout.total_seconds())
        on_failure.pop_all()
    return job, [node_id for _, node_id in nodes]
