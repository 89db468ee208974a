"""The shared library: finding it, declaring its functions, and owning its handles."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable
from ctypes import c_size_t, c_uint64, c_void_p
from typing import Any, NoReturn, TypeVar

from . import _errors as errors
from . import _header as header

_EXCEPTIONS: dict[int, type[errors.Error]] = {
    header.FW_TIMEOUT: errors.Timeout,
    header.FW_PEER_LOST: errors.PeerLost,
    header.FW_CLOSED: errors.Closed,
    header.FW_ACCESS_DENIED: errors.AccessDenied,
    header.FW_INVALID_ARGUMENT: errors.InvalidArgument,
    header.FW_EXHAUSTED: errors.Exhausted,
    header.FW_UNAVAILABLE: errors.Unavailable,
    header.FW_PROTOCOL: errors.ProtocolError,
    header.FW_CORRUPT: errors.Corrupt,
    header.FW_HANDLER: errors.HandlerError,
}

_PATH = os.path.abspath(
    os.environ.get("FARWRITE_LIBRARY", "").strip() or os.path.join(os.path.dirname(__file__), "libfarwrite.so")
)


def library_path() -> str:
    """The shared library in use."""
    return _PATH


def _typed(source: ctypes.CDLL, name: str) -> Any:
    found = source[name]
    found.restype, found.argtypes = header.FUNCTIONS[name]
    return found


try:
    library = ctypes.CDLL(_PATH)
    # Called with the GIL held, after which ctypes raises the exception that it has put back.
    _raise_interruption = _typed(ctypes.PyDLL(_PATH), "fw_python_raise")
except (OSError, AttributeError) as cause:
    raise ImportError(
        f"cannot load farwrite's library: {cause}. Install the package with pip, "
        "or set FARWRITE_LIBRARY to a libfarwrite.so that was built with the ffi feature."
    ) from None


def declare_plain(name: str) -> Any:
    """A function of the library, with the header's types, whose result is returned as it is."""
    return _typed(library, name)


_last_message = declare_plain("fw_last_error")
_last_details = declare_plain("fw_last_error_details")
_last_is_released = declare_plain("fw_last_error_is_released")


def fail(status: int) -> NoReturn:
    """Raises what a status other than 0 stands for."""
    if status == header.FW_INTERRUPTED:
        _raise_interruption()
    # With no local name for it, the exception is in no cycle with its traceback.
    raise _last_error(status)


def _last_error(status: int) -> errors.Error:
    peer_id, rank, number = c_uint64(), ctypes.c_int64(), ctypes.c_int32()
    _last_details(peer_id, rank, number)
    kind = errors.Released if _last_is_released() else _EXCEPTIONS.get(status, errors.Error)
    error = kind(_last_message().decode(errors="replace"))
    if isinstance(error, errors.PeerLost):
        error.peer_id, error.rank = peer_id.value or None, None if rank.value < 0 else rank.value
    if number.value:
        error.__cause__ = OSError(number.value, os.strerror(number.value))
    return error


def declare(name: str) -> Callable[..., None]:
    """A function of the library that returns a status, as one that raises.

    ctypes wraps a number that does not fit its type, so a user's numbers go through `whole` first.
    """
    unchecked = declare_plain(name)

    def call(*arguments: Any) -> None:
        status = unchecked(*arguments)
        if status:
            fail(status)

    return call


def output(function: Callable[..., None], *arguments: Any, kind: Any = c_uint64) -> int:
    """Calls a function whose last parameter receives a handle or a number, and returns that."""
    result = kind()
    function(*arguments, result)
    return int(result.value)


def at_once(function: Callable[..., None], *arguments: Any) -> bool:
    """Whether a function whose last parameter is a time-out succeeds without waiting."""
    try:
        function(*arguments, 0.0)
    except errors.Timeout:
        return False
    return True


_free = declare("fw_free")
_blob_view = declare("fw_blob_view")


def copy_bytes(blob: int) -> bytes:
    """The bytes of a blob."""
    data, size = c_void_p(), c_size_t()
    _blob_view(blob, data, size)
    try:
        return bytes((ctypes.c_char * size.value).from_address(data.value or 0))
    except MemoryError:
        raise errors.OutOfMemory(f"cannot allocate {size.value} bytes: out of memory") from None


def take_bytes(blob: int) -> bytes:
    """The bytes of a blob, which is freed."""
    try:
        return copy_bytes(blob)
    finally:
        _free(blob)


def take_strings(blob: int) -> list[str]:
    """The strings that a blob lists. It is freed."""
    return take_bytes(blob).decode().split("\0")[:-1]


class Handle:
    """Owns a handle of the library, and frees it when it is collected."""

    _handle = 0
    _freed = False

    def _free(self, free: Callable[..., None] = _free) -> None:
        # The number stays, so that the library can say what was closed. `free` is bound for use at interpreter exit.
        if self._handle and not self._freed:
            self._freed = True
            free(self._handle)

    def __del__(self) -> None:
        self._free()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a farwrite {type(self).__name__} cannot be pickled or copied")


class Receipt(Handle):
    """Receives a handle and owns it from that instant, so a signal handler that raises after the call loses nothing."""

    def __init__(self) -> None:
        self.place = c_uint64()

    def free(self) -> None:
        """Frees what it has received."""
        self._handle = self.place.value
        self._free()

    __del__ = free


_C = TypeVar("_C", bound="Closing")


class Closing(Handle):
    """A handle that a `with` block closes."""

    def close(self) -> None:
        """Closes it. Calls that are waiting on it in other threads raise `Closed`. Closing twice does nothing."""
        self._free()

    def __enter__(self: _C) -> _C:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # A failure to close would hide the exception that is on its way.
        with contextlib.suppress(errors.Error) if error else contextlib.nullcontext():
            self.close()
