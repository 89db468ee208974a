"""A send or a receive, and how its bytes move between two ranks."""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from .. import _errors, _threads
from .._channel import Receiver, Sender
from .._job import Job
from .._queue import Queue
from .errors import Closed, Timeout
from .tensors import Steps
from .work import Lane, Work

_CHANNEL = 0

Topic = tuple[int, int]
"""A group and a tag."""


class Transfer(Work):
    """A send or a receive. As with Gloo, the group's time-out counts from the wait."""

    def __init__(self, tensor: Any, what: str, topic: Topic, limit: float, *, writes: bool) -> None:
        super().__init__([tensor], what)
        self.topic, self.limit, self.steps = topic, limit, Steps()
        rows = self.steps.rows(tensor, writes)
        self.bytes = memoryview((ctypes.c_ubyte * rows.nbytes).from_address(rows.data_ptr())).cast("B")
        self.ranks: dict[int, int] = {}
        """The job's ranks that may be at the other end, each with its place in the group."""
        self.withdraw: Callable[[Transfer, BaseException], None] | None = None

    def _settle(self, future: Any) -> None:
        """A callback may wait for another message, so it must not hold up a thread that moves them."""
        _threads.Thread("farwrite-callback", partial(super()._settle, future))

    def _wait_for_end(self) -> None:
        if not self.ends_within(self.limit):
            error = Timeout(f"timed out after {self.limit:g} s waiting for {self.what}")
            if self.withdraw:
                self.withdraw(self, error)
            if not self.is_completed():
                raise error


class Link:
    """The way to one rank and from it. Each lane has its own ends, which it opens when it needs them."""

    def __init__(self, job: Job, rank: int) -> None:
        self._job, self._rank = job, rank
        self.outward, self.inward = Lane("farwrite-send"), Lane("farwrite-receive")

    @cached_property
    def queue(self) -> Queue:
        return self._job.peer(self._rank).queue()

    @cached_property
    def piece(self) -> int:
        """Each may cost a switch of threads. Over verbs a ring of four must fit under a limit on locked memory."""
        return 256 << 10 if self._job.peer(self._rank).transport == "verbs" else 1 << 20

    @cached_property
    def sender(self) -> Sender:
        return self._job.connect_tx(self._rank, _CHANNEL, self.piece, "uint8")

    @cached_property
    def receiver(self) -> Receiver:
        return self._job.connect_rx(self._rank, _CHANNEL, self.piece, "uint8")

    def told_at_once(self, notice: bytes) -> bool:
        """Sends a notice from this thread, unless that would wait or fail. That spares waking the lane's."""

        def tell() -> bool:
            with contextlib.suppress(_errors.Error):
                self.queue.send_notice(notice, 0)
                return True
            return False

        return "queue" in vars(self) and self.outward.try_now(tell)


def deliver(transfer: Transfer, data: memoryview) -> None:
    try:
        transfer.steps.run_before()
        transfer.bytes[: len(data)] = data
        transfer.steps.run_after()
    except Exception as error:
        transfer.end(error)
    else:
        transfer.end()


def write(link: Link, transfer: Transfer) -> None:
    for start in range(0, len(transfer.bytes), link.piece):
        link.sender.write_remote(transfer.bytes[start : start + link.piece], math.inf)


def read(link: Link, transfer: Transfer, length: int) -> None:
    transfer.steps.run_before()
    for start in range(0, length, link.piece):
        if not len(link.receiver.read_remote(transfer.bytes[start:length], math.inf)):
            raise Closed(f"{transfer.what} was withdrawn by its sender")
    transfer.steps.run_after()
