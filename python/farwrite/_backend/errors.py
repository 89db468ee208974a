"""Errors that are farwrite's and torch's at once, since programs for other back ends catch `RuntimeError`."""

from __future__ import annotations

from collections.abc import Sequence

from torch.distributed import DistBackendError

from .. import _errors


class Error(_errors.Error, DistBackendError):  # type: ignore[misc]
    pass


class PeerLost(_errors.PeerLost, Error):
    pass


class Timeout(_errors.Timeout, Error):
    pass


class InvalidArgument(_errors.InvalidArgument, Error):
    pass


class Closed(_errors.Closed, Error):
    pass


def for_torch(error: BaseException, global_ranks: Sequence[int] = ()) -> BaseException:
    """`global_ranks` has torch's number for each rank of the job, where those differ."""
    if not isinstance(error, _errors.Error) or isinstance(error, Error):
        return error
    note = f" (those ranks count within the group {list(global_ranks)})" if global_ranks else ""
    if isinstance(error, _errors.PeerLost):
        rank = global_ranks[error.rank] if global_ranks and error.rank is not None else error.rank
        lost = PeerLost(f"global rank {rank} is lost: {error}{note}" if global_ranks else str(error))
        lost.peer_id, lost.rank = error.peer_id, rank
        return lost
    if isinstance(error, _errors.Timeout):
        return Timeout(f"{error}{note}. If that rank is only slow, give the group a longer timeout when it is made.")
    kinds = (kind for kind in (InvalidArgument, Closed) if isinstance(error, kind.__bases__[0]))
    return next(kinds, Error)(f"{error}{note}")
