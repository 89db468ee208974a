"""One participant: a listening port, a pool, and the threads that serve its peers."""

from __future__ import annotations

import contextlib
from ctypes import c_uint64
from dataclasses import dataclass
from typing import Any

from . import _arguments, _events
from ._arguments import seconds, text
from ._errors import Closed
from ._futures import AsyncClosing, result, run
from ._native import declare, output, take_bytes
from ._peer import Peer
from ._pool import Pool

_listen = declare("fw_node_listen")
_address = declare("fw_node_address")
_id = declare("fw_node_id")
_pool = declare("fw_node_pool")
_connect = declare("fw_node_connect")
_connect_async = declare("fw_node_connect_async")
_accept = declare("fw_node_accept")
_accept_async = declare("fw_node_accept_async")
_peers = declare("fw_node_peers")
_read_notice = declare("fw_node_read_notice")
_read_notice_async = declare("fw_node_read_notice_async")
_try_read_notice = declare("fw_node_try_read_notice")
_abort = declare("fw_node_abort")
_close = declare("fw_node_close")
_close_async = declare("fw_node_close_async")


@dataclass(frozen=True)
class Notice:
    """What a peer has sent with `Queue.send_notice`, or word that it has gone."""

    peer: Peer
    """Its sender."""
    data: bytes | None
    """None comes once for each connection that has ended, for whatever reason, after its last notice."""


def _notice(peer: c_uint64, blob: c_uint64) -> Notice:
    return Notice(Peer(peer.value), take_bytes(blob.value) if blob else None)


class Node(AsyncClosing):
    """One participant. It closes when it and all that came from it are collected, or when the process exits."""

    address: str
    """What others give to `connect`."""
    id: int
    """A random number that tells this node from every other."""
    pool: Pool
    """This node's memory."""

    def __init__(self, listen: str = "127.0.0.1:0", **settings: Any) -> None:
        """Listens on `host:port`.

        A setting is named as its variable is, in lower case and without `FARWRITE_`, and wins over it:
        `transport="tcp"`, `timeout=60`, `advertise="gateway:7000"`.
        """
        _events.start(settings.get("log"))
        self._adopt(output(_listen, text(listen, "listen"), *_arguments.settings(settings)))

    def _adopt(self, handle: int) -> Node:
        self._handle = handle
        self.address, self.id = take_bytes(output(_address, handle)).decode(), output(_id, handle)
        self.pool = Pool(output(_pool, handle))
        return self

    def connect(self, address: str, timeout: float | None = None) -> Peer:
        """Connects to the node at `address`, which may be this one, and tries again until the deadline."""
        return Peer(output(_connect, self._handle, text(address, "the address"), seconds(timeout)))

    async def connect_async(self, address: str, timeout: float | None = None) -> Peer:
        """`connect`, for a task."""
        return Peer(await result(_connect_async, self._handle, text(address, "the address"), seconds(timeout)))

    def accept(self, timeout: float | None = None) -> Peer:
        """Waits for the next peer that dialled this node. Peers are served whether or not they are accepted."""
        return Peer(output(_accept, self._handle, seconds(timeout)))

    async def accept_async(self, timeout: float | None = None) -> Peer:
        """`accept`, for a task. If it is cancelled, it has taken no peer."""
        return Peer(await result(_accept_async, self._handle, seconds(timeout)))

    def read_notice(self, timeout: float | None = None) -> Notice:
        """Waits for the next notice from any peer. All that its queue did before it is visible afterwards.

        Each is given once, those of one queue in order, and the peers take turns.
        """
        peer, blob = c_uint64(), c_uint64()
        _read_notice(self._handle, seconds(timeout), peer, blob)
        return _notice(peer, blob)

    async def read_notice_async(self, timeout: float | None = None) -> Notice:
        """`read_notice`, for a task. If it is cancelled, it has taken no notice."""
        peer, blob = c_uint64(), c_uint64()
        await run(_read_notice_async, self._handle, seconds(timeout), peer, blob)
        return _notice(peer, blob)

    def try_read_notice(self) -> Notice | None:
        """As `read_notice`, but returns None if no notice is there."""
        peer, blob = c_uint64(), c_uint64()
        _try_read_notice(self._handle, peer, blob)
        return _notice(peer, blob) if peer else None

    def peers(self) -> list[Peer]:
        """The peers that are connected now."""
        return [Peer(handle) for handle in memoryview(take_bytes(output(_peers, self._handle))).cast("Q")]

    def abort(self) -> None:
        """Ends every wait, on every thread, with `Closed`, and drops every connection. Nothing is delivered first."""
        _abort(self._handle)

    def close(self) -> None:
        """Delivers what was posted, and takes leave of the peers. Segments keep their contents."""
        # In a forked child there is nothing to close.
        with contextlib.suppress(Closed):
            _close(self._handle)
        _events.drain()

    async def close_async(self) -> None:
        """`close`, for a task. The node goes on closing if this is cancelled."""
        with contextlib.suppress(Closed):
            await run(_close_async, self._handle)
        _events.drain()

    def __repr__(self) -> str:
        return f"<farwrite.Node at {self.address}>"
