"""The dataset master, and a trainer's connection to it."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from ctypes import c_bool
from dataclasses import dataclass
from typing import Any

from . import _arguments, _events
from ._arguments import seconds, text, whole
from ._errors import Closed, InvalidArgument
from ._native import Closing, declare, output, take_bytes
from ._records import Path, path_of, paths_of, split

_start = declare("fw_master_start")
_address = declare("fw_master_address")
_check = declare("fw_master_check")
_connect = declare("fw_master_client_connect")
_set_dataset = declare("fw_master_client_set_dataset")
_pass = declare("fw_master_client_pass_number")
_peek = declare("fw_master_client_peek")
_consume = declare("fw_master_client_consume")
_status = declare("fw_master_client_status")


@dataclass(frozen=True)
class DroppedTask:
    """A task that failed too often, and was left out of a pass."""

    pass_number: int
    path: str
    offset: int
    records: int
    """How many of its records may not have been delivered."""
    reason: str


@dataclass(frozen=True)
class MasterStatus:
    """Where a master stands. `waiting`, `leased` and `done` count the tasks of the current pass."""

    pass_number: int
    files: int
    records: int
    tasks: int
    waiting: int
    leased: int
    done: int
    dropped: list[DroppedTask]
    """The latest 1,000 of all passes, oldest first."""


def _from_json(fields: dict[str, Any]) -> Any:
    return (MasterStatus if "tasks" in fields else DroppedTask)(**fields)


class Master(Closing):
    """What `farwrite master` runs, on threads of this process, until it is closed."""

    address: str
    """What clients connect to."""

    def __init__(
        self,
        listen: str = "127.0.0.1:0",
        *,
        state: Path | None = None,
        etcd: str | None = None,
        chunks_per_task: int = 10,
        task_timeout: float = 1200,
        max_failures: int = 3,
        takeover: int = 10,
        **settings: Any,
    ) -> None:
        """The arguments are the command's options, and `settings` are as for a `Node`."""
        _events.start(settings.get("log"))
        self._handle = output(
            _start,
            text(listen, "listen"),
            None if state is None else path_of(state),
            None if etcd is None else text(etcd, "etcd"),
            whole(chunks_per_task, "chunks_per_task"),
            seconds(task_timeout),
            whole(max_failures, "max_failures", 32),
            whole(takeover, "takeover", 32),
            *_arguments.settings(settings),
        )
        self.address = take_bytes(output(_address, self._handle)).decode()

    def check(self) -> None:
        """Raises if the master has stopped, because it could not read or save its state."""
        _check(self._handle)


class MasterClient(Closing):
    """A trainer's connection to a master. Closing it gives back the rest of its task. One thread reads at a time."""

    def __init__(self, address: str, timeout: float | None = None, **settings: Any) -> None:
        """Connects to `host:port`, or to whichever master leads in `etcd://host:port,host:port/prefix`."""
        _events.start(settings.get("log"))
        # The records that the library has shown and not counted yet, and those of them that the trainer has not had.
        self._shown: list[bytes] = []
        self._unread = iter(self._shown)
        self._turn, self._counting, self._is_closing = threading.Lock(), threading.RLock(), False
        self._process = os.getpid()
        self._handle = output(_connect, text(address, "the address"), *_arguments.settings(settings), seconds(timeout))

    def set_dataset(self, files: Path | Iterable[Path], timeout: float | None = None) -> bool:
        """Gives the master paths or globs. It keeps its first dataset; this returns whether that is these files."""
        return bool(output(_set_dataset, self._handle, *paths_of(files), seconds(timeout), kind=c_bool))

    @property
    def pass_number(self) -> int:
        """The first pass that this client has not read to the end. It starts as the master's."""
        return output(_pass, self._handle)

    def records(self, pass_number: int | None = None, timeout: float | None = None) -> Iterator[bytes]:
        """This trainer's share of one pass, by default the next. It is empty if that pass is over.

        It ends when the whole pass does, and then raises `Exhausted` if the pass dropped tasks. After a `break` or any
        other error, calling it again goes on where it was. `timeout` is for each wait.
        """
        number = self.pass_number if pass_number is None else whole(pass_number, "pass_number")
        return self._records(number, seconds(timeout))

    def __iter__(self) -> Iterator[bytes]:
        return self.records()

    def _records(self, number: int, timeout: float) -> Iterator[bytes]:
        while True:
            if self._turn.locked():
                raise InvalidArgument("another thread is reading from this client; give each thread its own")
            with self._turn:
                self._settle()
                shown = split(take_bytes(output(_peek, self._handle, number, timeout)))
                with self._counting:
                    if self._is_closing:
                        raise Closed("this master client is closed")
                    self._shown, self._unread = shown, (unread := iter(shown))
                if not shown:
                    return
            yield from unread

    # The defaults are bound for use at interpreter exit.
    def _settle(self, consume: Callable[..., None] = _consume, process: Callable[[], int] = os.getpid) -> None:
        # A forked child has nothing to settle, and its lock may be held by a thread that no longer exists.
        if self._process != process():
            return
        with self._counting:
            # With no call in it, this is one step to threads and signals. Whoever was reading then asks again.
            shown, self._shown, rest = self._shown, [], [*self._unread]
            if len(shown) > len(rest):
                consume(self._handle, len(shown) - len(rest))

    def status(self, timeout: float | None = None) -> MasterStatus:
        """Where the master stands, and which tasks it has dropped."""
        status: MasterStatus = json.loads(
            take_bytes(output(_status, self._handle, seconds(timeout))), object_hook=_from_json
        )
        return status

    def _free(self, *arguments: Any) -> None:
        if self._handle and not self._freed:
            self._is_closing = True
            self._settle()
        super()._free(*arguments)
