"""An ordered stream of one-sided operations to one peer."""

from __future__ import annotations

import struct
from ctypes import addressof, byref, c_uint64
from typing import Any

from numpy import ndarray

from ._arguments import seconds, whole
from ._arrays import Memory, export, memory_of
from ._errors import InvalidArgument
from ._header import FUNCTIONS, FW_DEFAULT_TIMEOUT, FW_NOTIFY, FW_READ, FW_WRITE, FW_WRITE_NOTIFY, fw_operation
from ._native import Closing, at_once, declare, fail, library, output
from ._segment import RemoteSegment, Segment

_pack = fw_operation.pack
"""It refuses a number that does not fit."""

# Converting by argtypes would take as long as the rest of a small write, so its arguments are ctypes values already.
_post = library["fw_queue_post"]
_QUEUE, _, _COUNT, _SECONDS, _ = FUNCTIONS["fw_queue_post"][1]
_ONE, _DEFAULT_TIMEOUT = _COUNT.from_param(1), _SECONDS.from_param(FW_DEFAULT_TIMEOUT)
_wait = declare("fw_queue_wait")
_flush = declare("fw_queue_flush")
_fetch_add = declare("fw_queue_fetch_add")
_compare_swap = declare("fw_queue_compare_swap")


def _target(remote: RemoteSegment) -> int:
    if not isinstance(remote, RemoteSegment):
        raise InvalidArgument(f"the remote side must come from peer.segment(), and is {type(remote).__name__}")
    return remote._handle


def _operation(kind: int, counter: int, remote: RemoteSegment, offset: int, local: Memory) -> bytes:
    near = local.address, local.segment, local.offset, local.count, local.dtype.code, 0
    return _pack(kind, counter, _target(remote), whole(offset, "offset"), *near)


class Queue(Closing):
    """An ordered stream of one-sided operations to one peer. Offsets count elements, in flat order.

    A notification or atomic takes effect after all earlier operations, and a read sees earlier writes. Writes that
    overlap need a `flush` between them. Threads that share a queue take turns.
    """

    def __init__(self, handle: int) -> None:
        self._handle, self._argument = handle, _QUEUE.from_param(handle)
        # Threads may see each other's tickets here. A later one stands for the earlier ones too.
        self._ticket = c_uint64()
        self._ticket_out = byref(self._ticket)

    def _post(self, operation: bytes, timeout: float | None) -> int:
        status = _post(self._argument, operation, _ONE, _SECONDS(seconds(timeout)), self._ticket_out)
        if status:
            fail(status)
        return self._ticket.value

    def write(
        self,
        source: Any,
        remote: RemoteSegment,
        offset: int = 0,
        notify: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Copies `source` to `remote[offset:]`, and then adds one to its counter `notify`. Returns a ticket.

        An array may be reused at once. A segment is sent from where it is: `wait` or `flush` before changing it.
        """
        kind, counter = (FW_WRITE, 0) if notify is None else (FW_WRITE_NOTIFY, notify)
        operation = None
        # The usual cases, in the fewest steps. Anything else, and every mistake, takes the long way below.
        if timeout is None and type(offset) is type(counter) is int and type(remote) is RemoteSegment:
            try:
                if type(source) is ndarray and source.dtype is remote.dtype:
                    data, code = addressof(export(source)), remote._dtype.code
                    operation = _pack(kind, counter, remote._handle, offset, data, 0, 0, source.size, code, 0)
                elif type(source) is Segment:
                    code = source._dtype.code
                    operation = _pack(kind, counter, remote._handle, offset, 0, source._handle, 0, source.size, code, 0)
            except (TypeError, ValueError, struct.error):
                pass
        if operation is None:
            local = memory_of(source, "the source")
            return self._post(_operation(kind, whole(counter, "notify", 32), remote, offset, local), timeout)
        status = _post(self._argument, operation, _ONE, _DEFAULT_TIMEOUT, self._ticket_out)
        if status:
            fail(status)
        return self._ticket.value

    def read(
        self, remote: RemoteSegment, out: Any, offset: int = 0, timeout: float | None = None, *, wait: bool = True
    ) -> int:
        """Fills `out` from `remote[offset:]`, and returns a ticket.

        With `wait=False` a read into a segment is only posted, and its data has arrived after `wait` or `flush`.
        """
        local = memory_of(out, "the destination", writable=True)
        ticket = self._post(_operation(FW_READ, 0, remote, offset, local), timeout)
        if wait and local.segment:
            self.wait(ticket, timeout)
        return ticket

    def notify(self, remote: RemoteSegment, counter: int, timeout: float | None = None) -> None:
        """Adds one to a counter of `remote`, after all earlier operations of this queue."""
        self._post(_pack(FW_NOTIFY, whole(counter, "counter", 32), _target(remote), 0, 0, 0, 0, 0, 0, 0), timeout)

    def fetch_add(self, remote: RemoteSegment, index: int, amount: int, timeout: float | None = None) -> int:
        """Adds `amount`, wrapping, to an element of a uint64 or int64 segment, and returns its old value."""
        word = self._handle, _target(remote), whole(index, "index")
        return remote._from_word(output(_fetch_add, *word, remote._word(amount, "amount"), seconds(timeout)))

    def compare_swap(
        self, remote: RemoteSegment, index: int, expected: int, new: int, timeout: float | None = None
    ) -> int:
        """Stores `new` in an element if it holds `expected`, and returns its old value."""
        word = self._handle, _target(remote), whole(index, "index")
        values = remote._word(expected, "expected"), remote._word(new, "new")
        return remote._from_word(output(_compare_swap, *word, *values, seconds(timeout)))

    def wait(self, ticket: int, timeout: float | None = None) -> None:
        """Waits until the sources of the operations up to `ticket` may be reused, and their reads have arrived."""
        _wait(self._handle, whole(ticket, "ticket"), seconds(timeout))

    def is_done(self, ticket: int) -> bool:
        """Whether `wait` would return at once."""
        return at_once(_wait, self._handle, whole(ticket, "ticket"))

    def flush(self, timeout: float | None = None) -> None:
        """Waits until everything posted is visible at the target, and every read has arrived."""
        _flush(self._handle, seconds(timeout))
