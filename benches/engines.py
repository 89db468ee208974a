"""Moves blocks between two Python processes' own arrays, through farwrite, NIXL and Mooncake.

All move the same lists between caches of the same size. The time of a list runs from two index arrays until the data
has arrived, and the side that receives compares its whole cache afterwards.
"""

from __future__ import annotations

import functools
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray
from two_processes import between

import farwrite as fw

LISTS = 8
SECONDS = 0.3

Cache = NDArray[np.uint8]
Indices = NDArray[np.int32]
Move = Callable[[Indices, Indices], None]


@dataclass(frozen=True)
class Lists:
    """Lists of `count` blocks. A cache holds four times as many, so they are scattered."""

    op: str
    count: int
    block: int

    @property
    def shape(self) -> tuple[int, int]:
        return (4 * self.count, self.block)

    def indices(self) -> list[tuple[Indices, Indices]]:
        """Those of the source and of the destination."""
        random = np.random.default_rng(1)

        def draw() -> Indices:
            return random.permutation(self.shape[0])[: self.count].astype(np.int32)

        return [(draw(), draw()) for _ in range(LISTS)]

    def cache(self, is_owner: bool) -> Cache:
        return np.full(self.shape, 0, np.uint8) if self.receives(is_owner) else contents(self)[0].copy()

    def receives(self, is_owner: bool) -> bool:
        return is_owner == (self.op == "write")

    def check(self, cache: Cache, is_owner: bool) -> None:
        assert np.array_equal(cache, contents(self)[self.receives(is_owner)])

    def time(self, move: Move) -> float:
        """The median time of `move(local, remote)`, leaving out the first pass."""
        arguments = [pair if self.op == "write" else pair[::-1] for pair in self.indices()]
        times: list[float] = []
        deadline = time.perf_counter() + SECONDS
        while len(times) < 2 * LISTS or time.perf_counter() < deadline:
            for local, remote in arguments:
                start = time.perf_counter()
                move(local, remote)
                times.append(time.perf_counter() - start)
        return statistics.median(times[LISTS:])


@functools.lru_cache(maxsize=1)
def contents(lists: Lists) -> tuple[Cache, Cache]:
    """The source, which has no zero, and the destination as it must be afterwards."""
    source, expected = np.random.default_rng(0).integers(1, 256, lists.shape, np.uint8), np.zeros(lists.shape, np.uint8)
    for taken, placed in lists.indices():
        expected[placed] = source[taken]
    return source, expected


def measure(engine: Farwrite | Nixl | Mooncake, lists: Lists) -> float:
    # Made once, for every pair of processes to inherit.
    contents(lists)
    return float(between(engine.owner, engine.mover, lists))


@dataclass(frozen=True)
class Farwrite:
    transport: str
    memory: str = "own"

    def publish(self, node: fw.Node, cache: Cache) -> fw.Segment:
        if self.memory == "own":
            return node.pool.register("kv", cache)
        segment = node.pool.alloc("kv", cache.shape, np.uint8)
        segment.array[:] = cache
        return segment

    def owner(self, mover: Connection, lists: Lists) -> None:
        with fw.Node(transport=self.transport) as node:
            cache = self.publish(node, lists.cache(is_owner=True))
            mover.send(node.address)
            mover.recv()
            lists.check(cache.array, is_owner=True)

    def mover(self, owner: Connection, lists: Lists) -> float:
        with fw.Node(transport=self.transport) as node:
            cache = self.publish(node, lists.cache(is_owner=False))
            peer = node.connect(owner.recv())
            queue, far = peer.queue(), peer.segment("kv")

            def write(local: Indices, remote: Indices) -> None:
                queue.write_blocks(cache, local, far, remote)
                queue.flush()

            def read(local: Indices, remote: Indices) -> None:
                queue.read_blocks(far, remote, cache, local)

            seconds = lists.time(write if lists.op == "write" else read)
            owner.send("done")
            lists.check(cache.array, is_owner=False)
            return seconds


@dataclass(frozen=True)
class Nixl:
    settings: dict[str, str]
    error_handling: str = "none"
    """NIXL's default is "peer", which limits the transports that UCX may choose."""

    def agent(self, name: str, cache: Cache) -> Any:
        os.environ.update(self.settings, UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
        from nixl import nixl_agent, nixl_agent_config  # type: ignore[import-untyped]

        # Each side polls on its own CPU, where a progress thread would only compete with it.
        agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False, backends=[]))
        agent.create_backend("UCX", {"ucx_error_handling_mode": self.error_handling})
        agent.register_memory([(cache.ctypes.data, cache.nbytes, 0, "")], "DRAM")
        return agent

    def owner(self, mover: Connection, lists: Lists) -> None:
        cache = lists.cache(is_owner=True)
        agent = self.agent("owner", cache)
        mover.send((agent.get_agent_metadata(), cache.ctypes.data))
        while not agent.get_new_notifs():
            pass
        lists.check(cache, is_owner=True)
        mover.send("checked")

    def mover(self, owner: Connection, lists: Lists) -> float:
        cache = lists.cache(is_owner=False)
        agent = self.agent("mover", cache)
        metadata, address = owner.recv()
        agent.add_remote_agent(metadata)

        def prepare(whose: str, start: int) -> Any:
            rows = [(start + block * lists.block, lists.block, 0) for block in range(lists.shape[0])]
            return agent.prep_xfer_dlist(whose, np.array(rows, np.uint64), "DRAM")

        near, far, op = prepare("NIXL_INIT_AGENT", cache.ctypes.data), prepare("owner", address), lists.op.upper()

        def move(local: Indices, remote: Indices) -> None:
            handle = agent.make_prepped_xfer(op, near, local, far, remote)
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            assert state == "DONE"
            handle.release()

        seconds = lists.time(move)
        agent.send_notif("owner", b"done")
        while not owner.poll():
            agent.get_new_notifs()
        lists.check(cache, is_owner=False)
        return seconds


@dataclass(frozen=True)
class Mooncake:
    """Over TCP, since there is no RDMA device here."""

    def engine(self, cache: Cache) -> Any:
        # With the defaults, a call of 4,096 blocks fails.
        os.environ.update(MC_TCP_ENABLE_CONNECTION_POOL="1", MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER="65535")
        os.environ.update(MC_FORCE_TCP="1", MC_LOG_LEVEL="ERROR")
        from mooncake.engine import TransferEngine  # type: ignore[import-untyped]

        # It logs an error at every start, whatever the level.
        with open(os.devnull, "wb") as nowhere, os.fdopen(os.dup(2), "wb") as errors:
            os.dup2(nowhere.fileno(), 2)
            engine = TransferEngine()
            status = engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
            os.dup2(errors.fileno(), 2)
        assert status == 0
        assert engine.register_memory(cache.ctypes.data, cache.nbytes) == 0
        return engine

    def owner(self, mover: Connection, lists: Lists) -> None:
        cache = lists.cache(is_owner=True)
        engine = self.engine(cache)
        mover.send((f"127.0.0.1:{engine.get_rpc_port()}", cache.ctypes.data))
        mover.recv()
        lists.check(cache, is_owner=True)

    def mover(self, owner: Connection, lists: Lists) -> float:
        cache = lists.cache(is_owner=False)
        engine = self.engine(cache)
        name, address = owner.recv()
        transfer = engine.batch_transfer_sync_write if lists.op == "write" else engine.batch_transfer_sync_read
        lengths = [lists.block] * lists.count

        def addresses(start: int, indices: Indices) -> Any:
            return (indices.astype(np.int64) * lists.block + start).tolist()

        def move(local: Indices, remote: Indices) -> None:
            assert transfer(name, addresses(cache.ctypes.data, local), addresses(address, remote), lengths) == 0

        seconds = lists.time(move)
        owner.send("done")
        lists.check(cache, is_owner=False)
        return seconds
