"""PaddlePaddle's RecordIO files."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import os
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from ctypes import c_char_p
from typing import Any, TypeAlias

from . import _events
from ._arguments import strings, text, whole
from ._arrays import memory_of
from ._errors import InvalidArgument
from ._native import Closing, Receipt, copy_bytes, declare, output

_create = declare("fw_record_writer_create")
_write = declare("fw_record_writer_write")
_flush = declare("fw_record_writer_flush")
_open = declare("fw_record_reader_open")
_read = declare("fw_record_reader_read")

Path: TypeAlias = "str | bytes | os.PathLike[str] | os.PathLike[bytes]"
CHUNK_SIZE = 1 << 20


def path_of(path: Path) -> bytes:
    """A path as a C string."""
    try:
        encoded = os.fsencode(path)
    except (TypeError, UnicodeEncodeError) as cause:
        raise InvalidArgument(f"not a path: {cause}") from None
    if b"\0" in encoded:
        raise InvalidArgument(f"the path {path!r} contains a NUL")
    return encoded


def paths_of(files: Path | Iterable[Path]) -> tuple[ctypes.Array[c_char_p], int]:
    """One path or several, as a C array and its length."""
    if isinstance(files, (str, bytes, os.PathLike)) or not isinstance(files, Iterable):
        files = [files]
    return strings(map(path_of, files))


def split(run: bytes) -> list[bytes]:
    """The records of a run, in which each follows its length."""
    records = []
    position, size, length_at = 0, len(run), struct.Struct("<I").unpack_from
    while position < size:
        start = position + 4
        position = start + length_at(run, position)[0]
        records.append(run[start:position])
    return records


class Writer(Closing):
    """What the writers of records and of samples share."""

    _flush: Callable[..., None]

    def __init__(self, path: Path, compressor: str | None, chunk_size: int) -> None:
        _events.start(None)
        self._path, self._process = path_of(path), os.getpid()
        self._options = text(compressor or "none", "compressor"), whole(chunk_size, "chunk_size")

    def flush(self) -> None:
        """Ends the chunk, so that a reader sees everything so far."""
        if self._handle:
            type(self)._flush(self._handle)

    def close(self) -> None:
        """Writes what is left, and raises if that fails. Closing twice does nothing."""
        try:
            if not self._freed and self._process == os.getpid():
                self.flush()
        finally:
            super().close()


class RecordWriter(Writer):
    """Writes a RecordIO file."""

    _flush = _flush

    def __init__(self, path: Path, *, compressor: str | None = None, chunk_size: int = CHUNK_SIZE) -> None:
        """Creates the file, or empties it. `compressor` is "none", "snappy" or "gzip"."""
        super().__init__(path, compressor, chunk_size)
        self._handle = output(_create, self._path, *self._options)

    def write(self, record: Any) -> None:
        """Adds a record: `bytes`, or the bytes of any contiguous buffer."""
        if isinstance(record, bytes):
            _write(self._handle, record, len(record))
        else:
            memory = memory_of(record, "the record")
            _write(self._handle, memory.address, memory.count * memory.dtype.size)


class RecordReader(Closing):
    """Iterates over the records of a RecordIO file, as `bytes`. Damage raises with the file and the offset."""

    def __init__(self, path: Path, *, chunk_limit: int = 256 << 20) -> None:
        self._handle = output(_open, path_of(path), whole(chunk_limit, "chunk_limit"))
        self._run: Iterator[bytes] = iter(())
        self._chunk, self._refilling, self._process = Receipt(), threading.RLock(), os.getpid()

    def __iter__(self) -> RecordReader:
        return self

    def __next__(self) -> bytes:
        for record in self._run:
            return record
        # In a forked child the lock may be held by a thread that no longer exists. The library refuses the read.
        with self._refilling if self._process == os.getpid() else contextlib.nullcontext():
            for record in self._run:
                return record
            # A local name keeps the bytes alive through a close on another thread.
            chunk = self._chunk
            if not chunk.place.value:
                _read(self._handle, chunk.place)
            records, fresh = iter(split(copy_bytes(chunk.place.value))), Receipt()
            is_over = not operator.length_hint(records)
            # No signal handler runs between plain assignments.
            self._run, self._chunk = records, fresh
            chunk.free()
        if is_over:
            raise StopIteration
        return next(self)

    def close(self) -> None:
        """Closes the file."""
        self._run, self._chunk = iter(()), Receipt()
        super().close()
