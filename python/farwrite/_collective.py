"""Groups and their collectives."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from ctypes import c_size_t
from typing import TYPE_CHECKING, Any

from ._arguments import seconds, sizes, whole
from ._calls import Call
from ._compressed import CompressedReceiver, CompressedSender
from ._errors import Error, Exhausted, InvalidArgument
from ._in_flight import Collective
from ._native import Closing, Handle, declare, output
from ._pending import Pending

if TYPE_CHECKING:
    from ._peer import Peer

__all__ = ["CompressedReceiver", "CompressedSender", "Group"]

_group = declare("fw_job_group")
_share = declare("fw_group_share")
_NAMES = (
    "barrier broadcast allreduce reduce allgather allgather_uneven reduce_scatter gather scatter all_to_all".split()
)
BLOCKING = {name: declare(f"fw_group_{name}") for name in _NAMES}
_IN_FLIGHT = {name: declare(f"fw_group_{name}_async") for name in _NAMES}


class _Among(Handle):
    """What a job and a group have in common. Arrays are dense arrays, tensors, segments or slices of them."""

    rank: int
    """This rank's number, from 0."""
    size: int
    """The number of ranks."""

    def _refuse(self, limit: float) -> None:
        """Takes part in a call only to make it fail on the other ranks too, so that they do not wait for this one."""
        with contextlib.suppress(Error):
            BLOCKING["allreduce"](self._handle, None, 0, limit)

    def _run(self, name: str, timeout: float | None, *given: Any) -> Any:
        limit, call = seconds(timeout), Call(self.rank, self.size)
        try:
            arguments = getattr(call, name)(*given)
        except (InvalidArgument, Exhausted):
            self._refuse(limit)
            raise
        BLOCKING[name](self._handle, *arguments, limit)
        return call.finish()

    def _start(self, name: str, timeout: float | None, *given: Any) -> Pending[Any]:
        limit, call = seconds(timeout), Call(self.rank, self.size)
        try:
            arguments = getattr(call, name)(*given)
        except (InvalidArgument, Exhausted):
            with contextlib.suppress(Error):
                Collective(Call(self.rank, self.size), _IN_FLIGHT["allreduce"], self._handle, None, 0, limit)
            raise
        return Collective(call, _IN_FLIGHT[name], self._handle, *arguments, limit)

    def broadcast(self, array: Any, root: int = 0, timeout: float | None = None) -> None:
        """Gives every rank the `array` of `root`, in place."""
        self._run("broadcast", timeout, array, root)

    def broadcast_async(self, array: Any, root: int = 0, timeout: float | None = None) -> Pending[None]:
        """`broadcast` in the background."""
        return self._start("broadcast", timeout, array, root)

    def allreduce(self, array: Any, op: str = "sum", timeout: float | None = None) -> None:
        """Replaces each element by its reduction over all ranks, with the same bits on each.

        `op` is "sum", "avg", "min", "max" or "product", or for integers and bool "band", "bor" or "bxor". The dtype is
        an integer, bool, or a float of 16 to 64 bits. The 16-bit floats accumulate in float32.
        """
        self._run("allreduce", timeout, array, op)

    def allreduce_async(self, array: Any, op: str = "sum", timeout: float | None = None) -> Pending[None]:
        """`allreduce` in the background.

        Like each of these calls, it returns at once and runs on a thread of the group's, after the earlier calls and
        before the later ones. Nothing may use its arrays until `wait` has given the result.
        """
        return self._start("allreduce", timeout, array, op)

    def reduce(self, values: Any, op: str = "sum", root: int = 0, timeout: float | None = None) -> None:
        """As `allreduce`, but only the `values` of `root` change."""
        self._run("reduce", timeout, values, op, root)

    def reduce_async(self, values: Any, op: str = "sum", root: int = 0, timeout: float | None = None) -> Pending[None]:
        """`reduce` in the background."""
        return self._start("reduce", timeout, values, op, root)

    def allgather(self, array: Any, out: Any = None, timeout: float | None = None) -> Any:
        """Returns every rank's `array`, stacked along a new first axis, in `out` if that is given."""
        return self._run("allgather", timeout, array, out)

    def allgather_async(self, array: Any, out: Any = None, timeout: float | None = None) -> Pending[Any]:
        """`allgather` in the background."""
        return self._start("allgather", timeout, array, out)

    def allgather_uneven(
        self, values: Any, counts: Iterable[int], out: Any = None, timeout: float | None = None
    ) -> Any:
        """Returns every rank's elements in one flat array, or in `out`. Rank `i` gives `counts[i]` of them."""
        return self._run("allgather_uneven", timeout, values, counts, out)

    def allgather_uneven_async(
        self, values: Any, counts: Iterable[int], out: Any = None, timeout: float | None = None
    ) -> Pending[Any]:
        """`allgather_uneven` in the background."""
        return self._start("allgather_uneven", timeout, values, counts, out)

    def reduce_scatter(self, array: Any, out: Any = None, op: str = "sum", timeout: float | None = None) -> Any:
        """Reduces `array` over all ranks and returns this rank's `share` of its elements, in `out` if that is given."""
        return self._run("reduce_scatter", timeout, array, out, op)

    def reduce_scatter_async(
        self, array: Any, out: Any = None, op: str = "sum", timeout: float | None = None
    ) -> Pending[Any]:
        """`reduce_scatter` in the background."""
        return self._start("reduce_scatter", timeout, array, out, op)

    def gather(self, values: Any, root: int = 0, out: Any = None, timeout: float | None = None) -> Any:
        """As `allgather` at `root`. The other ranks get None."""
        return self._run("gather", timeout, values, root, out)

    def gather_async(self, values: Any, root: int = 0, out: Any = None, timeout: float | None = None) -> Pending[Any]:
        """`gather` in the background."""
        return self._start("gather", timeout, values, root, out)

    def scatter(self, values: Any, out: Any, root: int = 0, timeout: float | None = None) -> Any:
        """Fills each rank's `out` with its part of the `values` of `root`, and returns it. The others' may be None."""
        return self._run("scatter", timeout, values, out, root)

    def scatter_async(self, values: Any, out: Any, root: int = 0, timeout: float | None = None) -> Pending[Any]:
        """`scatter` in the background."""
        return self._start("scatter", timeout, values, out, root)

    def all_to_all(
        self,
        values: Any,
        out: Any,
        send_counts: Iterable[int] | None = None,
        recv_counts: Iterable[int] | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Sends part `i` of `values` to rank `i`, fills part `i` of `out` from that rank, and returns `out`.

        The counts give the number of elements in each part, and None means equal parts.
        """
        return self._run("all_to_all", timeout, values, out, send_counts, recv_counts)

    def all_to_all_async(
        self,
        values: Any,
        out: Any,
        send_counts: Iterable[int] | None = None,
        recv_counts: Iterable[int] | None = None,
        timeout: float | None = None,
    ) -> Pending[Any]:
        """`all_to_all` in the background."""
        return self._start("all_to_all", timeout, values, out, send_counts, recv_counts)

    def share(self, length: int) -> slice:
        """This rank's part of `length` elements. The first `length % size` ranks have one more than the others."""
        start, count = c_size_t(), c_size_t()
        _share(self._handle, whole(length, "length"), start, count)
        return slice(start.value, start.value + count.value)


class Group(_Among, Closing):
    """Some ranks of a job, which make the same calls in the same order. `rank` and `root` are places in the group.

    If the ranks disagree on a call, each gets `InvalidArgument` and the group goes on. If one is lost, closes the group
    or times out, the others get a `PeerLost` that names it, and every later call fails.
    """

    ranks: tuple[int, ...]
    """The job's ranks, in the group's order."""

    def __init__(self, handle: int, ranks: tuple[int, ...], job_rank: int) -> None:
        self._handle, self.ranks = handle, ranks
        self.rank, self.size = ranks.index(job_rank), len(ranks)

    def barrier(self, timeout: float | None = None) -> None:
        """Waits until every rank of the group has called it. It does not flush queues."""
        BLOCKING["barrier"](self._handle, seconds(timeout))

    def barrier_async(self, timeout: float | None = None) -> Pending[None]:
        """`barrier` in the background."""
        return self._start("barrier", timeout)

    def __repr__(self) -> str:
        return f"<farwrite.Group rank {self.rank} of {self.size}>"


class Collectives(_Among):
    """The collectives of a job."""

    if TYPE_CHECKING:

        def peer(self, rank: int, timeout: float | None = None) -> Peer: ...

    def group(self, ranks: Iterable[int], tag: int = 0, timeout: float | None = None) -> Group:
        """Makes a group of `ranks`, which include this one. Each of them calls this with the same list and tag."""
        if not isinstance(ranks, Iterable):
            raise InvalidArgument(f"ranks must be a list of ranks, not {type(ranks).__name__}")
        listed = tuple(whole(rank, "a rank") for rank in ranks)
        handle = output(_group, self._handle, sizes(listed), len(listed), whole(tag, "tag"), seconds(timeout))
        return Group(handle, listed, self.rank)

    def connect_compressed_tx(
        self,
        rank: int,
        tag: int,
        capacity: int,
        *,
        threshold: float | None = None,
        top_k: float | None = None,
        timeout: float | None = None,
    ) -> CompressedSender:
        """The sending end of a compressed channel to `rank`."""
        peer = self.peer(rank, timeout)
        return peer.connect_compressed_tx(tag, capacity, threshold=threshold, top_k=top_k, timeout=timeout)

    def connect_compressed_rx(
        self, rank: int, tag: int, capacity: int, timeout: float | None = None
    ) -> CompressedReceiver:
        """The receiving end of a compressed channel from `rank`."""
        return self.peer(rank, timeout).connect_compressed_rx(tag, capacity)
