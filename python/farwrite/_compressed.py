"""Channels of float32 vectors that send the large entries and keep the rest for later."""

from __future__ import annotations

import contextlib
import numbers
from ctypes import c_size_t
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arguments import seconds, whole
from ._arrays import Memory, memory_of, new_array
from ._errors import Closed, InvalidArgument
from ._header import FW_THRESHOLD_CONSTANT, FW_THRESHOLD_NONE, FW_THRESHOLD_TOP_K
from ._native import Closing, declare, output

_tx = declare("fw_peer_connect_compressed_tx")
_rx = declare("fw_peer_connect_compressed_rx")
_write = declare("fw_compressed_write_remote")
_flush_rests = declare("fw_compressed_flush_rests")
_reset_rests = declare("fw_compressed_reset_rests")
_state = declare("fw_compressed_state")
_set_threshold = declare("fw_compressed_set_threshold")
_close = declare("fw_compressed_close")
_read = declare("fw_compressed_read_remote")


def _threshold(threshold: float | None, top_k: float | None) -> tuple[int, float]:
    if threshold is not None and top_k is not None:
        raise InvalidArgument("give threshold or top_k, not both")
    if threshold is None and top_k is None:
        return FW_THRESHOLD_NONE, 0.0
    kind, value = (FW_THRESHOLD_CONSTANT, threshold) if top_k is None else (FW_THRESHOLD_TOP_K, top_k)
    if not isinstance(value, numbers.Real):
        raise InvalidArgument(f"a threshold must be a number, not {type(value).__name__}")
    return kind, float(value)


def _floats(vector: Any, what: str, *, writable: bool) -> Memory:
    memory = memory_of(vector, what, writable=writable)
    if memory.dtype.name != "float32":
        raise InvalidArgument(f"{what} holds {memory.dtype.name}, and a compressed channel takes float32")
    return memory


class CompressedSender(Closing):
    """Each write adds its vector to the rests, then sends and zeroes some of them. NaN and infinity are always sent.

    It sends those whose magnitude is above `threshold`, or the fraction `top_k` with the largest, or with neither all.
    """

    capacity: int
    """The length of the longest vector."""

    def __init__(
        self, handle: int, tag: int, capacity: int, threshold: float | None, top_k: float | None, timeout: float | None
    ) -> None:
        self.capacity = whole(capacity, "capacity")
        terms = (whole(tag, "tag"), self.capacity, *_threshold(threshold, top_k))
        self._handle = output(_tx, handle, *terms, seconds(timeout))

    def write_remote(self, vector: Any, timeout: float | None = None) -> None:
        """Adds `vector` to the rests and sends one message. If it fails, the rests are as they were."""
        memory = _floats(vector, "the vector", writable=False)
        _write(self._handle, memory.address, memory.count, seconds(timeout))

    def flush_rests(self, timeout: float | None = None) -> None:
        """Sends all the rests as one message."""
        _flush_rests(self._handle, seconds(timeout))

    def reset_rests(self) -> None:
        """Discards the rests."""
        _reset_rests(self._handle)

    def set_threshold(self, threshold: float | None = None, *, top_k: float | None = None) -> None:
        """Sets which entries later writes send."""
        _set_threshold(self._handle, *_threshold(threshold, top_k))

    @property
    def rests(self) -> NDArray[np.float32]:
        """A copy of what has been written and not yet sent."""
        rests = new_array(self.capacity, np.float32)
        _state(self._handle, rests.ctypes.data, rests.size, None)
        return rests

    @property
    def bytes_sent(self) -> int:
        """The size of all messages so far."""
        return output(_state, self._handle, None, 0)

    def close(self, timeout: float | None = None) -> None:
        """As `Sender.close`. It does not send the rests."""
        with contextlib.suppress(Closed):
            _close(self._handle, seconds(timeout))
        self._free()


class CompressedReceiver(Closing):
    """The receiving end of a compressed channel, whose sender has the same tag and capacity."""

    capacity: int
    """The length of the longest vector."""

    def __init__(self, handle: int, tag: int, capacity: int) -> None:
        self.capacity = whole(capacity, "capacity")
        self._handle = output(_rx, handle, whole(tag, "tag"), self.capacity)

    def read_remote(self, out: Any = None, timeout: float | None = None) -> Any:
        """Waits for the next message and returns it as a dense vector. With `out`, it fills all of that instead."""
        vector = new_array(self.capacity, np.float32) if out is None else out
        length = self._read(vector, False, timeout)
        return vector[:length] if out is None else out

    def read_remote_add(self, out: Any, timeout: float | None = None) -> None:
        """Waits for the next message and adds it to `out`."""
        self._read(out, True, timeout)

    def _read(self, out: Any, add: bool, timeout: float | None) -> int:
        memory = _floats(out, "out", writable=True)
        return output(_read, self._handle, memory.address, memory.count, add, seconds(timeout), kind=c_size_t)
