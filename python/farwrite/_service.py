"""The tensor service: workers that run a function from named tensors to named tensors, and their clients."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np

from . import _arguments, _events, _threads
from ._arguments import seconds, sizes, strings, text, whole
from ._arrays import contiguous, empty, memory_of
from ._dtypes import DTYPES
from ._errors import Closed, InvalidArgument, Timeout
from ._header import FW_ANY_WORKER
from ._native import Closing, declare, output, take_bytes, take_strings
from ._pending import Pending

__all__ = ["Client", "Worker"]

_new = declare("fw_tensors_new")
_insert = declare("fw_tensors_insert")
_names = declare("fw_tensors_names")
_view = declare("fw_tensors_view")
_listen = declare("fw_worker_start")
_address = declare("fw_worker_address")
_next = declare("fw_worker_next")
_reply = declare("fw_request_reply")
_stop_worker = declare("fw_worker_stop")
_connect = declare("fw_client_connect")
_call = declare("fw_client_call_async")
_end_pass = declare("fw_client_end_pass_async")
_wait = declare("fw_client_wait")
_stop = declare("fw_client_stop")
_stop_all = declare("fw_client_stop_all")
_live_workers = declare("fw_client_live_workers")

Tensors = Mapping[str, Any]


class Owned(Closing):
    """A handle with nothing more to it."""

    def __init__(self, handle: int) -> None:
        self._handle = handle


def _pack(tensors: Tensors, what: str) -> Owned:
    if not isinstance(tensors, Mapping):
        raise InvalidArgument(f"{what} must be a dict from names to arrays, not {type(tensors).__name__}")
    packed = Owned(output(_new))
    for name, value in tensors.items():
        label = text(name, "a tensor's name")
        if isinstance(value, (np.ndarray, np.generic, int, float)):
            value = np.asarray(value, order="C")
        memory = memory_of(contiguous(value, f"tensor {name!r}"), f"tensor {name!r}")
        shape, size = sizes(memory.shape), memory.count * memory.dtype.size
        _insert(packed._handle, label, memory.dtype.code, shape, len(shape), memory.address, size)
    return packed


def _unpack(handle: int) -> dict[str, Any]:
    tensors = {}
    code, shape, ndim, data = c_uint32(), POINTER(c_size_t)(), c_size_t(), c_void_p()
    with Owned(handle):
        for name in take_strings(output(_names, handle)):
            _view(handle, name.encode(), code, shape, ndim, data)
            tensors[name] = empty(tuple(shape[: ndim.value]), DTYPES[code.value])
            memory = memory_of(tensors[name], name)
            ctypes.memmove(memory.address, data, memory.count * memory.dtype.size)
    return tensors


def _outputs(pending: int, timeout: float) -> dict[str, Any]:
    return _unpack(output(_wait, pending, timeout))


class Worker(Closing):
    """Serves calls from any number of clients, one at a time, on a thread of its own, until it is stopped."""

    address: str
    """What clients connect to."""

    def __init__(
        self,
        listen: str,
        handler: Callable[[dict[str, Any]], Tensors | None],
        end_pass: Callable[[], Tensors | None] | None = None,
        **settings: Any,
    ) -> None:
        """Starts serving on `host:port`, and returns. The settings are as for `Node`.

        `handler` takes a dict of arrays and returns one. `end_pass` returns what it has accumulated, and zeroes that.
        An exception in either goes to the caller.
        """
        self._handler, self._end_pass = handler, dict if end_pass is None else end_pass
        for name, function in ("handler", self._handler), ("end_pass", self._end_pass):
            if not callable(function):
                raise InvalidArgument(f"{name} must be a function, not {type(function).__name__}")
        _events.start(settings.get("log"))
        self._handle = output(_listen, text(listen, "listen"), *_arguments.settings(settings))
        self.address = take_bytes(output(_address, self._handle)).decode()
        self._process = os.getpid()
        self._thread = _threads.Thread("farwrite-worker", self._serve)

    def _serve(self) -> None:
        inputs = c_uint64()
        try:
            # The node closes under this thread when the process exits.
            with contextlib.suppress(Closed):
                while request := output(_next, self._handle, math.inf, inputs):
                    with Owned(request):
                        self._answer(request, inputs.value)
        finally:
            self._free()

    def _answer(self, request: int, inputs: int) -> None:
        try:
            outputs = self._handler(_unpack(inputs)) if inputs else self._end_pass()
            with _pack({} if outputs is None else outputs, "a handler's result") as packed:
                _reply(request, packed._handle, None)
        except BaseException as error:
            report = f"{traceback.format_exception_only(error)[-1]}{traceback.format_exc()}".rstrip()
            _reply(request, 0, report.replace("\0", "\\0").encode(errors="backslashreplace"))

    def stop(self) -> None:
        """Has the worker stop after the call that it is running, and returns. Calls that were not begun fail."""
        with contextlib.suppress(Closed):
            _stop_worker(self._handle)

    def wait(self, timeout: float | None = None) -> None:
        """Waits until the worker has stopped and freed its port. With no `timeout` it waits as long as that takes."""
        limit = seconds(timeout)
        # The thread no longer runs in a forked child, or once the interpreter is exiting.
        if self._process != os.getpid() or sys.is_finalizing():
            return
        if not self._thread.join(limit if limit < 1e9 else -1):
            raise Timeout(f"timed out after {limit:g}s waiting for the worker to stop")

    def close(self) -> None:
        """Stops the worker and waits for that."""
        self.stop()
        self.wait()

    def __repr__(self) -> str:
        return f"<farwrite.Worker at {self.address}>"


def _worker(number: int | None) -> int:
    return FW_ANY_WORKER if number is None else whole(number, "worker", 31)


class Client(Closing):
    """Calls workers, which are numbered as they were listed. Threads can share it. Closing it leaves them running.

    When a worker dies, its calls in flight raise `PeerLost`, and later ones go to the others.
    """

    def __init__(
        self, workers: Sequence[str], in_flight: int = 8, timeout: float | None = None, **settings: Any
    ) -> None:
        """Connects to each address within `timeout`. Each worker may have `in_flight` calls unanswered."""
        listed = strings(text(one, "an address") for one in ([workers] if isinstance(workers, str) else workers))
        _events.start(settings.get("log"))
        options = (whole(in_flight, "in_flight"), *_arguments.settings(settings))
        self._handle = output(_connect, *listed, *options, seconds(timeout))

    def call(self, inputs: Tensors, worker: int | None = None, timeout: float | None = None) -> dict[str, Any]:
        """Calls the least busy worker, or the one given, and returns its outputs."""
        return self.call_async(inputs, worker, timeout).wait(timeout)

    def call_async(
        self, inputs: Tensors, worker: int | None = None, timeout: float | None = None
    ) -> Pending[dict[str, Any]]:
        """Sends a call, once a worker has room for it. The inputs may be reused when this returns."""
        with _pack(inputs, "inputs") as packed:
            handle = output(_call, self._handle, _worker(worker), packed._handle, seconds(timeout))
        # The call would fail if its client were collected.
        return Pending(handle, lambda pending, limit: (self, _outputs(pending, limit))[1])

    def end_pass(self, worker: int, timeout: float | None = None) -> dict[str, Any]:
        """Has a worker return and zero what it accumulated, after this client's earlier calls to it."""
        handle = output(_end_pass, self._handle, whole(worker, "worker"), seconds(timeout))
        return Pending(handle, _outputs).wait(timeout)

    def stop(self, worker: int | None = None, timeout: float | None = None) -> None:
        """Stops a worker, or all that are left, after this client's earlier calls."""
        if worker is None:
            _stop_all(self._handle, seconds(timeout))
        else:
            _stop(self._handle, _worker(worker), seconds(timeout))

    def live_workers(self) -> list[int]:
        """The numbers of the workers that take calls, as far as this client knows."""
        return list(memoryview(take_bytes(output(_live_workers, self._handle))).cast("P"))
