"""torch's tensors as the memory of a call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._arrays import memory_of
from .._dtypes import BY_NAME, dtype_of
from .._errors import InvalidArgument
from .._header import fw_buffer

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_CODES = {
    getattr(torch, name): dtype.code
    for name, dtype in BY_NAME.items()
    if hasattr(torch, name) and not name.startswith("complex")
}
_pack, _STRIDED = fw_buffer.pack, torch.strided


def copy(to: Any, source: Any) -> None:
    """Autograd does not see a collective's writes, and any thread may make them to an inference tensor."""
    if to.is_inference() and not torch.is_inference_mode_enabled():
        with torch.inference_mode():
            return copy(to, source)
    to.data.copy_(source.detach() if source.shape == to.shape else source.detach().reshape(to.shape))


@functools.cache
def nothing(dtype: Any) -> bytes:
    """An `fw_buffer` of no elements."""
    return _pack(0, 0, 0, 0, dtype_of(dtype.to_real()).code, 0)


def check_on_cpu(tensor: Any) -> None:
    if not tensor.is_cpu:
        raise InvalidArgument(
            f"a tensor is on {tensor.device}, and the farwrite back end is for the CPU's. "
            'For both kinds, use init_process_group("cpu:farwrite,cuda:nccl"), with PyTorch 2.14 or later.'
        )


class Steps:
    """What one call of torch's does, in order. It keeps the tensors alive.

    A tensor that does not lie row by row is copied before the steps, and back after them if they write it.
    """

    __slots__ = ("_after", "_kept", "_steps")

    def __init__(self) -> None:
        self._steps: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []
        self._after: list[tuple[Any, Any]] = []
        self._kept: list[Any] = []

    def add(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._steps.append((function, arguments))

    def run_before(self) -> None:
        for function, arguments in self._steps:
            function(*arguments)

    def run_after(self) -> None:
        for to, source in self._after:
            copy(to, source)

    def _keep_if_plain(self, tensor: Any) -> bool:
        """Whether it is of the commonest kind, which needs no further check."""
        if type(tensor) not in _PLAIN or not tensor.is_cpu or tensor.layout is not _STRIDED:
            return False
        if tensor.dtype not in _CODES or not tensor.is_contiguous() or tensor.is_neg():
            return False
        storage = tensor.untyped_storage()
        self._kept.append(storage)
        return bool(tensor.storage_offset() * tensor.itemsize + tensor.nbytes <= storage.nbytes())

    def rows(self, tensor: Any, writes: bool = False) -> Any:
        """`tensor`, or a copy of it, with its elements row by row."""
        if self._keep_if_plain(tensor):
            return tensor
        if hasattr(tensor, "trigger_wait"):
            tensor = tensor.wait()
        check_on_cpu(tensor)
        is_lazy = tensor.is_conj() or tensor.is_neg()
        memory = memory_of(tensor.resolve_conj().resolve_neg(), "a tensor", strided=True)
        if writes and any(step == 0 and extent > 1 for extent, step in zip(memory.shape, memory.strides or ())):
            raise InvalidArgument("an output has a stride of 0, so its elements cannot hold different values")
        if memory.strides is not None or is_lazy:
            original, tensor = tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self.add(copy, tensor, original)
            if writes:
                self._after.append((original, tensor))
        self._kept.append((tensor, memory))
        return tensor

    def buffer(self, tensor: Any, writes: bool = False) -> bytes:
        """An `fw_buffer` of its elements."""
        if self._keep_if_plain(tensor):
            return _pack(tensor.data_ptr(), 0, 0, tensor.numel(), _CODES[tensor.dtype], 0)
        rows = self.rows(tensor, writes)
        return memory_of(torch.view_as_real(rows) if rows.is_complex() else rows, "a tensor").buffer()
