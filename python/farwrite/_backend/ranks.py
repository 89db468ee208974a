"""One process group at one rank: its group of the library, the order of its calls, and its end."""

from __future__ import annotations

import atexit
import collections
import hashlib
import itertools
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from .. import _errors, _workers
from .collectives import Plan
from .errors import Closed, InvalidArgument, Timeout, for_torch
from .meeting import meet
from .messages import Messages
from .transfers import Transfer
from .work import Lane, Work

_AT_EXIT = 5.0
"""How many seconds the end of the process waits for calls that the program has not waited for."""

_ENDED = Work([], "a collective")
_ENDED.end()


class _Job:
    """The job of the default group, which its subgroups share. Under another back end's, each group has its own."""

    def __init__(self, options: Any) -> None:
        self.job, node_ids = meet(options.store, options.group_rank, options.group_size, options.timeout)
        self.global_ranks: Sequence[int] = list(options.global_ranks_in_group)
        self.messages = Messages(self.job, node_ids, self.global_ranks)
        self._uses = collections.Counter[str]()

    def new_id(self, name: str) -> int:
        """The same at all ranks of a group. torch may use the name of one that has been destroyed again."""
        self._uses[name] += 1
        return int.from_bytes(hashlib.sha256(f"{self._uses[name]} {name}".encode()).digest()[:8], "little")


_open: list[Ranks] = []
os.register_at_fork(after_in_child=_open.clear)


def _close_all() -> None:
    for ranks in reversed(_open.copy()):
        ranks.close(_AT_EXIT)


class Ranks:
    def __init__(self, options: Any) -> None:
        listed = list(options.global_ranks_in_group)
        world = next((ranks._shared for ranks in reversed(_open) if not ranks._shared.global_ranks), None)
        self.limit: float = options.timeout.total_seconds()
        self.calls = 0
        self._lane = Lane("farwrite-collective")
        self._barriers = itertools.count(1 << 40)
        """The tags of monitored barriers, which are above all of torch's."""
        self._numbers = listed or range(options.group_size)
        try:
            self._shared: _Job = world if world and listed else _Job(options)
            self._id = self._shared.new_id(options.group_id)
            members = self._numbers if self._shared is world else range(options.group_size)
            self.group = self._shared.job.group(members, self._id, self.limit)
        except _errors.Error as error:
            raise for_torch(error) from None
        if not _open:
            atexit.unregister(_close_all)
            atexit.register(_close_all)
            _workers.at_end(_close_all)
        _open.append(self)

    def collective(self, steps: Callable[..., list[Any]], arguments: tuple[Any, ...]) -> Work:
        """The last of the `arguments` is torch's options."""
        opts = arguments[-1]
        limit, is_async = opts.timeout.total_seconds(), getattr(opts, "asyncOp", True)
        plan = Plan(self.group, limit if limit > 0 else self.limit)
        self.calls += 1
        try:
            try:
                tensors = steps(plan, *arguments)
            except Exception:
                (self._lane.start if is_async else self._lane.run)(partial(self.group._refuse, plan.limit))
                raise
            if not is_async:
                self._lane.run(plan.run)
                return _ENDED
        except _errors.Error as error:
            raise for_torch(error, self._shared.global_ranks) from None
        work = Work(tensors, steps.__name__, self._lane)
        self._lane.start(partial(self._run, plan), work)
        return work

    def _run(self, plan: Plan) -> None:
        try:
            plan.run()
        except _errors.Error as error:
            raise for_torch(error, self._shared.global_ranks) from None

    def _transfer(self, tensors: list[Any], place: int | None, tag: int, *, writes: bool) -> Transfer:
        if self not in _open:
            raise Closed("the process group has been destroyed")
        if len(tensors) != 1:
            raise InvalidArgument(f"a message is one tensor, not {len(tensors)}")
        if place is not None and not 0 <= place < self.group.size:
            raise InvalidArgument(f"there is no rank {place} in a group of {self.group.size}")
        if place is None and self.group.size == 1:
            raise InvalidArgument("there is no other rank in the group to receive from")
        if not -(1 << 63) <= tag < 1 << 63:
            raise InvalidArgument(f"the tag {tag} does not fit in 64 bits")
        other = "any rank" if place is None else f"rank {self._numbers[place]}"
        what = f"the message with tag {tag} {'from' if writes else 'to'} {other}"
        try:
            transfer = Transfer(tensors[0], what, (self._id, tag), self.limit, writes=writes)
        except _errors.Error as error:
            raise for_torch(error) from None
        places = [place] if place is not None else set(range(self.group.size)) - {self.group.rank}
        transfer.ranks = {self.group.ranks[place]: place for place in places}
        return transfer

    def send(self, tensors: list[Any], place: int, tag: int) -> Work:
        transfer = self._transfer(tensors, place, tag, writes=False)
        self._shared.messages.send(transfer, self.group.ranks[place])
        return transfer

    def receive(self, tensors: list[Any], place: int | None, tag: int) -> Work:
        transfer = self._transfer(tensors, place, tag, writes=True)
        self._shared.messages.receive(transfer)
        return transfer

    def monitored_barrier(self, timeout: timedelta | None) -> None:
        """The first rank hears from all the others, and tells them which did not come."""
        limit = timeout.total_seconds() if timeout and timeout > timedelta(0) else self.limit
        tag, deadline, others = next(self._barriers), time.monotonic() + limit, range(1, self.group.size)
        is_missing = torch.zeros(self.group.size, dtype=torch.bool, device="cpu")
        if self.group.rank == 0:
            arrivals = {place: self.receive([is_missing[:0]], place, tag) for place in others}
            for place, arrival in arrivals.items():
                is_missing[place] = not arrival.ends_within(max(0, deadline - time.monotonic()))
                if not is_missing[place]:
                    arrival.wait()
            for answer in [self.send([is_missing], place, tag) for place in others if not is_missing[place]]:
                answer.wait()
        else:
            self.send([is_missing[:0]], 0, tag)
            answer = self.receive([is_missing], 0, tag)
            # The first rank may have come as late as this one's limit.
            if not answer.ends_within(2 * limit):
                raise Timeout(f"rank {self._numbers[0]} did not come to the monitored barrier within {limit:g} s")
            answer.wait()
        if missing := [number for number, is_late in zip(self._numbers, is_missing.tolist()) if is_late]:
            raise Timeout(f"ranks {missing} did not come to the monitored barrier within {limit:g} s")

    def close(self, patience: float) -> None:
        """Waits for up to `patience` seconds for the calls in flight, and then ends them."""
        if self not in _open:
            return
        _open.remove(self)
        self._lane.close(patience)
        self.group.close()
        self._lane.close(-1)
        self._shared.messages.forget(self._id, patience)
        if not any(ranks._shared is self._shared for ranks in _open):
            self._shared.messages.close(patience)
