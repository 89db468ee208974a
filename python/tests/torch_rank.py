"""The start and the end of a rank of the fixture `torch_ranks`."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

import farwrite.torch  # noqa: F401


def main(rank, size, store, transport, backend, body, arguments):
    os.environ.update(FARWRITE_TRANSPORT=transport, GLOO_SOCKET_IFNAME="lo")
    # The ranks share a secret through the store alone.
    os.environ.pop("FARWRITE_SECRET", None)
    torch.set_num_threads(1)
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=size, timeout=timedelta(seconds=100))
    body(rank, *arguments)
    if dist.is_initialized():
        dist.destroy_process_group()
