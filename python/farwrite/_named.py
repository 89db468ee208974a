"""The arguments of `push` and `pull`, laid out for the library."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping
from typing import Any

from numpy import ndarray

from ._arguments import extents, sizes, strings, text
from ._arrays import Memory, TensorCopy, export, memory_of
from ._dtypes import KNOWN, is_torch
from ._errors import InvalidArgument
from ._gpu import lend
from ._header import fw_tensor

_pack = fw_tensor.pack


class _Addresses(dict[tuple[int, ...], int]):
    """The address of a C array for each tuple of numbers. A model has many tensors and few shapes."""

    def __init__(self) -> None:
        self.arrays: list[object] = []

    def __missing__(self, values: tuple[int, ...]) -> int:
        # Strides may be negative, which a size_t holds in the same bits.
        array = sizes(values)
        self.arrays.append(array)
        address = self[values] = ctypes.addressof(array)
        return address


class Batch:
    """Keep this until the call that got its `arguments` has returned."""

    def __init__(self, tensors: Mapping[Any, Any], *, writable: bool) -> None:
        if not isinstance(tensors, Mapping):
            raise InvalidArgument(f"the tensors must be a mapping from names to arrays, not {type(tensors).__name__}")
        # A mapping may make its values as they are asked for.
        self._lay_out(list(tensors), list(tensors.values()), writable)

    @classmethod
    def of(cls, keys: list[Any], values: list[Any], *, writable: bool) -> Batch:
        """For keys that may repeat."""
        batch = cls.__new__(cls)
        batch._lay_out(keys, values, writable)
        return batch

    def _lay_out(self, names: list[Any], values: list[Any], writable: bool) -> None:
        self._addresses = addresses = _Addresses()
        self._writable = writable
        self._alive: list[Memory] = []
        self._copies: list[TensorCopy] = []
        self._arrays: list[object] = []
        records, addressof = [], ctypes.addressof
        for index, value in enumerate(values):
            if type(value) is ndarray and type(names[index]) is str:
                try:
                    shape, code = value.shape, KNOWN[value.dtype].code
                    records.append(_pack(addressof(export(value)), 0, addresses[shape], 0, 0, len(shape), code, 0))
                    self._arrays.append(value)
                    continue
                except (KeyError, TypeError, ValueError):
                    pass
            names[index], record = self._any_kind(names[index], value)
            records.append(record)
        self.arguments = strings(_encode(names))[0], b"".join(records), len(records)

    def memories(self) -> Iterator[Memory]:
        """The memory of each tensor."""
        yield from self._alive
        for array in self._arrays:
            yield memory_of(array, "a tensor")

    @property
    def loans(self) -> list[Memory]:
        return [memory for memory in self._alive if memory.is_lent]

    def put_back(self) -> None:
        """Follows a pull."""
        for copy in self._copies:
            copy.put_back()

    def _in_rows(self, value: Any, memory: Memory, what: str) -> Memory:
        """A kernel gathers short runs much faster than copies of them move."""
        if memory.strides is None or not is_torch(value):
            return memory
        if self._writable and any(step == 0 and extent > 1 for extent, step in zip(memory.shape, memory.strides)):
            raise InvalidArgument(f"{what} has a stride of 0, so its elements cannot hold different values")
        self._copies.append(TensorCopy(value))
        return self._copies[-1]._memory

    def _any_kind(self, key: Any, value: Any) -> tuple[str, bytes]:
        name, start = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
        if not isinstance(name, str):
            raise InvalidArgument(f"a key must be a name or (name, start), not {key!r}")
        what = f"the tensor for {name!r}"
        memory = memory_of(value, what, writable=self._writable, strided=True, on_gpu=True)
        if memory.device is not None and memory.owner is not None:
            memory = lend(self._in_rows(value, memory, what), what)
        self._alive.append(memory)
        addresses, ndim, at = self._addresses, len(memory.shape), 0
        if start is not None:
            start = extents(start, f"the start of the block of {name!r}")
            if len(start) != ndim:
                raise InvalidArgument(f"the block of {name!r} has shape {memory.shape}, so it cannot start at {start}")
            at = addresses[start]
        strides = 0 if memory.strides is None else addresses[memory.strides]
        # A segment that is used in place is used whole.
        segment = memory.segment if memory.owner is None or memory.is_lent else 0
        return name, _pack(memory.address, segment, addresses[memory.shape], strides, at, ndim, memory.dtype.code, 0)


def _encode(names: list[str]) -> list[bytes]:
    try:
        encoded = "\0".join(names).encode().split(b"\0")
    except UnicodeEncodeError:
        encoded = []
    return encoded if len(encoded) == len(names) else [text(name, "the name") for name in names]
