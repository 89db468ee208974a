"""Another node, as this one sees it."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._arguments import seconds, text, whole
from ._channel import Receiver, Sender
from ._compressed import CompressedReceiver, CompressedSender
from ._dtypes import dtype_of
from ._errors import Closed, InvalidArgument
from ._futures import result, run
from ._gpu import recalling
from ._header import fw_peer_state
from ._named import Batch
from ._native import Handle, declare, output, take_strings
from ._queue import Queue
from ._segment import RemoteSegment


@dataclass(frozen=True)
class Stats:
    """What a node has done towards one peer, over all its queues and channels."""

    operations: int
    """Writes, notifications, reads, atomics and messages that were accepted."""
    bytes: int
    """The payload of those operations."""
    stalls: int
    """Times that a post had to wait for room or for credit."""
    errors: int
    """Operations that timed out or failed. Bad arguments are not counted."""


_get_state = declare("fw_peer_get_state")
_id = declare("fw_peer_id")
_abort = declare("fw_peer_abort")
_describe = declare("fw_peer_describe")
_rails = declare("fw_peer_rails")
_segment = declare("fw_peer_segment")
_segment_async = declare("fw_peer_segment_async")
_find = declare("fw_peer_find")
_find_async = declare("fw_peer_find_async")
_names = declare("fw_peer_names")
_names_async = declare("fw_peer_names_async")
_queue = declare("fw_peer_queue")
_queue_async = declare("fw_peer_queue_async")
_push = declare("fw_peer_push")
_push_async = declare("fw_peer_push_async")
_pull = declare("fw_peer_pull")
_pull_async = declare("fw_peer_pull_async")
_connect_tx = declare("fw_peer_connect_tx")
_connect_tx_async = declare("fw_peer_connect_tx_async")
_connect_rx = declare("fw_peer_connect_rx")
_close = declare("fw_peer_close")
_close_async = declare("fw_peer_close_async")


def _terms(tag: int, capacity: int, dtype: Any) -> tuple[int, int, int]:
    return whole(tag, "tag", 63), whole(capacity, "capacity"), dtype_of(dtype).code


def _check_counter(remote: RemoteSegment | None, name: str, counter: int) -> None:
    if remote is None:
        raise InvalidArgument(f"the peer has published no segment named {name!r} to notify")
    if counter >= remote.counters:
        raise InvalidArgument(f"{name!r} has {remote.counters} counters, so there is no counter {counter}")


def _notification(notify: tuple[str, int] | None) -> tuple[bytes | None, int]:
    if notify is None:
        return None, 0
    if not isinstance(notify, tuple | list) or len(notify) != 2:
        raise InvalidArgument(f"notify must be (name, counter), not {notify!r}")
    return text(notify[0], "the name to notify"), whole(notify[1], "the counter to notify", 32)


@dataclass(frozen=True)
class Rail:
    """A pair of RDMA ports, or over TCP of interfaces, that leads to a peer."""

    local: str
    """The port at this end, as in "mlx5_0:1". Over TCP it is an IP address."""
    remote: str
    """The same at the peer's end."""
    up: bool
    """Whether it works, as far as this node knows."""
    bytes: int
    """The payload of this node's operations that it has carried. After a flush it includes all that was flushed."""


class Peer(Handle):
    """The connection to another node, or to this one. It stays open when this is dropped.

    Peers compare and hash by `id`.
    """

    id: int
    """That node's id."""
    transport: str
    """One of "verbs", "shm" and "tcp"."""
    address: str
    """That node's address."""
    host: str
    """The name of its host."""
    devices: tuple[str, str] | None
    """Over verbs, the device and port at this end and at the peer's."""
    fallback_reason: str | None
    """Why verbs is not in use, if it was tried and TCP took its place."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        facts = take_strings(output(_describe, handle))
        self.transport, self.address, self.host, self._name, near, far, fallback = facts
        self.id = output(_id, handle)
        self.devices, self.fallback_reason = (near, far) if near else None, fallback or None

    def _state(self) -> fw_peer_state:
        state = fw_peer_state()
        _get_state(self._handle, state, ctypes.sizeof(state))
        return state

    @property
    def alive(self) -> bool:
        """Whether it is connected, as far as this node knows."""
        try:
            return bool(self._state().alive)
        except Closed:
            return False

    def stats(self) -> Stats:
        """What this node has done towards it."""
        state = self._state()
        return Stats(state.operations, state.bytes, state.stalls, state.errors)

    @property
    def rails(self) -> list[Rail]:
        """The rails that lead to it as they are now, the preferred one first. Over shm there are none."""
        facts = take_strings(output(_rails, self._handle, None))
        rows = (facts[start : start + 4] for start in range(0, len(facts), 4))
        return [Rail(local, remote, state == "up", int(carried)) for local, remote, state, carried in rows]

    def segment(self, name: str, timeout: float | None = None) -> RemoteSegment:
        """Its segment of this name. Waits until the name is published."""
        return RemoteSegment(output(_segment, self._handle, text(name, "the name"), seconds(timeout)), name)

    async def segment_async(self, name: str, timeout: float | None = None) -> RemoteSegment:
        """`segment`, for a task."""
        return RemoteSegment(await result(_segment_async, self._handle, text(name, "the name"), seconds(timeout)), name)

    def find(self, name: str, timeout: float | None = None) -> RemoteSegment | None:
        """Its segment of this name, if it has one now."""
        handle = output(_find, self._handle, text(name, "the name"), seconds(timeout))
        return RemoteSegment(handle, name) if handle else None

    async def find_async(self, name: str, timeout: float | None = None) -> RemoteSegment | None:
        """`find`, for a task."""
        handle = await result(_find_async, self._handle, text(name, "the name"), seconds(timeout))
        return RemoteSegment(handle, name) if handle else None

    def names(self, timeout: float | None = None) -> list[str]:
        """The names that it has published, oldest first."""
        return take_strings(output(_names, self._handle, seconds(timeout)))

    async def names_async(self, timeout: float | None = None) -> list[str]:
        """`names`, for a task."""
        return take_strings(await result(_names_async, self._handle, seconds(timeout)))

    def queue(self, timeout: float | None = None) -> Queue:
        """Opens a queue to it."""
        return Queue(output(_queue, self._handle, seconds(timeout)))

    async def queue_async(self, timeout: float | None = None) -> Queue:
        """`queue`, for a task."""
        queue = Queue(await result(_queue_async, self._handle, seconds(timeout)))
        queue._in_task()
        return queue

    def push(
        self, tensors: Mapping[Any, Any], notify: tuple[str, int] | None = None, timeout: float | None = None
    ) -> None:
        """Writes tensors, strided or not, to its segments of the same names, and flushes.

        A key `(name, start)` addresses a block of a larger segment. Every name, dtype and shape is checked before a
        byte moves. `notify=(name, counter)` is notified once, after all of them.
        """
        name, counter = _notification(notify)
        batch = Batch(tensors, writable=False)
        if not (loans := batch.loans):
            return _push(self._handle, *batch.arguments, name, counter, seconds(timeout))
        # The notification goes by itself, so that none follows a loan that was recalled.
        if notify is not None:
            _check_counter(self.find(notify[0], timeout), notify[0], counter)
        with recalling(loans):
            _push(self._handle, *batch.arguments, None, 0, seconds(timeout))
        if notify is not None:
            self.push({}, notify, timeout)

    async def push_async(
        self, tensors: Mapping[Any, Any], notify: tuple[str, int] | None = None, timeout: float | None = None
    ) -> None:
        """`push`, for a task. If it is cancelled, what it has posted goes on. It notifies only if that is all."""
        name, counter = _notification(notify)
        batch = Batch(tensors, writable=False)
        tensors_of, limit, uses = (self._handle, *batch.arguments), seconds(timeout), batch.memories()
        if not (loans := batch.loans):
            return await run(_push_async, *tensors_of, name, counter, limit, uses=uses)
        if notify is not None:
            _check_counter(await self.find_async(notify[0], timeout), notify[0], counter)
        with recalling(loans):
            await run(_push_async, *tensors_of, None, 0, limit, uses=uses)
        if notify is not None:
            await self.push_async({}, notify, timeout)

    def pull(self, tensors: Mapping[Any, Any], timeout: float | None = None) -> None:
        """Fills tensors from its segments of the same names. Keys and checks are as for `push`."""
        batch = Batch(tensors, writable=True)
        with recalling(batch.loans):
            _pull(self._handle, *batch.arguments, seconds(timeout))
        batch.put_back()

    async def pull_async(self, tensors: Mapping[Any, Any], timeout: float | None = None) -> None:
        """`pull`, for a task. If it is cancelled, reads into segments go on, and arrays are not touched again."""
        batch = Batch(tensors, writable=True)
        with recalling(batch.loans):
            await run(_pull_async, self._handle, *batch.arguments, seconds(timeout), uses=batch.memories())
        batch.put_back()

    def connect_tx(self, tag: int, capacity: int, dtype: Any, timeout: float | None = None) -> Sender:
        """The sending end of a channel, for messages of up to `capacity` elements. It waits for no receiver."""
        handle = output(_connect_tx, self._handle, *_terms(tag, capacity, dtype), seconds(timeout))
        return Sender(handle, capacity, dtype)

    async def connect_tx_async(self, tag: int, capacity: int, dtype: Any, timeout: float | None = None) -> Sender:
        """`connect_tx`, for a task."""
        handle = await result(_connect_tx_async, self._handle, *_terms(tag, capacity, dtype), seconds(timeout))
        sender = Sender(handle, capacity, dtype)
        sender._in_task()
        return sender

    def connect_rx(self, tag: int, capacity: int, dtype: Any) -> Receiver:
        """The receiving end of a channel. It waits for no sender, whose capacity and dtype must be the same."""
        return Receiver(output(_connect_rx, self._handle, *_terms(tag, capacity, dtype)), capacity, dtype)

    def connect_compressed_tx(
        self,
        tag: int,
        capacity: int,
        *,
        threshold: float | None = None,
        top_k: float | None = None,
        timeout: float | None = None,
    ) -> CompressedSender:
        """The sending end of a compressed channel, for float32 vectors of up to `capacity` elements."""
        return CompressedSender(self._handle, tag, capacity, threshold, top_k, timeout)

    def connect_compressed_rx(self, tag: int, capacity: int) -> CompressedReceiver:
        """The receiving end of a compressed channel."""
        return CompressedReceiver(self._handle, tag, capacity)

    def close(self, timeout: float | None = None) -> None:
        """Delivers what was posted and ends the connection. Afterwards nothing more from that peer lands."""
        _close(self._handle, seconds(timeout))

    async def close_async(self, timeout: float | None = None) -> None:
        """`close`, for a task. The connection goes on closing if this is cancelled."""
        await run(_close_async, self._handle, seconds(timeout))

    def abort(self) -> None:
        """Ends the connection at once, and every wait on it with `Closed`. Nothing is delivered first.

        This is no fence: a peer on this host that is stopped may still write when it resumes.
        """
        _abort(self._handle)

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if isinstance(other, Peer) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<farwrite.Peer {self._name} over {self.transport}>"
