"""Checks on numbers and text, which ctypes would wrap or cut off in silence."""

from __future__ import annotations

import ctypes
import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any

from ._errors import InvalidArgument
from ._header import FW_DEFAULT_TIMEOUT


def whole(value: Any, what: str, bits: int = 64, *, signed: bool = False) -> int:
    """`value` as an integer that fits in `bits` bits."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{what} must be an integer, not {type(value).__name__}") from None
    least = -(1 << bits - 1) if signed else 0
    if not least <= number < least + (1 << bits):
        shown = number if number.bit_length() < 200 else f"a number of {number.bit_length()} bits"
        problem = "negative" if number < 0 and not signed else "too large"
        raise InvalidArgument(f"{what} is {problem}: it must be from {least} to {least + (1 << bits) - 1}, not {shown}")
    return number


def extents(values: Any, what: str) -> tuple[int, ...]:
    """A shape or an index, given as one integer or as several."""
    try:
        values = tuple(values)
    except TypeError:
        values = (values,)
    return tuple(whole(value, what) for value in values)


def sizes(values: tuple[int, ...], kind: Any = ctypes.c_size_t) -> ctypes.Array[Any]:
    """Checked numbers as a C array."""
    array: ctypes.Array[Any] = (kind * len(values))(*values)
    return array


def seconds(timeout: float | None) -> float:
    """A time-out for the library, where None is the node's own."""
    if timeout is None:
        return FW_DEFAULT_TIMEOUT
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not timeout >= 0:
        raise InvalidArgument(f"timeout must be None or a number of seconds from 0 up, not {timeout!r}")
    return float(timeout) if timeout < 1e18 else math.inf


def text(value: str, what: str) -> bytes:
    """`value` as a C string."""
    if not isinstance(value, str):
        raise InvalidArgument(f"{what} must be a str, not {type(value).__name__}")
    if "\0" in value:
        raise InvalidArgument(f"{what} {value[:80]!r} contains a NUL")
    try:
        return value.encode()
    except UnicodeEncodeError:
        raise InvalidArgument(f"{what} {value[:80]!r} cannot be encoded as UTF-8") from None


def strings(values: Iterable[bytes]) -> tuple[ctypes.Array[ctypes.c_char_p], int]:
    """C strings as an array and its length."""
    items: list[Any] = list(values)
    array = (ctypes.c_char_p * len(items))()
    array[:] = items
    return array, len(items)


def settings(given: dict[str, Any]) -> tuple[ctypes.Array[ctypes.c_char_p], int]:
    """Keyword arguments as `key=value` strings. None is unset."""
    pairs = ((key, value) for key, value in given.items() if value is not None)
    return strings(text(key, "a setting") + b"=" + _setting(key, value) for key, value in pairs)


def _setting(key: str, value: Any) -> bytes:
    if key != "secret":
        return text(str(value), key)
    # A secret is its bytes. A str that came from the environment may hold some that are not UTF-8.
    try:
        secret = bytes(value) if isinstance(value, (bytes, bytearray)) else str(value).encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InvalidArgument("secret cannot be encoded as UTF-8") from None
    if b"\0" in secret:
        raise InvalidArgument("secret contains a NUL; give random bytes as hex")
    return secret
