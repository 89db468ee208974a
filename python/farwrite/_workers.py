"""The end of a process that `multiprocessing` has forked. It leaves by `os._exit`, which runs no exit handler."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable

_LAST = -(10**9)
"""A priority that comes after the worker's other finalisers, and after its children have ended."""


def at_end(finish: Callable[[], None]) -> None:
    """Has `finish` called once this process has done its work, if it is such a worker or becomes one."""
    util = sys.modules.get("multiprocessing.util")
    if util is None:
        return

    def enlist(finish: Callable[[], None]) -> None:
        util.Finalize(None, _end, (finish,), exitpriority=_LAST)

    enlist(finish)
    # A worker forgets its finalisers just before its work begins, which is after it has imported the main module.
    util.register_after_fork(finish, enlist)
    # One of its threads may come here after the finalisers have run.
    if util.is_exiting():
        _end(finish)


def _end(finish: Callable[[], None]) -> None:
    import multiprocessing

    if multiprocessing.parent_process() is None or multiprocessing.get_start_method(allow_none=True) == "spawn":
        return

    def at_work() -> list[threading.Thread]:
        running = (thread for thread in threading.enumerate() if thread.is_alive() and not thread.daemon)
        return [thread for thread in running if thread.name != "farwrite-exit"]

    def finish_last() -> None:
        while threads := at_work():
            threads[0].join()
        finish()

    # The worker joins its threads only after its finalisers, and they may still be writing.
    if at_work() == [threading.current_thread()] == [threading.main_thread()]:
        finish()
    else:
        threading.Thread(target=finish_last, name="farwrite-exit", daemon=False).start()
