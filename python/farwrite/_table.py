"""Parameter tables."""

from __future__ import annotations

import contextlib
import numbers
import threading
import weakref
from collections.abc import Iterable
from ctypes import c_size_t
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arguments import extents, seconds, strings, text, whole
from ._arrays import HasMemory, Memory, as_array, bits_view, memory_of, new_array
from ._dtypes import dtype_of, is_torch
from ._errors import Closed, InvalidArgument, OutOfMemory
from ._gpu import download, is_on_gpu, operand
from ._header import fw_buffer
from ._native import Closing, at_once, declare, output
from ._pending import Pending
from ._records import Path, path_of
from ._service import Owned

__all__ = ["ArrayTable", "KvTable"]

_array_table = declare("fw_job_array_table")
_kv_table = declare("fw_job_kv_table")
_get = declare("fw_table_get")
_get_async = declare("fw_table_get_async")
_add = declare("fw_table_add")
_add_async = declare("fw_table_add_async")
_wait = declare("fw_table_wait")
_rows = declare("fw_table_rows")
_store = declare("fw_table_store")
_load = declare("fw_table_load")
_finish = declare("fw_python_table_finish")
_shard = declare("fw_python_table_shard")
_shard_wait = declare("fw_python_shard_wait")

_NO_KEYS = np.empty(0, np.uint64)


def _options(given: dict[str, Any]) -> tuple[Any, int]:
    """Keyword arguments as `key=value` strings. None is unset."""

    def spell(key: str, value: Any) -> bytes:
        if key in ("servers", "workers"):
            value = ",".join(map(str, extents(value, f"a rank in {key}")))
        elif key == "seed":
            value = str(whole(value, key))
        elif isinstance(value, (numbers.Real, np.bool_)) or (is_torch(value) and value.numel() == 1):
            value = repr(float(value))
        return text(key, "an option") + b"=" + text(str(value), key)

    return strings(spell(key, value) for key, value in given.items() if value is not None)


def _numpy(value: Any, what: str) -> NDArray[Any]:
    if is_torch(value) and value.is_floating_point() and value.element_size() < 4:
        value = value.float()
    if is_on_gpu(value):
        return download(memory_of(value.contiguous() if is_torch(value) else value, what, on_gpu=True), what)
    is_foreign = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    if is_torch(value) or is_foreign or isinstance(value, HasMemory):
        memory = memory_of(value, what, strided=True)
        return as_array(bits_view(memory, (memory, value)), memory.dtype)
    try:
        return np.asarray(value)
    except ValueError as cause:
        raise InvalidArgument(f"{what} is not an array: {cause}") from None


def _keys(keys: Any) -> NDArray[np.uint64]:
    array = _numpy(keys, "keys")
    if array.dtype.kind in "fO" and isinstance(keys, (list, tuple)):
        # numpy rounds a list that has both small keys and keys from 2**63 up.
        exact = np.array(keys, object)
        array = np.array([whole(key, "a key") for key in exact.flat], np.uint64).reshape(exact.shape)
    if array.size and array.dtype.kind not in "iu":
        raise InvalidArgument(f"keys must be integers, not {array.dtype}")
    if array.size and array.dtype.kind == "i" and array.min() < 0:
        raise InvalidArgument(f"key {array.min()} is negative")
    return np.require(array, np.uint64, ["C", "A"])


def _buffer(memory: Memory) -> bytes:
    """An `fw_buffer` that gives even a segment by its address, which saves a copy, unless it is on a GPU."""
    if memory.device is not None:
        return memory.buffer()
    return fw_buffer.pack(memory.address, 0, 0, memory.count, memory.dtype.code, 0)


def _converted(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any] | None:
    """`array` in another type of its kind, unless an integer would wrap or a number become infinite."""
    if array.size and not np.can_cast(array.dtype, dtype, "same_kind"):
        return None
    try:
        with np.errstate(over="raise"):
            converted: NDArray[Any] = np.require(array, dtype, "C")
    except FloatingPointError:
        return None
    except MemoryError as cause:
        raise OutOfMemory(f"out of memory: {cause}") from None
    if dtype.kind == "i" and array.size and array.dtype != dtype:
        limits = np.iinfo(dtype)
        return converted if limits.min <= int(array.min()) and int(array.max()) <= limits.max else None
    return converted


class _Table(Closing):
    name: str
    """The name that it was made with."""
    dtype: np.dtype[Any]
    """The type of its values."""

    def __init__(self, handle: int, name: str, dtype: Any, width: int) -> None:
        self._handle, self._width = handle, width
        self.name = name
        self.dtype = np.dtype(dtype_of(dtype).name)
        self._shard = Owned(output(_shard, handle))

    def _read(self, keys: NDArray[np.uint64], shape: tuple[int, ...], out: Any, timeout: float | None) -> Any:
        out = new_array(shape, self.dtype) if out is None else out
        memory = operand(out, "out", writable=True)
        if memory.dtype.name != self.dtype.name:
            raise InvalidArgument(f"out holds {memory.dtype.name}, but table {self.name!r} holds {self.dtype}")
        _get(self._handle, keys.ctypes.data, keys.size, _buffer(memory), seconds(timeout))
        return out

    def _read_async(self, keys: NDArray[np.uint64], shape: tuple[int, ...], timeout: float | None) -> Pending[Any]:
        dtype = self.dtype

        def take(pending: int, limit: float) -> NDArray[Any]:
            values = new_array(shape, dtype)
            _wait(pending, _buffer(memory_of(values, "values")), limit)
            return values

        return Pending(output(_get_async, self._handle, keys.ctypes.data, keys.size, seconds(timeout)), take)

    def _write(
        self, keys: NDArray[np.uint64], gradient: Any, timeout: float | None, options: dict[str, Any], *pending: Any
    ) -> None:
        array = _numpy(gradient, "the gradient")
        converted = _converted(array, self.dtype)
        if converted is None:
            raise InvalidArgument(
                f"the gradient holds {array.dtype} values that do not fit table {self.name!r}, which holds {self.dtype}"
            )
        if keys is not _NO_KEYS and array.shape not in ((*keys.shape, self._width), keys.shape, (array.size,)):
            needed = (*keys.shape, self._width)
            raise InvalidArgument(f"wrong length: the gradients have shape {array.shape}, and the keys need {needed}")
        if "betas" in options:
            betas = _numpy(options.pop("betas"), "betas")
            if betas.shape != (2,):
                raise InvalidArgument("betas must be a pair of numbers")
            options.update(beta1=betas[0], beta2=betas[1])
        memory = (keys.ctypes.data, keys.size, _buffer(memory_of(converted, "the gradient")))
        (_add_async if pending else _add)(self._handle, *memory, *_options(options), seconds(timeout), *pending)

    def _write_async(self, *arguments: Any) -> Pending[None]:
        return Pending(output(self._write, *arguments), lambda pending, limit: _wait(pending, None, limit))

    def store(self, path: Path, timeout: float | None = None) -> None:
        """Writes the whole table, with its solver's state, to one safetensors file. One rank's call is enough.

        The file is replaced only once the new one is whole and on disk.
        """
        _store(self._handle, path_of(path), seconds(timeout))

    def load(self, path: Path, timeout: float | None = None) -> None:
        """Replaces the whole table by a checkpoint, from any number of shards. One rank's call is enough.

        A file that is cut off, damaged or of another kind of table is refused, and changes nothing.
        """
        _load(self._handle, path_of(path), seconds(timeout))

    def _leave(self, timeout: float | None = None) -> None:
        _finish(self._handle, seconds(timeout))
        self._free()

    def close(self, timeout: float | None = None) -> None:
        """Finishes this rank's calls. A server then waits until every rank has closed the table or is lost.

        If the job has been aborted, that may not have happened, and this raises `Closed`.
        """
        try:
            self._leave(timeout)
            _shard_wait(self._shard._handle, seconds(timeout))
        except Closed:
            self._free()
            self._shard._free()
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error:
            self._free()
        else:
            self.close()

    def __repr__(self) -> str:
        return f"<farwrite.{type(self).__name__} {self.name!r} of {self.dtype}>"


class ArrayTable(_Table):
    """A dense vector, sharded over ranks. A rank's calls take effect in the order in which it made them."""

    @property
    def size(self) -> int:
        """The number of values."""
        return self._width

    def get(self, out: Any = None, timeout: float | None = None) -> Any:
        """The values, in a new array or in `out`. They include this rank's adds."""
        return self._read(_NO_KEYS, (self._width,), out, timeout)

    def get_async(self, timeout: float | None = None) -> Pending[Any]:
        """Starts a `get`."""
        return self._read_async(_NO_KEYS, (self._width,), timeout)

    def add(self, gradient: Any, *, timeout: float | None = None, **options: Any) -> None:
        """Gives the solver a gradient, with options for this step, named as in `torch.optim`, such as `lr`."""
        self._write(_NO_KEYS, gradient, timeout, options)

    def add_async(self, gradient: Any, *, timeout: float | None = None, **options: Any) -> Pending[None]:
        """Starts an `add` of a copy of `gradient`. If it fails and nobody waits for it, a later call raises."""
        return self._write_async(_NO_KEYS, gradient, timeout, options)


class KvTable(_Table):
    """Rows under keys, sharded over ranks. A row is made when its key is first used, by a get or an add."""

    @property
    def value_len(self) -> int:
        """The number of values in a row."""
        return self._width

    def rows(self, timeout: float | None = None) -> int:
        """Asks the shards how many rows they hold."""
        return output(_rows, self._handle, seconds(timeout), kind=c_size_t)

    def get(self, keys: Any, out: Any = None, timeout: float | None = None) -> Any:
        """A row for each key, in a new array of shape `(*keys.shape, value_len)` or in `out`."""
        keys = _keys(keys)
        return self._read(keys, (*keys.shape, self._width), out, timeout)

    def get_async(self, keys: Any, timeout: float | None = None) -> Pending[Any]:
        """Starts a `get`."""
        keys = _keys(keys)
        return self._read_async(keys, (*keys.shape, self._width), timeout)

    def add(self, keys: Any, gradients: Any, *, timeout: float | None = None, **options: Any) -> None:
        """Gives the solver a row of gradients for each key. Those of a repeated key are summed first."""
        self._write(_keys(keys), gradients, timeout, options)

    def add_async(self, keys: Any, gradients: Any, *, timeout: float | None = None, **options: Any) -> Pending[None]:
        """Starts an `add`. See `ArrayTable.add_async`."""
        return self._write_async(_keys(keys), gradients, timeout, options)


class Tables(Closing):
    """The methods of a job that make tables."""

    @cached_property
    def _served(self) -> list[tuple[threading.Thread, weakref.ref[_Table], Owned]]:
        return []

    def _note(self, table: _Table) -> None:
        self._served[:] = [entry for entry in self._served if entry[1]() or not at_once(_shard_wait, entry[2]._handle)]
        self._served.append((threading.current_thread(), weakref.ref(table), table._shard))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        # A rank that comes to its end must not take its shards from those that are still at work. This is for tables
        # of the block's own thread: `Job.local` ends its ranks' blocks one after another, so those must not wait.
        own = [] if error else [entry for entry in self._served if entry[0] is threading.current_thread()]
        try:
            # Whoever aborted the job knows that it did not end in good order.
            with contextlib.suppress(Closed):
                for table in filter(None, [entry[1]() for entry in own]):
                    table._leave()
                for entry in own:
                    _shard_wait(entry[2]._handle, seconds(None))
        finally:
            super().__exit__(kind, error, traceback)

    def array_table(
        self,
        name: str,
        size: int,
        dtype: Any = np.float32,
        solver: str = "sum",
        mode: str = "async",
        init: str = "assign",
        *,
        seed: int = 0,
        servers: Iterable[int] | None = None,
        workers: Iterable[int] | None = None,
        timeout: float | None = None,
        **parameters: float,
    ) -> ArrayTable:
        """Makes a dense vector of `size` values. Every rank makes each table, in the same order.

        `solver` is sum, avg, sgd, momentum, adagrad or adam, and `mode` is sync or async. `init` is assign (with
        `assigned_value`), uniform (`min`, `max`) or gaussian (`mu`, `sigma`). `servers` hold the shards and `workers`
        add; both are all ranks unless given.
        """
        options = dict(parameters, solver=solver, mode=mode, init=init, seed=seed, servers=servers, workers=workers)
        arguments = (text(name, "the name"), whole(size, "size"), dtype_of(dtype).code)
        handle = output(_array_table, self._handle, *arguments, *_options(options), seconds(timeout))
        table = ArrayTable(handle, name, dtype, int(size))
        self._note(table)
        return table

    def kv_table(
        self,
        name: str,
        capacity: int,
        value_len: int,
        key_type: Any = np.uint64,
        value_type: Any = np.float32,
        solver: str = "sum",
        mode: str = "async",
        init: str = "assign",
        *,
        timeout: float | None = None,
        **options: Any,
    ) -> KvTable:
        """Makes a table of up to `capacity` rows in all, of `value_len` values each. See `array_table`."""
        options.update(solver=solver, mode=mode, init=init)
        extent = (whole(capacity, "capacity"), whole(value_len, "value_len"))
        arguments = (text(name, "the name"), *extent, dtype_of(key_type).code, dtype_of(value_type).code)
        handle = output(_kv_table, self._handle, *arguments, *_options(options), seconds(timeout))
        table = KvTable(handle, name, value_type, int(value_len))
        self._note(table)
        return table
