"""Where the local part of a torch DTensor lies in the whole. torch is never imported."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import Any

from ._errors import InvalidArgument

_Runs = list[range]
"""Indices along one axis of the whole, in their local order."""


def is_dtensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _chunk(runs: _Runs, count: int, index: int) -> _Runs:
    """As `torch.chunk`, whose last chunks may be short or empty."""
    length = -(-sum(map(len, runs)) // count)
    start, stop, taken = index * length, (index + 1) * length, []
    for run in runs:
        taken.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return [run for run in taken if run]


def blocks_of(name: str, value: Any) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Views that make up this rank's part, each with its start in the whole."""
    mesh, place = value.device_mesh, value.device_mesh.get_coordinate()
    if place is None:
        return
    axes: list[_Runs] = [[range(extent)] for extent in value.shape]
    for placement, count, index in zip(value.placements, mesh.shape, place):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise InvalidArgument(f"{name!r} is a DTensor that is {placement!r}; redistribute it to Shard or Replicate")
        # A strided shard takes its chunk from each of several parts, as where FSDP cuts tensor-parallel shards.
        parts = getattr(placement, "split_factor", 1)
        chunks = (_chunk(_chunk(axes[placement.dim], parts, part), count, index) for part in range(parts))
        axes[placement.dim] = [run for chunk in chunks for run in chunk]

    local = value.detach().to_local()
    local = local.wait() if hasattr(local, "trigger_wait") else local
    expected = tuple(sum(map(len, runs)) for runs in axes)
    if 0 in expected and not local.numel():
        yield local.reshape(expected), (0,) * len(expected)
        return
    if tuple(local.shape) != expected:
        raise InvalidArgument(
            f"{name!r} is a DTensor whose local shape is {tuple(local.shape)}, where its placements give {expected}; "
            "give it as a Shard"
        )
    for block in itertools.product(*(zip(runs, itertools.accumulate(map(len, runs))) for runs in axes)):
        yield local[tuple(slice(end - len(run), end) for run, end in block)], tuple(run.start for run, _ in block)
