"""A collective that runs on its group's thread, with the arrays that it is using."""

from __future__ import annotations

import contextlib
import os
from collections import OrderedDict
from collections.abc import Callable
from ctypes import c_bool
from typing import Any

from . import _threads
from ._anchors import anchor
from ._arguments import seconds
from ._calls import Call
from ._errors import Error
from ._native import Receipt, declare
from ._pending import Pending

_wait = declare("fw_group_wait")

_running: OrderedDict[int, Collective] = OrderedDict()
"""Freeing a call's handle would cancel it, so each is kept here until it is known to have ended."""
os.register_at_fork(after_in_child=_running.clear)


def _sweep() -> None:
    """Looks at the two calls that were looked at longest ago, which keeps ahead of a program that never waits."""
    for _ in range(min(2, len(_running))):
        with contextlib.suppress(KeyError, StopIteration, RuntimeError):
            # Another thread may be changing the table.
            handle, earlier = next(iter(_running.items()))
            _running.move_to_end(handle)
            earlier.is_done()


class Collective(Pending[Any]):
    def __init__(self, call: Call, start: Callable[..., None], *arguments: Any) -> None:
        _sweep()
        self._outcome = None
        self._call: Call | None = call
        self._finishing = _threads.new_lock()
        self._anchors = [anchor(memory.owner) for memory in call.memories if not memory.segment and memory.count]
        self._receipt = Receipt()
        start(*arguments, self._receipt.place)
        self._handle = self._receipt.place.value
        _running[self._handle] = self

    def _free(self, free: Any = None) -> None:
        # The call lets go of the memory first.
        if receipt := getattr(self, "_receipt", None):
            receipt.free()

    def _settle(self, timeout: float | None) -> tuple[Any] | Error:
        limit, has_ended, failure = seconds(timeout), c_bool(), None
        if self._outcome is None:
            try:
                _wait(self._handle, limit, has_ended)
            except Error as error:
                if self._outcome is None and not has_ended and isinstance(error, TimeoutError):
                    raise
                failure = error.with_traceback(None)
        # Several threads may get here, and none may return while another is still copying the result back.
        with self._finishing:
            if self._outcome is None:
                assert self._call is not None
                self._outcome = failure or (self._call.finish(),)
                self._free()
                self._call, self._anchors = None, []
                _running.pop(self._handle, None)
            return self._outcome
