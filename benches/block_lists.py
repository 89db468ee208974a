"""One list of scattered blocks after another, through farwrite and through NIXL. benches/serving.py runs these.

Both move the same lists between caches of the same size. The time of a list runs from two index arrays until the data
is at the target, and the target compares its whole cache afterwards.
"""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

import farwrite as fw

BLOCKS, BLOCK_BYTES = 4096, 512
SHAPE = (4 * BLOCKS, BLOCK_BYTES)
LISTS = 8
SECONDS = 0.3

Indices = NDArray[np.integer[Any]]


def contents() -> NDArray[np.uint8]:
    return np.random.default_rng(0).integers(1, 256, SHAPE, np.uint8)


def lists(dtype: type) -> list[tuple[Indices, Indices]]:
    random = np.random.default_rng(1)

    def draw() -> Indices:
        return random.permutation(SHAPE[0])[:BLOCKS].astype(dtype)

    return [(draw(), draw()) for _ in range(LISTS)]


def check(cache: NDArray[np.uint8]) -> None:
    source, expected = contents(), np.zeros(SHAPE, np.uint8)
    for near, far in lists(np.int64):
        expected[far] = source[near]
    assert np.array_equal(cache, expected)


def seconds_per_list(move: Callable[[Any, Any], None], arguments: list[tuple[Any, Any]]) -> float:
    """The median, leaving out the first pass, which touches the pages."""
    times: list[float] = []
    deadline = time.perf_counter() + SECONDS
    while len(times) < 3 * LISTS or time.perf_counter() < deadline:
        for near, far in arguments:
            start = time.perf_counter()
            move(near, far)
            times.append(time.perf_counter() - start)
    return statistics.median(times[LISTS:])


@dataclass(frozen=True)
class Farwrite:
    transport: str
    own_source: bool = False
    """Whether the source is a numpy array, and not pool memory."""
    own_target: bool = False
    """Whether the target is a registered numpy array, which no peer can map."""

    def target(self, writer: Connection) -> None:
        with fw.Node(transport=self.transport) as node:
            if self.own_target:
                cache = node.pool.register("kv", np.zeros(SHAPE, np.uint8))
            else:
                cache = node.pool.alloc("kv", SHAPE, np.uint8)
            writer.send(node.address)
            writer.recv()
            check(cache.array)

    def writer(self, target: Connection) -> float:
        with fw.Node(transport=self.transport) as node:
            peer = node.connect(target.recv())
            queue, remote = peer.queue(), peer.segment("kv")
            pooled = node.pool.alloc("source", SHAPE, np.uint8)
            pooled.array[:] = contents()
            source = contents() if self.own_source else pooled

            def move(near: Indices, far: Indices) -> None:
                queue.write_blocks(source, near, remote, far)
                queue.flush()

            seconds = seconds_per_list(move, lists(np.int64))
            target.send("done")
            return seconds


@dataclass(frozen=True)
class Nixl:
    transports: str
    """For UCX_TLS. With "sm" these lists are ten times slower than with "posix" alone."""
    error_handling: str = "none"
    """NIXL's default is "peer", which limits the transports that UCX may choose."""
    reposts: bool = False
    """Whether each list's request is made once, outside the timing. A server cannot, since its lists never repeat."""

    def agent(self, name: str, cache: NDArray[np.uint8]) -> Any:
        os.environ.update(UCX_TLS=self.transports, UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
        from nixl import nixl_agent, nixl_agent_config  # type: ignore[import-untyped]

        # Each side polls on its own CPU, where a progress thread would only compete with it.
        agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False, backends=[]))
        agent.create_backend("UCX", {"ucx_error_handling_mode": self.error_handling})
        agent.register_memory([(cache.ctypes.data, cache.nbytes, 0, "")], "DRAM")
        return agent

    def target(self, writer: Connection) -> None:
        cache = np.zeros(SHAPE, np.uint8)
        agent = self.agent("target", cache)
        writer.send((agent.get_agent_metadata(), cache.ctypes.data))
        while not agent.get_new_notifs():
            pass
        check(cache)
        writer.send("checked")

    def writer(self, target: Connection) -> float:
        source = contents()
        agent = self.agent("writer", source)
        metadata, address = target.recv()
        agent.add_remote_agent(metadata)

        def prepare(owner: str, start: int) -> Any:
            rows = [(start + block * BLOCK_BYTES, BLOCK_BYTES, 0) for block in range(SHAPE[0])]
            return agent.prep_xfer_dlist(owner, np.array(rows, np.uint64), "DRAM")

        local, remote = prepare("NIXL_INIT_AGENT", source.ctypes.data), prepare("target", address)

        def request(near: Indices, far: Indices) -> Any:
            return agent.make_prepped_xfer("WRITE", local, near, remote, far)

        def post(handle: Any, _: None = None) -> None:
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            assert state == "DONE"

        def move(near: Indices, far: Indices) -> None:
            handle = request(near, far)
            post(handle)
            handle.release()

        if self.reposts:
            seconds = seconds_per_list(post, [(request(near, far), None) for near, far in lists(np.int32)])
        else:
            seconds = seconds_per_list(move, lists(np.int32))
        agent.send_notif("target", b"done")
        while not target.poll():
            agent.get_new_notifs()
        return seconds
