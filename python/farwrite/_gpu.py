"""GPU memory as an argument. The library takes it only as a segment, so a tensor is lent to it as one with no name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from . import _events, _streams
from ._arguments import seconds, sizes
from ._arrays import Memory, as_array, memory_of, new_array
from ._dlpack import GPU_DEVICES
from ._dtypes import is_torch
from ._errors import InvalidArgument
from ._header import FW_CUDA, FW_DEVICE_SHIFT, fw_layout
from ._native import Handle, declare, output

_lend = declare("fw_python_lend_gpu_memory")
_recall = declare("fw_python_recall_gpu_memory")
_copy = declare("fw_copy")


def device_flags(ordinal: int | None) -> int:
    """The flags of a layout on this GPU, or on the host."""
    return 0 if ordinal is None else FW_CUDA | ordinal << FW_DEVICE_SHIFT


def check_usable(ordinal: int) -> None:
    """Fails in a forked child, where an address on that GPU means nothing."""
    _streams.follow(ordinal)


class _Loan(Handle):
    def __init__(self, handle: int) -> None:
        self._handle = handle


def lend(memory: Memory, what: str) -> Memory:
    """`memory` as the whole of a segment, which keeps its owner alive for as long as an operation uses it."""
    shape = memory.shape
    if memory.strides is not None:
        if min(memory.strides) < 0:
            raise InvalidArgument(f"{what} is on a GPU and has a negative stride; give a contiguous copy")
        shape = (1 + sum((extent - 1) * step for extent, step in zip(shape, memory.strides)),)
    layout = fw_layout(sizes(shape), len(shape), memory.dtype.code, 0, device_flags(memory.device))
    try:
        loan = _Loan(output(_lend, memory.address, layout, _events.LET_GO, _events.keep(memory)))
    except InvalidArgument as error:
        raise InvalidArgument(f"{what}: {error}") from None
    lent = Memory(memory.address, memory.dtype, memory.shape, memory.strides, memory.writable, memory.owner)
    lent.segment, lent.storage, lent.device, lent.is_lent = loan._handle, loan, memory.device, True
    return lent


@contextmanager
def recalling(loans: Iterable[Memory]) -> Iterator[None]:
    """If the body fails or is cancelled, the operations that it has left behind copy no more of these loans."""
    try:
        yield
    except BaseException:
        for loan in loans:
            _recall(loan.segment)
        raise


def operand(value: Any, what: str, *, writable: bool = False) -> Memory:
    """As `memory_of`, for a call that takes GPU memory too."""
    memory = memory_of(value, what, writable=writable, on_gpu=True)
    return memory if memory.device is None or memory.segment else lend(memory, what)


def is_on_gpu(value: Any) -> bool:
    """Whether any kind of argument is CUDA memory."""
    if is_torch(value):
        return bool(value.is_cuda)
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in GPU_DEVICES


def copy(to: Memory, source: Memory) -> None:
    """Copies between two operands of one type and length, after the work on the caller's streams."""
    for plain, other in ((to, source), (source, to)):
        # numpy lacks the other's type, so an array of its bits stands for it.
        if not plain.segment and other.dtype.numpy is None and plain.dtype.numpy == other.dtype.bits:
            plain.dtype = other.dtype
    _copy(source.buffer(), to.buffer(), seconds(None))


def download(memory: Memory, what: str) -> NDArray[Any]:
    """A numpy copy of GPU memory."""
    if memory.strides is not None:
        raise InvalidArgument(f"{what} is on a GPU, and must be contiguous")
    bits = new_array(memory.shape, memory.dtype.bits)
    to = memory_of(bits, what)
    to.dtype = memory.dtype
    copy(to, memory if memory.segment else lend(memory, what))
    return as_array(bits, memory.dtype)
