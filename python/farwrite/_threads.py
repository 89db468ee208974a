"""Threads of the operating system, also where gevent or eventlet has made `threading` cooperative.

A call into the library blocks its whole thread, so a greenlet that waits in one would stop all the others.
"""

from __future__ import annotations

import _queue
import _thread
import importlib.machinery
import importlib.util
import signal
import threading
import types
from collections.abc import Callable
from typing import Any

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP, signal.SIGSYS}


def _unpatched() -> Any:
    importer: Any = importlib.machinery.BuiltinImporter
    module = importlib.util.module_from_spec(importer.find_spec("_thread"))
    importer.exec_module(module)
    return module


_native = _unpatched()
new_lock: Callable[[], _thread.LockType] = _native.allocate_lock
current: Callable[[], int] = _native.get_ident
Mailbox = _queue.SimpleQueue


def are_cooperative() -> bool:
    """Whether `threading` starts greenlets."""
    return not isinstance(_thread.start_new_thread, types.BuiltinFunctionType)


class Thread:
    """A running thread, which does not keep the process alive."""

    def __init__(self, name: str, body: Callable[[], object], *, takes_signals: bool = False) -> None:
        self.ident: int | None = None
        self._has_ended, self._running = False, new_lock()
        self._running.acquire()
        # A thread inherits its starter's mask. If it set its own, it could take a signal first.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, () if takes_signals else signal.valid_signals() - _FAULTS)
            if are_cooperative():
                _native.start_new_thread(self._run, (body,))
            else:
                threading.Thread(target=self._run, args=(body,), name=name, daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _run(self, body: Callable[[], object]) -> None:
        self.ident = current()
        try:
            body()
        finally:
            self._has_ended = True
            self._running.release()

    def join(self, timeout: float = -1) -> bool:
        """Waits for its end, unless this is that thread, and says whether it came in time."""
        if not self._has_ended and self.ident != current():
            try:
                if self._running.acquire(timeout=timeout):
                    self._running.release()
            except BaseException:
                # A signal's handler may have raised between those two.
                if self._has_ended and self._running.locked():
                    self._running.release()
                raise
            return self._has_ended
        return True
