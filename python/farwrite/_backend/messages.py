"""Tagged messages between the ranks of a job, for all its process groups.

Each message starts as a notice, so that one thread hears from every rank and matches messages with receives. A short
one has its bytes in that notice. A long one is only offered. Once a receive has accepted it, its bytes pass through
the pair's one channel, in the order of the acceptances. So nothing long is buffered, and no tag holds up another.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import struct
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_bool
from functools import partial
from typing import Any, NamedTuple

from .. import _errors, _threads
from .._job import Job
from .._native import declare, output
from .errors import Closed, InvalidArgument, PeerLost, for_torch
from .transfers import Link, Topic, Transfer, deliver, read, write

_left_in_order = declare("fw_python_peer_left_in_order")

_HEADER = struct.Struct("<BIQqQQ")
"""The kind, the sender's rank, the group, the tag, the length and the offer's number."""
_SHORT, _OFFER, _ACCEPT, _DECLINE = range(4)
_LONGEST_SHORT = 32 << 10


class _Arrival(NamedTuple):
    source: int
    length: int
    number: int
    data: memoryview | None


class Messages:
    """One rank's sends and receives. Its lock is never held while a transfer ends, since that runs callbacks."""

    def __init__(self, job: Job, node_ids: Sequence[int], global_ranks: Sequence[int]) -> None:
        self._job, self._global_ranks = job, global_ranks
        self._ranks = {node_id: rank for rank, node_id in enumerate(node_ids)}
        self._lock = _threads.new_lock()
        self._links: dict[int, Link] = {}
        self._arrivals: dict[Topic, collections.deque[_Arrival]] = {}
        self._receives: dict[Topic, list[Transfer]] = {}
        self._offers: dict[int, Transfer] = {}
        self._begun: weakref.WeakSet[Transfer] = weakref.WeakSet()
        """Long transfers that have been accepted."""
        self._destroyed: set[int] = set()
        self._numbers = itertools.count()
        self._gone: dict[int, bool] = {}
        """Whether each rank that has gone left in good order."""
        self._is_closed = False
        self._listener = _threads.Thread("farwrite-match", self._listen)

    def send(self, transfer: Transfer, rank: int) -> None:
        transfer.steps.run_before()
        topic, length = transfer.topic, len(transfer.bytes)
        with self._lock:
            link = self._link(rank)
            if length <= _LONGEST_SHORT:
                notice = self._header(_SHORT, topic, length, 0) + transfer.bytes
                if not link.told_at_once(notice):
                    return link.outward.put(partial(self._guard, self._tell, link, notice), transfer)
            elif rank not in self._gone:
                number = next(self._numbers)
                self._offers[number] = transfer
                offer = self._header(_OFFER, topic, length, number)
                if not link.told_at_once(offer):
                    link.outward.put(partial(self._offer, link, offer, transfer))
                return
        transfer.end(None if length <= _LONGEST_SHORT else self._loss(rank))

    def receive(self, transfer: Transfer) -> None:
        topic, transfer.withdraw = transfer.topic, self._withdraw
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

    def forget(self, group: int, patience: float) -> None:
        """Fails what is waiting in a group that has been destroyed, and waits a while for each that has begun."""
        self._fail(lambda transfer: _destroyed() if transfer.topic[0] == group else None)
        with self._lock:
            self._destroyed.add(group)
            for topic in [topic for topic in self._arrivals if topic[0] == group]:
                for arrival in self._arrivals.pop(topic):
                    self._decline(arrival)
            begun = [transfer for transfer in self._begun if transfer.topic[0] == group]
        for transfer in begun:
            transfer.ends_within(patience)

    def close(self, patience: float) -> None:
        """Closes the job, after waiting for up to `patience` seconds for what each lane has still to send."""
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
            raise _destroyed()

    def _link(self, rank: int) -> Link:
        self._check_open()
        return self._links.get(rank) or self._links.setdefault(rank, Link(self._job, rank))

    def _header(self, kind: int, topic: Topic, length: int, number: int) -> bytes:
        return _HEADER.pack(kind, self._job.rank, *topic, length, number)

    def _guard(self, task: Callable[..., None], *arguments: Any) -> None:
        try:
            task(*arguments)
        except _errors.Error as error:
            raise for_torch(error, self._global_ranks) from None

    def _tell(self, link: Link, notice: bytes) -> None:
        link.queue.send_notice(notice)

    def _offer(self, link: Link, notice: bytes, transfer: Transfer) -> None:
        try:
            self._guard(self._tell, link, notice)
        except Exception as error:
            self._withdraw(transfer, error)

    def _connect(self, rank: int) -> None:
        try:
            self._job.peer(rank)
        except _errors.PeerLost:
            # A rank that this one was never connected to has most likely ended in good order.
            self._note_gone(rank, True)

    def _match(self, transfer: Transfer, arrival: _Arrival) -> Callable[[], None] | None:
        """Under the lock. It gives what is left to do outside that."""
        transfer.source = transfer.ranks[arrival.source]
        if arrival.length > len(transfer.bytes):
            sizes = f"{arrival.length} bytes, and the tensor only {len(transfer.bytes)}"
            return partial(transfer.end, InvalidArgument(f"{transfer.what} has {sizes}. The message is still there."))
        if arrival.data is not None:
            return partial(deliver, transfer, arrival.data)
        link = self._link(arrival.source)
        self._begun.add(transfer)
        link.inward.put(partial(self._guard, read, link, transfer, arrival.length), transfer)
        if not link.told_at_once(acceptance := self._header(_ACCEPT, (0, 0), 0, arrival.number)):
            link.outward.put(partial(self._accept, link, acceptance, transfer))
        return None

    def _accept(self, link: Link, notice: bytes, transfer: Transfer) -> None:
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
        self._fail(lambda _: _destroyed())

    def _hear(self, notice: bytes) -> None:
        kind, source, group, tag, length, number = _HEADER.unpack_from(notice)
        if kind == _DECLINE:
            if declined := self._offers.get(number):
                self._withdraw(declined, Closed(f"{declined.what} was not received: that rank destroyed the group"))
            return
        arrival = _Arrival(source, length, number, memoryview(notice)[_HEADER.size :] if kind == _SHORT else None)
        endings = []
        with self._lock:
            self._check_open()
            if kind == _ACCEPT:
                return self._write_accepted(source, number)
            if group in self._destroyed:
                return self._decline(arrival)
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
            self._begun.add(offer)
            link.outward.put(partial(self._guard, write, link, offer), offer)
        else:
            # Its group has been destroyed here, which an empty message says.
            link.outward.put(lambda: link.sender.write_remote(bytearray(), math.inf))

    def _decline(self, arrival: _Arrival) -> None:
        if arrival.data is None:
            link = self._link(arrival.source)
            link.outward.put(partial(self._tell, link, self._header(_DECLINE, (0, 0), 0, arrival.number)))

    def _withdraw(self, transfer: Transfer, error: BaseException) -> None:
        self._fail(lambda other: error if other is transfer else None)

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

        def loss(transfer: Transfer) -> BaseException | None:
            gone = [rank for rank in self._gone if rank in transfer.ranks]
            dead = [rank for rank in gone if not self._gone[rank]]
            return self._loss((dead or gone)[0]) if dead or len(gone) == len(transfer.ranks) else None

        self._fail(loss)

    def _fail(self, cause: Callable[[Transfer], BaseException | None]) -> None:
        """Ends each transfer that has not begun, and for which `cause` gives an error."""
        failed = []
        with self._lock:
            for topic, receives in list(self._receives.items()):
                for transfer in list(receives):
                    if error := cause(transfer):
                        receives.remove(transfer)
                        failed.append((transfer, error))
                if not receives:
                    del self._receives[topic]
            for number, transfer in list(self._offers.items()):
                if error := cause(transfer):
                    del self._offers[number]
                    failed.append((transfer, error))
        for transfer, error in failed:
            transfer.end(error)


def _destroyed() -> Closed:
    return Closed("the process group has been destroyed")
