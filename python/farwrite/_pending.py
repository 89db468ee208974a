"""A call in flight."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from ._arguments import seconds
from ._errors import Closed, Error, OutOfMemory, Timeout
from ._futures import run
from ._native import Handle, declare

_ready_async = declare("fw_pending_ready_async")

_T = TypeVar("_T")


def _again(error: Error) -> Error:
    """An equal exception with no traceback."""
    again = copy.copy(error)
    again.__cause__ = error.__cause__
    return again


class Pending(Handle, Generic[_T]):
    """A call in flight. It goes on with no help from the caller, and also if this is collected.

    A task can await it.
    """

    def __init__(self, handle: int, take: Callable[[int, float], _T]) -> None:
        self._handle, self._take = handle, take
        self._outcome: tuple[_T] | Error | None = None

    def _settle(self, timeout: float | None) -> tuple[_T] | Error:
        limit = seconds(timeout)
        if self._outcome is None:
            try:
                self._outcome = (self._take(self._handle, limit),)
            except (Timeout, OutOfMemory):
                raise
            except Error as error:
                self._outcome = self._outcome or error.with_traceback(None)
            else:
                self._free()
        return self._outcome

    def wait(self, timeout: float | None = None) -> _T:
        """Returns the call's result or raises its error. A wait that timed out can be tried again."""
        outcome = self._settle(timeout)
        if isinstance(outcome, Error):
            raise _again(outcome)
        return outcome[0]

    async def wait_async(self, timeout: float | None = None) -> _T:
        """`wait`, for a task. If it is cancelled, the result stays."""
        if self._outcome is None:
            # Another task may take the outcome and free the handle, or the node may close. `wait` then ends at once.
            with contextlib.suppress(Closed):
                await run(_ready_async, self._handle, seconds(timeout))
        return self.wait()

    def __await__(self) -> Generator[Any, None, _T]:
        return self.wait_async().__await__()

    def is_done(self) -> bool:
        """Whether `wait` would end at once."""
        with contextlib.suppress(Timeout):
            self._settle(0)
        return self._outcome is not None
