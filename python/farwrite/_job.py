"""Ranks 0..n, mapped to nodes by a launcher."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from ctypes import c_size_t
from functools import partial
from typing import Any, TypeVar

from . import _arguments, _events, _threads
from ._arguments import seconds, strings, text, whole
from ._channel import Duplex, Receiver, Sender
from ._collective import Collectives
from ._errors import Closed, InvalidArgument
from ._native import Closing, declare, output
from ._node import Node
from ._peer import Peer
from ._pool import Pool
from ._segment import handle_of
from ._table import Tables

_from_env = declare("fw_job_from_env")
_from_addresses = declare("fw_job_from_addresses")
_ranks = declare("fw_job_ranks")
_node = declare("fw_job_node")
_peer = declare("fw_job_peer")
_barrier = declare("fw_job_barrier")
_leave = declare("fw_job_leave")
_close = declare("fw_job_close")

_R = TypeVar("_R")


class Job(Collectives, Tables, Closing):
    """One rank's view of a job. Make one with `from_env`, `from_addresses` or `local`."""

    local_rank: int
    """This rank's number among those on its host."""
    node: Node
    """This rank's node."""
    pool: Pool
    """This rank's pool."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        rank, size, local_rank = c_size_t(), c_size_t(), c_size_t()
        _ranks(handle, rank, size, local_rank)
        self.rank, self.size, self.local_rank = rank.value, size.value, local_rank.value
        self.node = Node.__new__(Node)._adopt(output(_node, handle))
        self.pool = self.node.pool
        self._peers: dict[int, Peer] = {}

    @classmethod
    def from_env(cls, **settings: Any) -> Job:
        """Joins the job that the launcher's variables describe. With no launcher it is a job of one.

        The settings are as for `Node`.
        """
        _events.start(settings.get("log"))
        return cls(output(_from_env, *_arguments.settings(settings)))

    @classmethod
    def from_addresses(cls, node: Node, rank: int, addresses: Sequence[str]) -> Job:
        """Makes a job of nodes that are already listening, given each one's `address` in rank order.

        Every rank gives the same list. Jobs on one node never read each other's messages.
        """
        if isinstance(addresses, str):
            raise InvalidArgument("addresses must be a list with one address for each rank, not a str")
        listed = strings(text(address, "an address") for address in addresses)
        return cls(output(_from_addresses, handle_of(node, "Node", "node"), whole(rank, "rank"), *listed))

    @classmethod
    def local(cls, size: int, body: Callable[[Job], _R], **settings: Any) -> list[_R]:
        """Runs `body` for each of `size` ranks, as threads, and returns their results. It is meant for tests.

        Every rank stays open until all have returned. The first exception aborts the others, and is raised.
        """
        if whole(size, "size", 16) == 0:
            raise InvalidArgument("a job needs at least one rank")
        results: dict[int, _R] = {}
        endings: _threads.Mailbox[BaseException | None] = _threads.Mailbox()

        def run(job: Job) -> None:
            try:
                results[job.rank] = body(job)
            except BaseException as error:
                endings.put(error)
            else:
                endings.put(None)

        settings = {"secret": os.urandom(16).hex(), **settings}
        with contextlib.ExitStack() as stack:
            nodes = [stack.enter_context(Node(**{"local_rank": rank, **settings})) for rank in range(size)]
            addresses = [node.address for node in nodes]
            jobs = [stack.enter_context(cls.from_addresses(node, rank, addresses)) for rank, node in enumerate(nodes)]
            try:
                for job in jobs:
                    stack.callback(
                        _threads.Thread(f"farwrite-rank_{job.rank}", partial(run, job), takes_signals=True).join
                    )
                for _ in jobs:
                    if (failure := endings.get()) is not None:
                        raise failure
                return [results[rank] for rank in range(size)]
            except BaseException:
                for node in nodes:
                    node.abort()
                raise

    def peer(self, rank: int, timeout: float | None = None) -> Peer:
        """The peer that is `rank`, which may be this one. The first call connects, and needs no call over there."""
        rank = whole(rank, "rank")
        known = self._peers.get(rank)
        return known or self._peers.setdefault(rank, Peer(output(_peer, self._handle, rank, seconds(timeout))))

    def connect_tx(self, rank: int, tag: int, capacity: int, dtype: Any, timeout: float | None = None) -> Sender:
        """The sending end of a channel to `rank`. See `Peer.connect_tx`."""
        return self.peer(rank, timeout).connect_tx(tag, capacity, dtype, timeout)

    def connect_rx(self, rank: int, tag: int, capacity: int, dtype: Any, timeout: float | None = None) -> Receiver:
        """The receiving end of a channel from `rank`. See `Peer.connect_rx`."""
        return self.peer(rank, timeout).connect_rx(tag, capacity, dtype)

    def connect_to(
        self, src: int, dst: int, tag: int, capacity: int, dtype: Any, timeout: float | None = None
    ) -> Duplex:
        """A pair of ends that receives from `src` and sends to `dst`."""
        # Both ranks are checked first, for a receiver that is dropped discards its messages.
        source, destination = self.peer(src, timeout), self.peer(dst, timeout)
        return Duplex(source.connect_rx(tag, capacity, dtype), destination.connect_tx(tag, capacity, dtype, timeout))

    def barrier(self, timeout: float | None = None) -> None:
        """Waits until every rank has called this as often as this one has. It does not flush queues."""
        _barrier(self._handle, seconds(timeout))

    def abort(self) -> None:
        """Ends every wait of this rank, from any thread. See `Node.abort`."""
        self.node.abort()

    def leave(self) -> None:
        """Ends the job at this rank and keeps `node`, with its pool and its connections, for another job.

        Adds to tables that are in flight are finished first. The job's barrier, groups and tables then fail, here and
        at the ranks that need this one. A later `close`, or the end of a `with` block, leaves the node open too.
        """
        with contextlib.suppress(Closed):
            _leave(self._handle)
        self._let_go()

    def close(self) -> None:
        """Leaves the job, and closes its node once what this rank sent has been delivered.

        It does not wait for the others to finish: call `barrier` first if they may still use this rank's memory.
        """
        with contextlib.suppress(Closed):
            _close(self._handle)
        self._let_go()

    def _let_go(self) -> None:
        self._peers.clear()
        self._free()
        _events.drain()

    def __repr__(self) -> str:
        return f"<farwrite.Job rank {self.rank} of {self.size}>"
