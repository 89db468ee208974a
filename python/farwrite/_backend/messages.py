"""Tagged messages between the ranks of a job, for all its process groups.

Each message starts as a notice, so that one thread hears from every rank and matches messages with receives. A short
one has its bytes in that notice. A long one is only offered. Once a receive has accepted it, its bytes pass through
the pair's one channel, in the order of the acceptances. So nothing long is buffered, and no tag holds up another.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from ctypes import c_bool
from functools import cached_property, partial
from typing import Any, NamedTuple

from .. import _errors, _threads
from .._channel import Receiver, Sender
from .._job import Job
from .._native import declare, output
from .._queue import Queue
from .errors import Closed, InvalidArgument, PeerLost, Timeout, for_torch
from .tensors import Steps
from .work import Lane, Work

_left_in_order = declare("fw_python_peer_left_in_order")

_HEADER = struct.Struct("<BIQqQQ")
"""The kind, the sender's rank, the group, the tag, the length and the offer's number."""
_SHORT, _OFFER, _ACCEPT = range(3)
_LONGEST_SHORT = 32 << 10
_CHANNEL = 0

Topic = tuple[int, int]
"""A group and a tag."""


class Transfer(Work):
    """A send or a receive. As with Gloo, the group's time-out counts from the wait."""

    def __init__(self, tensor: Any, what: str, limit: float, *, writes: bool) -> None:
        super().__init__([tensor], what)
        self.limit, self.steps = limit, Steps()
        rows = self.steps.rows(tensor, writes)
        self.bytes = memoryview((ctypes.c_ubyte * rows.nbytes).from_address(rows.data_ptr())).cast("B")
        self.ranks: dict[int, int] = {}
        """The job's ranks that may be at the other end, each with its place in the group."""
        self.withdraw: Callable[[BaseException], None] | None = None

    def _wait_for_end(self) -> None:
        if self.lane:
            self.lane.help_with(self)
        if not self.ends_within(self.limit):
            error = Timeout(f"timed out after {self.limit:g} s waiting for {self.what}")
            if self.withdraw:
                self.withdraw(error)
            if not self.is_completed():
                raise error


class _Arrival(NamedTuple):
    source: int
    length: int
    number: int
    data: memoryview | None


class _Link:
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


class Messages:
    """One rank's sends and receives. Its lock is never held while a transfer ends, since that runs callbacks."""

    def __init__(self, job: Job, node_ids: Sequence[int], global_ranks: Sequence[int]) -> None:
        self._job, self._global_ranks = job, global_ranks
        self._ranks = {node_id: rank for rank, node_id in enumerate(node_ids)}
        self._lock = _threads.new_lock()
        self._links: dict[int, _Link] = {}
        self._arrivals: dict[Topic, collections.deque[_Arrival]] = {}
        self._receives: dict[Topic, list[Transfer]] = {}
        self._offers: dict[int, tuple[int, Transfer]] = {}
        """By number, each with its group."""
        self._numbers = itertools.count()
        self._gone: dict[int, bool] = {}
        """Whether each rank that has gone left in good order."""
        self._is_closed = False
        self._listener = _threads.Thread("farwrite-match", self._listen)

    def send(self, transfer: Transfer, rank: int, topic: Topic) -> None:
        transfer.steps.run_before()
        length = len(transfer.bytes)
        with self._lock:
            link = self._link(rank)
            if length <= _LONGEST_SHORT:
                transfer.lane, notice = link.outward, self._header(_SHORT, topic, length, 0) + transfer.bytes
                if not link.told_at_once(notice):
                    return link.outward.put(partial(self._guard, self._tell, link, notice), transfer)
            elif rank not in self._gone:
                number = next(self._numbers)
                self._offers[number] = topic[0], transfer
                offer = self._header(_OFFER, topic, length, number)
                if not link.told_at_once(offer):
                    link.outward.put(partial(self._offer, link, offer, transfer))
                return
        transfer.end(None if length <= _LONGEST_SHORT else self._loss(rank))

    def receive(self, transfer: Transfer, topic: Topic) -> None:
        transfer.withdraw = lambda error: self._fail(_only(transfer, error))
        with self._lock:
            self._check_open()
            waiting = self._arrivals.get(topic, collections.deque())
            arrival = next((arrival for arrival in waiting if arrival.source in transfer.ranks), None)
            if arrival is None:
                self._receives.setdefault(topic, []).append(transfer)
                # Only a rank that is connected is known to have gone.
                for rank in transfer.ranks.keys() - self._links.keys():
                    self._link(rank).outward.put(partial(self._connect, rank))
                finish = self._fail_orphans if self._gone else None
            else:
                if arrival.length <= len(transfer.bytes):
                    del waiting[next(place for place, other in enumerate(waiting) if other is arrival)]
                if not waiting:
                    del self._arrivals[topic]
                finish = self._match(transfer, arrival)
        if finish:
            finish()

    def forget(self, group: int) -> None:
        """Fails what is waiting in a group that has been destroyed."""
        self._fail(lambda own, _: Closed("the process group has been destroyed") if own == group else None)
        with self._lock:
            self._arrivals = {topic: waiting for topic, waiting in self._arrivals.items() if topic[0] != group}

    def close(self, patience: float) -> None:
        """Closes the job, after waiting for up to `patience` seconds for each transfer that has begun."""
        with self._lock:
            self._is_closed = True
            lanes = [lane for link in self._links.values() for lane in (link.outward, link.inward)]
        for lane in lanes:
            lane.close(patience)
        if not patience:
            self._job.abort()
        self._job.close()
        for lane in lanes:
            lane.close(-1)
        self._listener.join()

    def _check_open(self) -> None:
        if self._is_closed:
            raise Closed("the process group has been destroyed")

    def _link(self, rank: int) -> _Link:
        self._check_open()
        return self._links.get(rank) or self._links.setdefault(rank, _Link(self._job, rank))

    def _header(self, kind: int, topic: Topic, length: int, number: int) -> bytes:
        return _HEADER.pack(kind, self._job.rank, *topic, length, number)

    def _guard(self, task: Callable[..., None], *arguments: Any) -> None:
        try:
            task(*arguments)
        except _errors.Error as error:
            raise for_torch(error, self._global_ranks) from None

    def _tell(self, link: _Link, notice: bytes) -> None:
        link.queue.send_notice(notice)

    def _offer(self, link: _Link, notice: bytes, transfer: Transfer) -> None:
        try:
            self._guard(self._tell, link, notice)
        except Exception as error:
            self._fail(_only(transfer, error))

    def _connect(self, rank: int) -> None:
        try:
            self._job.peer(rank)
        except _errors.PeerLost:
            self._note_gone(rank, False)

    def _match(self, transfer: Transfer, arrival: _Arrival) -> Callable[[], None] | None:
        """Under the lock. It gives what is left to do outside that."""
        transfer.source = transfer.ranks[arrival.source]
        if arrival.length > len(transfer.bytes):
            sizes = f"{arrival.length} bytes, and the tensor only {len(transfer.bytes)}"
            return partial(transfer.end, InvalidArgument(f"{transfer.what} has {sizes}. The message is still there."))
        if arrival.data is not None:
            return partial(_deliver, transfer, arrival.data)
        link = self._link(arrival.source)
        link.inward.put(partial(self._guard, _read, link, transfer, arrival.length), transfer)
        if not link.told_at_once(acceptance := self._header(_ACCEPT, (0, 0), 0, arrival.number)):
            link.outward.put(partial(self._accept, link, acceptance, transfer))
        return None

    def _accept(self, link: _Link, notice: bytes, transfer: Transfer) -> None:
        try:
            self._guard(self._tell, link, notice)
        except Exception as error:
            transfer.end(error)

    def _listen(self) -> None:
        with contextlib.suppress(_errors.Closed):
            while True:
                notice = self._job.node.read_notice(math.inf)
                if notice.data is not None:
                    self._hear(notice.data)
                elif notice.peer.id in self._ranks:
                    in_order = output(_left_in_order, notice.peer._handle, kind=c_bool)
                    self._note_gone(self._ranks[notice.peer.id], bool(in_order))
        self._fail(lambda *_: Closed("the process group has been destroyed"))

    def _hear(self, notice: bytes) -> None:
        kind, source, group, tag, length, number = _HEADER.unpack_from(notice)
        arrival = _Arrival(source, length, number, memoryview(notice)[_HEADER.size :] if kind == _SHORT else None)
        endings = []
        with self._lock:
            self._check_open()
            if kind == _ACCEPT:
                return self._write_accepted(source, number)
            receives = self._receives.get((group, tag), [])
            for transfer in [transfer for transfer in receives if source in transfer.ranks]:
                receives.remove(transfer)
                endings.append(self._match(transfer, arrival))
                if length <= len(transfer.bytes):
                    break
            else:
                self._arrivals.setdefault((group, tag), collections.deque()).append(arrival)
            if not receives:
                self._receives.pop((group, tag), None)
        for finish in filter(None, endings):
            finish()

    def _write_accepted(self, rank: int, number: int) -> None:
        link, offer = self._link(rank), self._offers.pop(number, None)
        if offer:
            link.outward.put(partial(self._guard, _write, link, offer[1]), offer[1])
        else:
            # Its group has been destroyed here, which an empty message says.
            link.outward.put(lambda: link.sender.write_remote(bytearray(), math.inf))

    def _note_gone(self, rank: int, left_in_order: bool) -> None:
        with self._lock:
            self._gone.setdefault(rank, left_in_order)
        self._fail_orphans()

    def _loss(self, rank: int) -> BaseException:
        number = self._global_ranks[rank] if self._global_ranks else rank
        error = PeerLost(f"lost rank {number}: " + ("it has left" if self._gone[rank] else "it died or fell silent"))
        error.rank = number
        return error

    def _fail_orphans(self) -> None:
        """A receive from any source goes on after a rank has left in good order, while there is another."""

        def loss(group: int, transfer: Transfer) -> BaseException | None:
            gone = [rank for rank in self._gone if rank in transfer.ranks]
            dead = [rank for rank in gone if not self._gone[rank]]
            return self._loss((dead or gone)[0]) if dead or len(gone) == len(transfer.ranks) else None

        self._fail(loss)

    def _fail(self, cause: Callable[[int, Transfer], BaseException | None]) -> None:
        """Ends each transfer that has not begun, and for which `cause` gives an error."""
        failed = []
        with self._lock:
            for topic, receives in list(self._receives.items()):
                for transfer in list(receives):
                    if error := cause(topic[0], transfer):
                        receives.remove(transfer)
                        failed.append((transfer, error))
                if not receives:
                    del self._receives[topic]
            for number, (group, transfer) in list(self._offers.items()):
                if error := cause(group, transfer):
                    del self._offers[number]
                    failed.append((transfer, error))
        for transfer, error in failed:
            transfer.end(error)


def _only(transfer: Transfer, error: BaseException) -> Callable[[int, Transfer], BaseException | None]:
    return lambda _, other: error if other is transfer else None


def _deliver(transfer: Transfer, data: memoryview) -> None:
    transfer.steps.run_before()
    transfer.bytes[: len(data)] = data
    transfer.steps.run_after()
    transfer.end()


def _write(link: _Link, transfer: Transfer) -> None:
    for start in range(0, len(transfer.bytes), link.piece):
        link.sender.write_remote(transfer.bytes[start : start + link.piece], math.inf)


def _read(link: _Link, transfer: Transfer, length: int) -> None:
    transfer.steps.run_before()
    for start in range(0, length, link.piece):
        if not len(link.receiver.read_remote(transfer.bytes[start:length], math.inf)):
            raise Closed(f"{transfer.what} was withdrawn by its sender")
    transfer.steps.run_after()
