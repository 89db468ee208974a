"""A collective that runs on its group's thread, with the arrays that it is using."""

from __future__ import annotations

import os
from collections.abc import Callable
from ctypes import c_bool
from typing import Any

from ._anchors import anchor
from ._arguments import seconds
from ._calls import Call
from ._errors import Error
from ._native import Receipt, declare
from ._pending import Pending

_wait = declare("fw_group_wait")

_running: dict[int, Collective] = {}
"""Freeing a call's handle would cancel it, so each is kept here until it is known to have ended."""
os.register_at_fork(after_in_child=_running.clear)


class Collective(Pending[Any]):
    def __init__(self, call: Call, start: Callable[..., None], *arguments: Any) -> None:
        for earlier in list(_running.values())[:2]:
            earlier.is_done()
        self._outcome = None
        self._call: Call | None = call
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
        limit, has_ended, call = seconds(timeout), c_bool(), self._call
        if self._outcome is None and call is not None:
            try:
                _wait(self._handle, limit, has_ended)
                self._outcome = self._outcome or (call.finish(),)
            except Error as error:
                if self._outcome is None and not has_ended and isinstance(error, TimeoutError):
                    raise
                self._outcome = self._outcome or error.with_traceback(None)
            self._free()
            self._call, self._anchors = None, []
            _running.pop(self._handle, None)
        assert self._outcome is not None
        return self._outcome
