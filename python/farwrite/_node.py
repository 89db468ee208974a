"""One participant: a listening port, a pool, and the threads that serve its peers."""

from __future__ import annotations

import contextlib
from typing import Any

from . import _arguments, _events
from ._arguments import seconds, text
from ._errors import Closed
from ._native import Closing, declare, output, take_bytes
from ._peer import Peer
from ._pool import Pool

_listen = declare("fw_node_listen")
_address = declare("fw_node_address")
_id = declare("fw_node_id")
_pool = declare("fw_node_pool")
_connect = declare("fw_node_connect")
_accept = declare("fw_node_accept")
_peers = declare("fw_node_peers")
_abort = declare("fw_node_abort")
_close = declare("fw_node_close")


class Node(Closing):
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

    def accept(self, timeout: float | None = None) -> Peer:
        """Waits for the next peer that dialled this node. Peers are served whether or not they are accepted."""
        return Peer(output(_accept, self._handle, seconds(timeout)))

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

    def __repr__(self) -> str:
        return f"<farwrite.Node at {self.address}>"
