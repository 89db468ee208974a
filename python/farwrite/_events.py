"""What the library tells Python unasked: log lines, and that it has let go of registered memory."""

from __future__ import annotations

import atexit
import ctypes
import itertools
import logging
import os
import threading
from ctypes import c_uint64

from . import _threads, _workers
from ._native import declare, declare_plain, output, take_bytes

logger = logging.getLogger("farwrite")

_LEVELS = {"off": 100, "error": 40, "warn": 30, "warning": 30, "info": 20, "debug": 10, "trace": 5}
_BY_NUMBER = {1: logging.ERROR, 2: logging.WARNING, 3: logging.INFO, 4: logging.DEBUG, 5: _LEVELS["trace"]}

_attach = declare("fw_python_attach")
_next_event = declare("fw_python_next_event")
_wait_for_event = declare_plain("fw_python_wait_for_event")
_exit = declare_plain("fw_python_exit")

LET_GO = declare_plain("fw_python_let_go")
"""The `fw_let_go` for a context that came from `keep`."""

_kept: dict[int, object] = {}
# A reference that is never given back: peers may still write while the interpreter clears its modules at exit.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))
_numbers = itertools.count(max(_BY_NUMBER) + 1)
_listeners: dict[int, _Listener] = {}


def keep(owner: object) -> int:
    """Keeps `owner` alive until the library passes the returned number to `LET_GO`."""
    number = next(_numbers)
    _kept[number] = owner
    return number


def drain() -> None:
    """Handles the events that are waiting."""
    number = c_uint64()
    while blob := output(_next_event, number):
        line = take_bytes(blob)
        if number.value in _BY_NUMBER:
            logger.log(_BY_NUMBER[number.value], "%s", line.decode())
        else:
            _kept.pop(number.value, None)


class _Listener:
    def __init__(self) -> None:
        self.busy = _threads.new_lock()

    def run(self) -> None:
        while True:
            _wait_for_event()
            with self.busy:
                try:
                    drain()
                except Exception:
                    logging.getLogger(__name__).exception("a log filter or handler failed")


def _at_exit() -> None:
    # For good: a daemon thread that is frozen while it writes to standard error makes the interpreter abort.
    for listener in _listeners.values():
        listener.busy.acquire(timeout=5)
    drain()


def _at_end_of_worker() -> None:
    _exit()
    drain()


def start(log: str | None) -> None:
    """Starts this process's listener, and follows the `log` setting. It is called before a node starts."""
    level = _LEVELS.get(str(log or os.environ.get("FARWRITE_LOG", "")).strip().lower())
    if level is not None:
        logger.setLevel(level)
        if not logger.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("%(asctime)s %(name)s[%(process)d] %(levelname)s %(message)s"))
            logger.addHandler(handler)
    listener = _Listener()
    if _listeners.setdefault(os.getpid(), listener) is listener:
        _threads.Thread("farwrite-events", listener.run)
        _workers.at_end(_at_end_of_worker)


def _attach_to(main_thread: int) -> None:
    """0 stands for the process's first thread."""
    _attach(main_thread, 5 if os.environ.get("FARWRITE_LOG", "").strip().lower() == "trace" else 4)


def _after_fork() -> None:
    _listeners.clear()
    _attach_to(0)


_attach_to(0 if _threads.are_cooperative() else threading.main_thread().ident or 0)
os.register_at_fork(after_in_child=_after_fork)
atexit.register(_at_exit)
