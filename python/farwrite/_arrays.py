"""Element types, and the memory behind arrays, buffers and tensors. torch is never imported for an argument."""

from __future__ import annotations

import ctypes
import math
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._errors import InvalidArgument


class DType(NamedTuple):
    """An element type of the library."""

    code: int
    name: str
    size: int
    numpy: np.dtype[Any] | None

    @property
    def public(self) -> np.dtype[Any] | str:
        """What users see: numpy's dtype, or the name of a type that numpy lacks."""
        return self.name if self.numpy is None else self.numpy


def _table() -> list[DType]:
    names = "bytes bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64"
    not_numpys = {"bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
    table = []
    for code, name in enumerate([*names.split(), "float8_e4m3fn", "float8_e5m2"]):
        own = None if name in not_numpys else np.dtype("uint8" if name == "bytes" else name)
        table.append(DType(code, name, not_numpys[name] if own is None else own.itemsize, own))
    return table


DTYPES = _table()
_BY_NAME = {dtype.name: dtype for dtype in DTYPES}
# By numpy's or torch's dtype, as they are met.
KNOWN: dict[Any, DType] = {}


def is_torch(value: Any, kind: str = "Tensor") -> bool:
    """Whether `value` is a `torch.Tensor`, or another `kind` of torch's."""
    return isinstance(value, getattr(sys.modules.get("torch"), kind, ()))


def dtype_of(given: Any) -> DType:
    """The element type that a numpy dtype, a torch dtype or a name stands for."""
    if isinstance(given, str) and (named := _BY_NAME.get(given.strip().lower().removeprefix("torch."))):
        return named
    name = repr(given)
    if is_torch(given, "dtype"):
        name = name.removeprefix("torch.")
    elif given is not None:
        try:
            own = np.dtype(given)
        except (TypeError, ValueError, SyntaxError):
            pass
        else:
            if not own.isnative:
                raise InvalidArgument(f"dtype {own.str} is not in this machine's byte order")
            name = repr(own) if own.kind == "S" else own.name
    if name not in _BY_NAME:
        raise InvalidArgument(f"dtype {name} is not supported; the element types are {', '.join(_BY_NAME)}")
    return _BY_NAME[name]


def _learn(given: Any) -> DType:
    dtype = KNOWN[given] = dtype_of(given)
    return dtype


BUFFER = struct.Struct("PQNNI0P")
"""`fw_buffer`. Its packed bytes are passed as a `c_char_p`."""


class Memory:
    """Where the elements of an array lie. Keep it until the library has finished with them."""

    __slots__ = ("address", "dtype", "offset", "owner", "segment", "shape", "strides", "writable")

    def __init__(
        self,
        address: int,
        dtype: DType,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        writable: bool,
        owner: object,
        segment: int = 0,
        offset: int = 0,
    ) -> None:
        self.address = address
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        """In elements, or None if they lie row by row."""
        self.writable = writable
        self.owner = owner
        self.segment = segment
        """The handle of the segment that this is, or is the part of from element `offset` on, or 0."""
        self.offset = offset

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def buffer(self) -> bytes:
        """Contiguous memory as an `fw_buffer`."""
        return BUFFER.pack(self.address, self.segment, self.offset, math.prod(self.shape), self.dtype.code)


class InPool:
    """A segment or a part of one."""

    _memory: Memory


# The quickest way to an array's address. It fails unless the array is writable and contiguous.
export: Callable[[Any], Any] = (ctypes.c_char * 0).from_buffer


def memory_of(value: Any, what: str, *, writable: bool = False, strided: bool = False) -> Memory:
    """The memory of a numpy array, a buffer, a CPU tensor or a segment. Nothing is copied or cast."""
    try:
        if isinstance(value, np.ndarray):
            memory = _of_array(value)
        elif isinstance(value, InPool):
            memory = value._memory
        elif is_torch(value):
            memory = _of_tensor(value)
        else:
            memory = _of_array(_buffer_as_array(value))
    except InvalidArgument as error:
        raise InvalidArgument(f"{what}: {error}") from None
    if writable and not memory.writable:
        raise InvalidArgument(f"{what} is read-only, and must be writable")
    if memory.strides is not None and not strided:
        raise InvalidArgument(f"{what} is strided, and must be contiguous in C order")
    return memory


def _of_array(array: NDArray[Any]) -> Memory:
    dtype = KNOWN.get(array.dtype) or _learn(array.dtype)
    try:
        return Memory(ctypes.addressof(export(array)), dtype, array.shape, None, True, array)
    except (TypeError, ValueError, BufferError):
        pass
    strides = None
    if not array.flags.c_contiguous:
        if any(stride % dtype.size for stride, extent in zip(array.strides, array.shape, strict=True) if extent > 1):
            raise InvalidArgument(f"strides {array.strides} are not whole elements of {dtype.name}")
        strides = tuple(stride // dtype.size for stride in array.strides)
    return Memory(array.ctypes.data, dtype, array.shape, strides, array.flags.writeable, array)


def _buffer_as_array(value: Any) -> NDArray[Any]:
    try:
        view = memoryview(value)
    except (TypeError, ValueError) as cause:
        if hasattr(value, "__cuda_array_interface__"):
            raise InvalidArgument("it is in CUDA memory, and must be on the CPU") from None
        kind = type(value).__name__
        raise InvalidArgument(f"expected an array, a buffer, a tensor or a segment, not {kind}") from cause
    # The view keeps a bytearray from being resized, and an mmap from being closed.
    return np.asarray(view.cast("B") if view.format.lstrip("<") == "c" and view.c_contiguous else view)


def _of_tensor(tensor: Any) -> Memory:
    if not tensor.is_cpu:
        raise InvalidArgument(
            f"the tensor is on {tensor.device}, not the CPU: CUDA and other devices are not supported"
        )
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        raise InvalidArgument(f"a nested or sparse tensor ({tensor.layout}) is not supported")
    dtype = KNOWN.get(tensor.dtype) or _learn(tensor.dtype)
    if tensor.is_neg():
        raise InvalidArgument("the tensor is a lazily negated view; call resolve_neg() first")
    if tensor.storage_offset() and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise InvalidArgument("the tensor's storage has been freed")
    strides = None if tensor.is_contiguous() else tensor.stride()
    return Memory(tensor.data_ptr(), dtype, tuple(tensor.shape), strides, True, tensor)


def lasting(memory: Memory) -> object:
    """Something that keeps `memory` where it is, even if its tensor is resized or given other data."""
    owner: Any = memory.owner
    if is_torch(owner):
        # numpy() marks the storage as one that cannot be resized.
        return owner.detach().reshape(-1).view(sys.modules["torch"].uint8).numpy() if memory.count else None
    return owner


class _Exported:
    def __init__(self, memory: Memory, typestr: str, owner: object) -> None:
        data = (memory.address, not memory.writable)
        self.__array_interface__ = {"version": 3, "shape": memory.shape, "typestr": typestr, "data": data}
        self.owner = owner


def bits_view(memory: Memory, owner: object) -> NDArray[Any]:
    """Contiguous memory as unsigned integers of its elements' size, which keep `owner` alive."""
    return np.asarray(_Exported(memory, f"=u{memory.dtype.size}", owner))


def as_array(bits: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """A numpy view of `bits` as elements of `dtype`."""
    try:
        return bits.view(np.dtype(dtype.public))
    except TypeError:
        raise InvalidArgument(f"numpy has no {dtype.name}: use .tensor or .bits, or import ml_dtypes") from None


def as_tensor(bits: NDArray[Any], dtype: DType) -> Any:
    """A torch view of `bits` as elements of `dtype`."""
    import torch

    own = getattr(torch, "uint8" if dtype.name == "bytes" else dtype.name)
    return torch.from_numpy(bits.view(f"i{dtype.size}")).view(own)


def empty(shape: int | tuple[int, ...], dtype: DType, *, tensor: bool = False) -> Any:
    """A new numpy array, or a torch tensor if one is asked for or numpy lacks the type."""
    if dtype.numpy is not None and not tensor:
        return np.empty(shape, dtype.numpy)
    bits = np.empty(shape, f"u{dtype.size}")
    return as_array(bits, dtype) if "ml_dtypes" in sys.modules and not tensor else as_tensor(bits, dtype)
