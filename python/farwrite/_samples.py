"""Sample files, and batches from them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping
from ctypes import c_size_t, c_uint32, c_uint64
from typing import Any

import numpy as np

from ._arguments import seconds, sizes, strings, text, whole
from ._arrays import Memory, contiguous, empty, memory_of
from ._dtypes import DTYPES, DType, dtype_of
from ._errors import Closed, InvalidArgument
from ._header import fw_sample_tensor
from ._native import Closing, Handle, declare, output, take_strings
from ._records import CHUNK_SIZE, Path, Writer, paths_of

_create = declare("fw_sample_writer_create")
_write = declare("fw_sample_writer_write_sample")
_flush = declare("fw_sample_writer_flush")
_parse = declare("fw_sample_parse")
_open = declare("fw_feeder_open")
_next = declare("fw_feeder_next")
_describe = declare("fw_batch_describe")
_tensor = declare("fw_batch_get_tensor")
_ragged = declare("fw_batch_ragged")


def _copy_of(tensor: fw_sample_tensor) -> Any:
    result = empty(tuple(tensor.shape[: tensor.ndim]), DTYPES[tensor.dtype])
    if tensor.size:
        ctypes.memmove(memory_of(result, "the result").address, tensor.data, tensor.size)
    return result


def _numbers_as(dtype: DType, value: Any, name: str) -> Any:
    """Python's numbers have no type of their own, so they take the header's, if they are values of it."""
    try:
        given = np.asarray(value)
        with np.errstate(invalid="raise", over="raise"):
            array = np.asarray(value, dtype.public)
        is_exact = array.dtype.kind not in "iub" or np.array_equal(array, given)
        if given.dtype.kind in "iubf" and is_exact:
            return array
    except (TypeError, ValueError, ArithmeticError):
        pass
    raise InvalidArgument(f"{name!r} is not an array of {dtype.name}, nor numbers that fit one")


def _memory(name: str, value: Any, dtype: DType | None) -> Memory:
    if isinstance(value, (np.ndarray, np.generic)):
        value = np.asarray(value, order="C")
    elif isinstance(value, (int, float, list, tuple)):
        # The library refuses a name that is not in the header.
        value = b"" if dtype is None else _numbers_as(dtype, value, name)
    memory = memory_of(contiguous(value, repr(name)), repr(name))
    if memory.dtype.name == "bytes" and not memory.segment and dtype is not None and dtype.name in ("int8", "uint8"):
        memory.dtype = dtype
    return memory


class SampleWriter(Writer):
    """Writes samples of named tensors. All have the header's names and types, and their shapes may differ."""

    _flush = _flush

    def __init__(
        self,
        path: Path,
        header: Mapping[str, Any] | None = None,
        *,
        compressor: str | None = None,
        chunk_size: int = CHUNK_SIZE,
    ) -> None:
        """`header` maps names to types. Without it, the file is created by `write_header`."""
        super().__init__(path, compressor, chunk_size)
        self._types: dict[str, DType] = {}
        if header is not None:
            self.write_header([name for name, _ in _items(header, "header")], header.values())

    def write_header(self, names: Iterable[str], types: Iterable[Any]) -> None:
        """Creates the file, or empties it, and writes the header."""
        if self._freed:
            raise Closed("this sample writer is closed")
        if self._handle:
            raise InvalidArgument("the header has been written already")
        if isinstance(names, str) or isinstance(types, str):
            raise InvalidArgument("names and types must be lists")
        names, dtypes = list(names), [dtype_of(given) for given in types]
        if len(names) != len(dtypes):
            raise InvalidArgument(f"there are {len(names)} names and {len(dtypes)} types")
        encoded, count = strings(text(name, "a name") for name in names)
        codes = sizes(tuple(dtype.code for dtype in dtypes), c_uint32)
        self._handle = output(_create, self._path, encoded, codes, count, *self._options)
        self._types = dict(zip(names, dtypes, strict=True))

    def write_sample(self, sample: Mapping[str, Any]) -> None:
        """Adds a sample. A value is an array, buffer or CPU tensor of the header's type, or Python's numbers."""
        if not self._handle:
            raise InvalidArgument("call write_header before write_sample")
        memories = [_memory(name, value, self._types.get(name)) for name, value in _items(sample, "a sample")]
        names, count = strings(text(name, "a name") for name in sample)
        tensors = [
            fw_sample_tensor(
                each.address, each.count * each.dtype.size, sizes(each.shape), len(each.shape), each.dtype.code
            )
            for each in memories
        ]
        _write(self._handle, names, (fw_sample_tensor * count)(*tensors), count)

    def close(self) -> None:
        """Writes what is left, and raises if that fails. Closing twice does nothing."""
        super().close()
        self._freed = True


def _items(mapping: Mapping[str, Any], what: str) -> Iterable[tuple[str, Any]]:
    if not isinstance(mapping, Mapping):
        raise InvalidArgument(f"{what} must be a dict, not {type(mapping).__name__}")
    return mapping.items()


class Batch(Handle):
    """Consecutive samples of one epoch. `len` is their number.

    Tensors come as new numpy arrays. A type that numpy lacks comes as ml_dtypes' if that is imported, else as torch's.
    """

    epoch: int
    """The epoch that it belongs to, from 0."""
    names: list[str]
    """The names of its tensors."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        size, epoch = c_size_t(), c_uint64()
        self.names = take_strings(output(_describe, handle, size, epoch))
        self._size, self.epoch = size.value, epoch.value

    def __len__(self) -> int:
        return self._size

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def keys(self) -> list[str]:
        """The names, so that `dict(batch)` and `model(**batch)` work."""
        return list(self.names)

    def get_tensor(self, name: str) -> Any:
        """The samples' tensors of this name, stacked along a new first dimension. Their shapes must be equal."""
        tensor = fw_sample_tensor()
        _tensor(self._handle, text(name, "the name"), tensor)
        return _copy_of(tensor)

    __getitem__ = get_tensor

    def ragged(self, name: str) -> list[Any]:
        """Each sample's tensor of this name, whatever their shapes."""
        tensors = (fw_sample_tensor * self._size)()
        _ragged(self._handle, text(name, "the name"), tensors, self._size)
        return [_copy_of(tensor) for tensor in tensors]


def parse_sample(record: Any) -> dict[str, Any]:
    """The tensors in one record of a sample file, such as a `MasterClient` gives."""
    memory = memory_of(record, "the record")
    batch = Batch(output(_parse, memory.address, memory.count * memory.dtype.size))
    try:
        return {name: batch.ragged(name)[0] for name in batch.names}
    finally:
        # Python ignores a KeyboardInterrupt that is raised in `__del__`.
        batch._free()


class Feeder(Closing):
    """Iterates over the batches of sample files, in order, and reads ahead on background threads."""

    def __init__(
        self,
        files: Path | Iterable[Path],
        batch_size: int,
        epochs: int = 1,
        *,
        drop_last: bool = False,
        threads: int = 2,
        read_ahead: int = 4,
        timeout: float | None = None,
    ) -> None:
        """`files` are paths or globs. An epoch's last batch may be short, unless `drop_last` leaves that one out."""
        self._timeout = seconds(timeout)
        plan = whole(batch_size, "batch_size"), whole(epochs, "epochs"), bool(drop_last)
        self._handle = output(
            _open, *paths_of(files), *plan, whole(threads, "threads"), whole(read_ahead, "read_ahead")
        )

    def __iter__(self) -> Feeder:
        return self

    def __next__(self) -> Batch:
        handle = output(_next, self._handle, self._timeout)
        if not handle:
            raise StopIteration
        return Batch(handle)
