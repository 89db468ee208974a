"""A communication hook that has DistributedDataParallel average its gradients with farwrite.

job = farwrite.Job.from_env()
model.register_comm_hook(job, farwrite.torch.allreduce_hook)
"""

from concurrent.futures import ThreadPoolExecutor

# DistributedDataParallel compares the hook's annotations with these very classes, so they may not be strings.
import torch
import torch.distributed

from ._collective import Group
from ._job import Job

__all__ = ["Overlapped", "allreduce_hook"]


class Overlapped:
    """A state for `allreduce_hook` that reduces on a thread of its own, while the backward pass goes on.

    It pays where a core is free for that thread. torch turns its errors into `RuntimeError`s with the same text.
    """

    def __init__(self, ranks: Job | Group) -> None:
        # A group of its own, so that the program's other collectives cannot come between its calls.
        self._group = ranks.group(range(ranks.size), tag=2**64 - 1) if isinstance(ranks, Job) else ranks
        self._thread = ThreadPoolExecutor(1, "farwrite-allreduce")

    def _average(self, gradients: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
        ended: torch.futures.Future[None] = torch.futures.Future()
        work = self._thread.submit(self._group.allreduce, gradients, "avg")

        # Only an exception raised in a callback reaches the reducer as one.
        def outcome(_: object) -> torch.Tensor:
            work.result()
            return gradients

        averaged: torch.futures.Future[torch.Tensor] = ended.then(outcome)
        work.add_done_callback(lambda _: ended.set_result(None))
        return averaged


def allreduce_hook(
    state: Job | Group | Overlapped, bucket: torch.distributed.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of CPU gradients over the ranks of `state`, which are those of the model's process group."""
    gradients = bucket.buffer()
    if isinstance(state, Overlapped):
        return state._average(gradients)
    state.allreduce(gradients, "avg")
    averaged: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    averaged.set_result(gradients)
    return averaged
