"""Element types."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from . import _header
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

    @property
    def bits(self) -> str:
        """numpy's name for uninterpreted elements of this size."""
        return "V16" if self.size == 16 else f"u{self.size}"


def _table() -> dict[int, DType]:
    names = """bytes bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
        float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2
        complex32 complex64 complex128""".split()
    not_numpys = {"bfloat16": 2, "complex32": 4} | {name: 1 for name in names if name.startswith(("float8", "float4"))}
    table = {}
    for name in names:
        code = getattr(_header, f"FW_{name.upper()}")
        own = None if name in not_numpys else np.dtype("uint8" if name == "bytes" else name)
        table[code] = DType(code, name, not_numpys[name] if own is None else own.itemsize, own)
    return table


DTYPES = _table()
BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}
# By numpy's or torch's dtype, as they are met.
KNOWN: dict[Any, DType] = {}


def is_torch(value: Any, kind: str = "Tensor") -> bool:
    """Whether `value` is a `torch.Tensor`, or another `kind` of torch's."""
    return isinstance(value, getattr(sys.modules.get("torch"), kind, ()))


def dtype_of(given: Any) -> DType:
    """The element type that a numpy dtype, a torch dtype or a name stands for."""
    if isinstance(given, str) and (named := BY_NAME.get(given.strip().lower().removeprefix("torch."))):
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
    if name not in BY_NAME:
        raise InvalidArgument(f"dtype {name} is not supported; the element types are {', '.join(BY_NAME)}")
    return BY_NAME[name]


def learn(given: Any) -> DType:
    """As `dtype_of`, for the dtype of an array, which is remembered in `KNOWN`."""
    dtype = KNOWN[given] = dtype_of(given)
    return dtype
