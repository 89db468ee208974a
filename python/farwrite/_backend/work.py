"""Calls in flight, and the threads that run them in order."""

from __future__ import annotations

import collections
import logging
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _threads
from .errors import Closed, PeerLost, Timeout

_settling = _threads.new_lock()
"""Held while a work ends, or is given a future."""


class Work(dist.Work):  # type: ignore[misc]
    """A call that ends once, with its tensors or an error."""

    def __init__(self, tensors: list[Any], what: str, lane: Lane | None = None) -> None:
        super().__init__()
        self.what, self.lane = what, lane
        self.source = -1
        self.callbacks_after = 0
        """How many of the lane's tasks come before any that this work's callbacks start."""
        self._tensors = tensors
        self._has_ended = False
        self._error: BaseException | None = None
        self._future: Any = None
        self._running = _threads.new_lock()
        self._running.acquire()

    def end(self, error: BaseException | None = None) -> None:
        """Only the first call counts. The future's callbacks run here."""
        with _settling:
            if self._has_ended:
                return
            self._has_ended, self._error, future = True, error, self._future
        try:
            if future is not None:
                self._settle(future)
        finally:
            self._running.release()

    def _settle(self, future: Any) -> None:
        if isinstance(self._error, Exception):
            future.set_exception(self._error)
        elif self._error:
            future.set_exception(Closed(f"{self.what} was interrupted by {self._error!r}"))
        else:
            future.set_result(self._tensors)

    def ends_within(self, limit: float) -> bool:
        """A limit of -1 is none."""
        if not self._has_ended and self._running.acquire(timeout=min(limit, threading.TIMEOUT_MAX)):
            self._running.release()
        return self._has_ended

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._has_ended:
            if not timeout or timeout < timedelta(0):
                self._wait_for_end()
            elif not self.ends_within(timeout.total_seconds()):
                raise Timeout(f"timed out after {timeout.total_seconds():g} s waiting for {self.what}, which goes on")
        if self._error:
            raise self._error
        return True

    def _wait_for_end(self) -> None:
        if self.lane:
            self.lane.help_with(self)
        while not self.ends_within(1):
            pass

    def get_future(self) -> Any:
        with _settling:
            is_late = self._has_ended
            future = self._future if self._future is not None and not is_late else torch.futures.Future()
            if not is_late:
                self._future = future
                self.callbacks_after = self.lane.given if self.lane else 0
        if is_late:
            self._settle(future)
        # DDP's reducer keeps only an exception's text. This runs before it, at the end of the backward pass.
        if torch._C._current_graph_task_id() != -1:
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self._raise_loss)
        # C++ sees an exception only if a callback has raised it.
        return future.then(lambda done: done.wait())

    def _raise_loss(self) -> None:
        self._wait_for_end()
        if isinstance(self._error, PeerLost):
            raise self._error

    def is_completed(self) -> bool:
        return self._has_ended

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> BaseException | None:
        return self._error

    def result(self) -> list[Any]:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank

    def synchronize(self) -> None:
        """There is no stream to wait for."""


class Lane:
    """Runs tasks one at a time, in order: on its own thread, or on one that would otherwise wait for them.

    A future's callback runs on the thread that asks for the future if the work has ended by then, and otherwise here.
    A task that it starts must have the same place in the order either way: after those that were there when the future
    was asked for, and before the others. So here it runs inside the callback, which may also wait for it.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._tasks: collections.deque[tuple[Callable[[], None], Work | None]] = collections.deque()
        self.given = self._taken = 0
        """How many tasks have been put in the queue, and taken from it."""
        self._current: Work | None = None
        self._turn = _threads.new_lock()
        self._runner: int | None = None
        self._wakes: _threads.Mailbox[bool] = _threads.Mailbox()
        self._thread: _threads.Thread | None = None
        self._starting = _threads.new_lock()
        self._is_closed = False

    def is_running_here(self) -> bool:
        return self._runner == _threads.current()

    def run(self, task: Callable[..., None], *arguments: Any) -> None:
        """Runs a task after the earlier ones, and raises its error."""
        if not self._tasks and self._turn.acquire(False):
            try:
                return task(*arguments)
            finally:
                self._turn.release()
        work = Work([], "a collective", self)
        self.start(lambda: task(*arguments), work)
        work.wait()

    def start(self, task: Callable[[], None], work: Work | None = None) -> None:
        """`work` ends with the task."""
        if self.is_running_here():
            while self._current and self._taken < self._current.callbacks_after:
                self._run_next()
            return _perform(task, work)
        self.put(task, work)

    def put(self, task: Callable[[], None], work: Work | None = None) -> None:
        """As `start`, but always after the tasks that are waiting."""
        with self._starting:
            if self._is_closed:
                raise Closed("the process group has been destroyed")
            if self._thread is None:
                self._thread = _threads.Thread(self._name, self._serve)
            self._tasks.append((task, work))
            self.given += 1
            self._wakes.put(True)

    def try_now(self, task: Callable[[], bool]) -> bool:
        """Runs a task that does not wait, if no other is before it, and gives its answer."""
        if self._tasks or not self._turn.acquire(False):
            return False
        try:
            return task()
        finally:
            self._turn.release()

    def help_with(self, work: Work) -> None:
        """Runs the tasks up to that of `work` here, unless another thread is at it. That spares two wake-ups."""
        while not work.is_completed() and self._tasks and self._runner is None and self._turn.acquire(False):
            try:
                self._run_next()
            finally:
                self._turn.release()

    def _run_next(self) -> None:
        if self._tasks:
            outer, (task, work) = (self._runner, self._current), self._tasks.popleft()
            self._taken += 1
            self._runner, self._current = _threads.current(), work
            try:
                _perform(task, work)
            finally:
                self._runner, self._current = outer

    def _serve(self) -> None:
        while self._wakes.get():
            if self._tasks:
                with self._turn:
                    self._run_next()

    def close(self, patience: float) -> None:
        """Takes no more tasks, and waits for up to `patience` seconds for those that it has. -1 is no limit."""
        with self._starting:
            self._is_closed = True
            self._wakes.put(False)
        if self._thread and not self.is_running_here():
            self._thread.join(patience)


def _perform(task: Callable[[], None], work: Work | None) -> None:
    try:
        task()
    except BaseException as error:
        if work:
            work.end(error)
        if not isinstance(error, Exception):
            raise
        if not work:
            logging.getLogger("farwrite").debug("a task that nobody waits for failed: %s", error)
    else:
        if work:
            work.end()
