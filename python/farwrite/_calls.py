"""The arguments of each collective, checked and laid out for the library."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ._arguments import sizes, whole
from ._arrays import Copy, Memory, TensorCopy, empty, is_row_major, memory_of
from ._dtypes import BY_NAME, is_torch
from ._errors import InvalidArgument
from ._gpu import lend
from ._header import FW_AVG, FW_BAND, FW_BOR, FW_BXOR, FW_MAX, FW_MIN, FW_PRODUCT, FW_SUM

REDUCTIONS = {
    **{"sum": FW_SUM, "avg": FW_AVG, "min": FW_MIN, "max": FW_MAX},
    **{"product": FW_PRODUCT, "band": FW_BAND, "bor": FW_BOR, "bxor": FW_BXOR},
}


def _reduction(op: str) -> int:
    code = REDUCTIONS.get(op.strip().lower()) if isinstance(op, str) else None
    if code is None:
        raise InvalidArgument(f"op must be one of {', '.join(REDUCTIONS)}, not {op!r}")
    return code


def _rows_of(value: Any, what: str, *, writable: bool = False) -> tuple[Memory, Copy | TensorCopy | None]:
    """The elements of `value` row by row. One whose axes are only permuted, as by channels_last, is copied."""
    memory = memory_of(value, what, writable=writable, strided=True, on_gpu=True)
    copy: Copy | TensorCopy | None = None
    if memory.strides is not None:
        strides, shape = zip(*sorted(zip(memory.strides, memory.shape), reverse=True))
        if not is_row_major(shape, strides):
            raise InvalidArgument(f"{what} is strided, and must be contiguous in some order of its axes")
        if memory.device is not None and not is_torch(value):
            raise InvalidArgument(f"{what} is on a GPU, and must be contiguous in C order")
        copy = Copy(memory) if memory.device is None else TensorCopy(value)
        memory = copy._memory
    if memory.device is not None and not memory.segment:
        memory = lend(memory, what)
    if memory.dtype.name == "bytes" and not memory.segment:
        memory.dtype = BY_NAME["uint8"]
    return memory, copy


class Call:
    """One call at one rank. Each collective's method gives the C function's arguments between the group and the
    time-out. Keep this until the call has ended, and then `finish` it.
    """

    __slots__ = ("_copy", "_rank", "_result", "_size", "memories", "values")

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._copy: Copy | TensorCopy | None = None
        self._result: Any = None
        self.memories: list[Memory] = []
        self.values: list[Any] = []
        """What the caller gave. A segment's handle lasts only as long as that."""

    def finish(self) -> Any:
        if self._copy:
            self._copy.put_back()
        return self._result

    def _use(self, value: Any, what: str, *, writable: bool = False) -> Memory:
        memory, copy = _rows_of(value, what, writable=writable)
        self.memories.append(memory)
        self.values.append(value)
        if writable:
            self._copy = copy
        return memory

    def _output(self, out: Any, shape: tuple[int, ...], like: Any, source: Memory) -> bytes:
        if out is None and source.device is not None and is_torch(like):
            out = like.new_empty(shape)
        elif out is None:
            out = empty(shape, source.dtype, tensor=is_torch(like))
        self._result = out
        return self._use(out, "out", writable=True).buffer()

    def _counts(self, counts: Iterable[int], what: str) -> tuple[int, ...]:
        if not isinstance(counts, Iterable):
            raise InvalidArgument(f"{what} must be a list of numbers, not {type(counts).__name__}")
        listed = tuple(whole(count, f"a number in {what}") for count in counts)
        if len(listed) != self._size:
            raise InvalidArgument(f"{what} has {len(listed)} numbers, and there are {self._size} ranks")
        return listed

    def barrier(self) -> tuple[Any, ...]:
        return ()

    def broadcast(self, array: Any, root: int) -> tuple[Any, ...]:
        root = whole(root, "root")
        return self._use(array, "the array", writable=root != self._rank).buffer(), root

    def allreduce(self, array: Any, op: str) -> tuple[Any, ...]:
        return self._use(array, "the array", writable=True).buffer(), _reduction(op)

    def reduce(self, array: Any, op: str, root: int) -> tuple[Any, ...]:
        root = whole(root, "root")
        return self._use(array, "the array", writable=root == self._rank).buffer(), _reduction(op), root

    def allgather(self, array: Any, out: Any) -> tuple[Any, ...]:
        source = self._use(array, "the array")
        return source.buffer(), self._output(out, (self._size, *source.shape), array, source)

    def allgather_uneven(self, array: Any, counts: Iterable[int], out: Any) -> tuple[Any, ...]:
        source, listed = self._use(array, "the array"), self._counts(counts, "counts")
        if sum(listed) * source.dtype.size >= 1 << 63:
            raise InvalidArgument(f"the counts add up to {sum(listed)}, which no array can hold")
        return source.buffer(), self._output(out, (sum(listed),), array, source), sizes(listed)

    def reduce_scatter(self, array: Any, out: Any, op: str) -> tuple[Any, ...]:
        source, code = self._use(array, "the array"), _reduction(op)
        share = len(range(self._rank, source.count, self._size))
        return source.buffer(), self._output(out, (share,), array, source), code

    def gather(self, array: Any, root: int, out: Any) -> tuple[Any, ...]:
        source, root = self._use(array, "the array"), whole(root, "root")
        target = self._output(out, (self._size, *source.shape), array, source) if root == self._rank else None
        return source.buffer(), target, root

    def scatter(self, array: Any, out: Any, root: int) -> tuple[Any, ...]:
        root, self._result = whole(root, "root"), out
        source = self._use(array, "the array").buffer() if root == self._rank else None
        return source, self._use(out, "out", writable=True).buffer(), root

    def all_to_all(
        self, array: Any, out: Any, send_counts: Iterable[int] | None, recv_counts: Iterable[int] | None
    ) -> tuple[Any, ...]:
        sent = None if send_counts is None else sizes(self._counts(send_counts, "send_counts"))
        expected = None if recv_counts is None else sizes(self._counts(recv_counts, "recv_counts"))
        source, self._result = self._use(array, "the array"), out
        return source.buffer(), self._use(out, "out", writable=True).buffer(), sent, expected
