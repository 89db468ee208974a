"""What torch sees: a process group, and from torch 2.14 on a back end, which share one `Ranks`.

Calls from Python go straight to the process group's methods. That spares them the dispatcher, and lets the caller have
the `Work` itself: before torch 2.16, one that has passed through C++ can only be waited for.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from . import NAME
from .collectives import BY_NAME
from .ranks import Ranks

_HAS_BACKEND = hasattr(c10d.Backend, "recv_anysource") and "rank" in (c10d.Backend.__init__.__doc__ or "")
"""Whether Python can subclass it."""
_OPTIONS = frozenset(kind for name, kind in vars(c10d).items() if name.endswith("Options") and isinstance(kind, type))


class _Forwarded(threading.local):
    """Takes a work past the C++ call that made it."""

    is_awaited = False
    work: Any = None


_forwarded = _Forwarded()


class _Calls:
    """The methods that a process group and a back end have in common."""

    ranks: Ranks

    def getBackendName(self) -> str:
        return NAME

    def send(self, tensors: list[Any], dstRank: int, tag: int) -> Any:
        return self.ranks.send(tensors, dstRank, tag)

    def recv(self, tensors: list[Any], srcRank: int, tag: int) -> Any:
        return self.ranks.receive(tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Any], tag: int) -> Any:
        return self.ranks.receive(tensors, None, tag)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        self.ranks.monitored_barrier(getattr(timeout, "timeout", timeout))

    def set_timeout(self, timeout: timedelta) -> None:
        self.ranks.limit = timeout.total_seconds()

    def shutdown(self) -> None:
        self.ranks.close(self.ranks.limit)

    def abort(self) -> None:
        self.ranks.close(0)

    def _set_sequence_number_for_group(self) -> None:
        """The count starts at 0 on every rank."""

    def _get_sequence_number_for_group(self) -> int:
        return self.ranks.calls


def _method(name: str, steps: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: Any, *arguments: Any, **named: Any) -> Any:
        if not named and arguments and type(arguments[-1]) in _OPTIONS:
            work = self.ranks.collective(steps, arguments)
            if _forwarded.is_awaited:
                _forwarded.work = work
            return work
        if len(named) == 1 and "opts" in named:
            return call(self, *arguments, named["opts"])
        # torch knows its other signatures, and calls this again with the full one.
        _forwarded.is_awaited = True
        try:
            getattr(super(_Calls, self), name)(*arguments, **named)
            return _forwarded.work
        finally:
            _forwarded.is_awaited, _forwarded.work = False, None

    return call


for _name, _steps in BY_NAME.items():
    setattr(_Calls, _name, _method(_name, _steps))


class Backend(_Calls, c10d.Backend):  # type: ignore[misc]
    # torch's own properties of these names call themselves without end in a subclass.
    supports_coalescing = supports_reconfigure = supports_shrinking = False
    supports_splitting = supports_time_estimate = supports_window = False
    options: Any = None

    def __init__(self, ranks: Ranks) -> None:
        c10d.Backend.__init__(self, ranks.group.rank, ranks.group.size)
        self.ranks, self.options = ranks, c10d.Backend.Options(NAME, timedelta(seconds=ranks.limit))


class ProcessGroup(_Calls, dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, ranks: Ranks, options: Any) -> None:
        dist.ProcessGroup.__init__(self, options.group_rank, options.group_size)
        self.ranks, self._name, self._description = ranks, options.group_id, ""
        if _HAS_BACKEND:
            self._backend = Backend(ranks)
            self._set_default_backend(self.BackendType.CUSTOM)
            self._register_backend(torch.device("cpu"), self.BackendType.CUSTOM, self._backend)

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu")]

    # torch keeps these in a group's back ends, of which there may be none.
    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def create(options: Any) -> Any:
    ranks = Ranks(options)
    # Beside another back end, as in "cpu:farwrite,cuda:nccl", the group must stay torch's.
    is_shared = _HAS_BACKEND and options.process_group._get_backend_name() != "custom"
    return Backend(ranks) if is_shared else ProcessGroup(ranks, options)
