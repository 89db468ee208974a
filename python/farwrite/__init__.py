"""One-sided remote writes to named tensors, over RDMA verbs, shared memory and TCP."""

from . import _collective, _dataset, _service, _table, _weights
from ._channel import Duplex, Receiver, Sender
from ._collective import *  # noqa: F403
from ._dataset import *  # noqa: F403
from ._errors import (
    AccessDenied,
    Closed,
    Corrupt,
    Error,
    Exhausted,
    HandlerError,
    InvalidArgument,
    PeerLost,
    ProtocolError,
    Released,
    Timeout,
    Unavailable,
)
from ._job import Job
from ._native import declare_plain as _declare_plain
from ._native import library_path
from ._node import Node, Notice
from ._peer import Peer, Rail, Stats
from ._pending import Pending
from ._pool import Pool, Release
from ._queue import Queue
from ._segment import RemoteSegment, Segment, Slice
from ._service import *  # noqa: F403
from ._table import *  # noqa: F403
from ._weights import *  # noqa: F403

__version__: str = _declare_plain("fw_version")().decode()

__all__ = [
    "AccessDenied",
    "Closed",
    "Corrupt",
    "Duplex",
    "Error",
    "Exhausted",
    "HandlerError",
    "InvalidArgument",
    "Job",
    "Node",
    "Notice",
    "Peer",
    "PeerLost",
    "Pending",
    "Pool",
    "ProtocolError",
    "Queue",
    "Rail",
    "Receiver",
    "Release",
    "Released",
    "RemoteSegment",
    "Segment",
    "Sender",
    "Slice",
    "Stats",
    "Timeout",
    "Unavailable",
    "library_path",
]
__all__ += _collective.__all__
__all__ += _dataset.__all__
__all__ += _service.__all__
__all__ += _table.__all__
__all__ += _weights.__all__

# Tracebacks and help() then show the names that users import.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
