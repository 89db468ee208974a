"""DLPack, by which frameworks show each other their tensors. numpy knows it too, but only for its own types."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ._dtypes import DTYPES, DType
from ._errors import InvalidArgument

CPU = 1
_HOST_DEVICES = (CPU, 3, 11)
"""The CPU, and host memory that CUDA or ROCm has pinned."""
_READ_ONLY, _IS_COPIED = 1, 2
_IMMUTABLE = ("jax", "tensorflow")
"""Frameworks whose arrays may never be written, and which export them in the form that cannot say so."""
_CODES = {
    "float4_e2m1fn_x2": 17,
    "float8_e8m0fnu": 14,
    "float8_e5m2fnuz": 13,
    "float8_e5m2": 12,
    "float8_e4m3fnuz": 11,
    "float8_e4m3fn": 10,
    "bool": 6,
    "complex": 5,
    "bfloat": 4,
    "float": 2,
    "uint": 1,
    "bytes": 1,
    "int": 0,
}
"""By the start of a type's name. The first that fits holds."""


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _spelling(dtype: DType) -> tuple[int, int, int]:
    code = next(code for start, code in _CODES.items() if dtype.name.startswith(start))
    lanes = 2 if dtype.name.endswith("_x2") else 1
    return code, dtype.size * 8 // lanes, lanes


_BY_SPELLING = {_spelling(dtype): dtype for dtype in DTYPES.values() if dtype.name != "bytes"}


def _open(capsule: object) -> tuple[_Tensor, int]:
    """The tensor in a capsule, and its flags."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_of(capsule, name)), 0
    if name == b"dltensor_versioned" and (versioned := _Versioned.from_address(_pointer_of(capsule, name))).major == 1:
        return versioned.tensor, versioned.flags
    raise ValueError("its capsule has been used, or is of another version of DLPack")


class Imported(NamedTuple):
    """Another framework's tensor. Its capsule is never consumed, and so keeps the memory alive."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    writable: bool
    capsule: object


def take(value: Any) -> Imported:
    """Where the elements of an object that has `__dlpack__` lie."""
    kind = type(value)
    try:
        try:
            capsule = value.__dlpack__(max_version=(1, 1))
        except TypeError:
            # The protocol's way to learn that a producer is older than version 1.
            capsule = value.__dlpack__()
        tensor, flags = _open(capsule)
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        raise InvalidArgument(f"this {kind.__name__} cannot be used through DLPack: {cause}") from cause
    if tensor.device not in _HOST_DEVICES:
        raise InvalidArgument(f"it is on DLPack device {tensor.device}, not the CPU: CUDA and others are not supported")
    spelling = tensor.code, tensor.bits, tensor.lanes
    if spelling not in _BY_SPELLING:
        raise InvalidArgument(f"the DLPack type of code, bits and lanes {spelling} is not supported")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    writable = not flags & (_READ_ONLY | _IS_COPIED) and not kind.__module__.startswith(_IMMUTABLE)
    return Imported((tensor.data or 0) + tensor.byte_offset, _BY_SPELLING[spelling], shape, strides, writable, capsule)


def give(bits: NDArray[Any], dtype: DType, **options: Any) -> object:
    """A capsule of `bits` as elements of `dtype`. The options are those of `__dlpack__`."""
    capsule = bits.view(dtype.numpy or bits.dtype).__dlpack__(**options)
    tensor, _ = _open(capsule)
    tensor.code, tensor.bits, tensor.lanes = _spelling(dtype)
    return capsule
