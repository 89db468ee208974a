"""Versioned weights: trainer ranks publish their shards, and subscribers of any sharding fetch their parts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from ctypes import POINTER, c_bool, c_size_t, c_uint64
from typing import Any

from . import _dtensor
from ._arguments import extents, seconds, sizes, strings, text, whole
from ._errors import InvalidArgument
from ._gpu import recalling
from ._header import FW_EXACTLY, FW_NEWER_THAN, FW_NEWEST
from ._named import Batch
from ._native import Closing, declare, output
from ._node import Node
from ._segment import handle_of

__all__ = ["Publisher", "Shard", "Subscriber"]

_new_publisher = declare("fw_publisher_new")
_publish = declare("fw_publisher_publish")
_new_subscriber = declare("fw_subscriber_new")
_fetch = declare("fw_subscriber_fetch")
_newest = declare("fw_subscriber_newest")
_version = declare("fw_subscriber_version")


class Shard:
    """An array as one block of a larger tensor."""

    array: Any
    """The block's elements. It may be a strided view."""
    start: tuple[int, ...]
    """The index in the whole tensor of its first element."""
    shape: tuple[int, ...]
    """The shape of the whole tensor."""

    def __init__(self, array: Any, start: Iterable[int] | int, shape: Iterable[int] | int) -> None:
        self.array, self.start, self.shape = array, extents(start, "start"), extents(shape, "shape")
        if len(self.start) != len(self.shape):
            raise InvalidArgument(f"a shard of a tensor of shape {self.shape} cannot start at {self.start}")

    def __repr__(self) -> str:
        return f"<farwrite.Shard from {self.start} of {self.shape}>"


def _shards_of(name: str, value: Any) -> Iterator[Any]:
    if _dtensor.is_dtensor(value):
        yield from (Shard(block, start, value.shape) for block, start in _dtensor.blocks_of(name, value))
    elif isinstance(value, (list, tuple)) and value and all(isinstance(shard, Shard) for shard in value):
        yield from value
    else:
        yield value


class _StateDict:
    """Keep this until the call that got its `arguments` has returned."""

    def __init__(self, state_dict: Mapping[str, Any], *, writable: bool) -> None:
        if not isinstance(state_dict, Mapping):
            raise InvalidArgument(
                f"the state dict must map names to tensors; it is of type {type(state_dict).__name__}"
            )
        keys: list[Any] = []
        values: list[Any] = []
        self._shapes: list[Any] = []
        for name, value in state_dict.items():
            text(name, "a name")
            for shard in _shards_of(name, value):
                is_shard = isinstance(shard, Shard)
                keys.append((name, shard.start) if is_shard else name)
                values.append(shard.array if is_shard else shard)
                self._shapes.append(sizes(shard.shape if is_shard else ()))
        self.batch = Batch.of(keys, values, writable=writable)
        names, records, count = self.batch.arguments
        self.arguments = names, records, (POINTER(c_size_t) * count)(*self._shapes), count


class Publisher(Closing):
    """One trainer rank's share of some named weights. Closing it withdraws its versions and frees their memory."""

    def __init__(self, node: Node, name: str, *, keep: int = 2, on_host: bool = False) -> None:
        """Keeps the last `keep` versions, from 1 to 16, each as a copy of this rank's shards.

        The copy of a GPU's tensor is on that GPU, unless `on_host` is true.
        """
        arguments = handle_of(node, "Node", "node"), text(name, "the name"), whole(keep, "keep"), bool(on_host)
        self._handle, self._name = output(_new_publisher, *arguments), name

    def publish(self, version: int, state_dict: Mapping[str, Any], timeout: float | None = None) -> None:
        """Copies this rank's shards as `version`, which must be higher than its last. It waits for no subscriber.

        A value is an array, a tensor, a DTensor, a `Shard` or a list of `Shard`s.
        """
        shards = _StateDict(state_dict, writable=False)
        _publish(self._handle, whole(version, "version"), *shards.arguments, seconds(timeout))

    def __repr__(self) -> str:
        return f"<farwrite.Publisher of {self._name!r}>"


class Subscriber(Closing):
    """Fetches whole versions of some named weights. It connects when it is used, and again after a restart."""

    def __init__(self, node: Node, name: str, addresses: Iterable[str]) -> None:
        """`addresses` has that of each publisher's node."""
        if isinstance(addresses, str) or not isinstance(addresses, Iterable):
            raise InvalidArgument(f"addresses must be a list of addresses, not {type(addresses).__name__}")
        listed = strings(text(address, "an address") for address in addresses)
        self._handle = output(_new_subscriber, handle_of(node, "Node", "node"), text(name, "the name"), *listed)
        self._name = name

    def fetch(
        self,
        state_dict: Mapping[str, Any],
        *,
        newer_than: int | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Fills the values with their parts of one version, and returns its number. They are as for `publish`.

        It waits for `version`, or else takes the highest that every publisher has once that is above `newer_than`.
        After an error, `self.version` tells whether the values are as they were.
        """
        wanted = FW_NEWEST, 0
        if version is not None and newer_than is not None:
            raise InvalidArgument("give either version or newer_than, not both")
        if version is not None:
            wanted = FW_EXACTLY, whole(version, "version")
        elif newer_than is not None and newer_than != -1:
            wanted = FW_NEWER_THAN, whole(newer_than, "newer_than")
        shards = _StateDict(state_dict, writable=True)
        with recalling(shards.batch.loans):
            fetched = output(_fetch, self._handle, *wanted, *shards.arguments, seconds(timeout))
        shards.batch.put_back()
        return fetched

    def newest(self, timeout: float | None = None) -> int | None:
        """The highest version that every publisher has now. It asks each once, and does not wait for a version."""
        return self._ask(_newest, seconds(timeout))

    @property
    def version(self) -> int | None:
        """The version that the last fetch gave. A fetch that fails after it has changed a byte makes it None."""
        return self._ask(_version)

    def _ask(self, function: Callable[..., None], *arguments: Any) -> int | None:
        exists, version = c_bool(), c_uint64()
        function(self._handle, *arguments, exists, version)
        return version.value if exists else None

    def __repr__(self) -> str:
        return f"<farwrite.Subscriber of {self._name!r}>"
