"""farwrite in PyTorch. Importing this registers the back end:

torch.distributed.init_process_group("farwrite")

Beside another back end, a communication hook has DistributedDataParallel average its gradients with farwrite:

job = farwrite.Job.from_env()
model.register_comm_hook(job, farwrite.torch.allreduce_hook)
"""

import gc
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

# DistributedDataParallel compares the hook's annotations with these very classes, so they may not be strings.
import torch
import torch.distributed
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from . import _backend, _threads
from ._collective import Group
from ._errors import InvalidArgument, PeerLost
from ._job import Job

__all__ = ["Overlapped", "allreduce_hook"]

_backend.register()


def _run_tasks(tasks: "_threads.Mailbox[Callable[[], None] | None]") -> None:
    while task := tasks.get():
        task()
        del task


def _stop(tasks: "_threads.Mailbox[Callable[[], None] | None]", thread: _threads.Thread, process: int) -> None:
    tasks.put(None)
    if process == os.getpid():
        thread.join()


class _LostInBackward(PeerLost, RuntimeError):
    """It is a RuntimeError too, as is whatever else the reducer reports of a hook's future."""


def _raise_loss(ended: torch.futures.Future[Any]) -> None:
    try:
        ended.wait()
    except PeerLost as loss:
        error = _LostInBackward(*loss.args)
        error.peer_id, error.rank = loss.peer_id, loss.rank
        raise error from None
    except Exception:
        # The reducer reports it.
        return


class Overlapped:
    """A state for `allreduce_hook` that reduces on a thread of its own, while the backward pass goes on.

    It pays where a core is free for that thread. torch turns its errors into `RuntimeError`s with the same text.
    """

    def __init__(self, ranks: Job | Group) -> None:
        # A group of its own, so that the program's other collectives cannot come between its calls.
        self._group = ranks.group(range(ranks.size), tag=2**64 - 1) if isinstance(ranks, Job) else ranks
        self._tasks: _threads.Mailbox[Callable[[], None] | None] = _threads.Mailbox()
        thread = _threads.Thread("farwrite-allreduce", partial(_run_tasks, self._tasks))
        weakref.finalize(self, _stop, self._tasks, thread, os.getpid())

    def _start(self, average: Callable[[Group], torch.Tensor]) -> torch.futures.Future[torch.Tensor]:
        ended: torch.futures.Future[Any] = torch.futures.Future()
        group = self._group

        def task() -> None:
            try:
                result = average(group)
            except Exception as error:
                ended.set_exception(error)
            else:
                ended.set_result(result)

        self._tasks.put(task)
        # The reducer keeps only an exception's text. This runs before it, at the end of a backward pass.
        if not _has_run_out_of_inputs():
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(partial(_raise_loss, ended))
        # Only an exception raised in a callback reaches the reducer as one.
        averaged: torch.futures.Future[torch.Tensor] = ended.then(lambda done: done.wait())
        return averaged


class _Model:
    """What the hook knows of the model that calls it. torch shows it only a bucket."""

    def __init__(self, model: Any) -> None:
        self.reference = weakref.ref(model)
        self.ranks = sorted(torch.distributed.get_process_group_ranks(model.process_group))
        self.is_checked = False

    def check(self, among: Job | Group) -> None:
        """Fails unless the ranks of `among` are the processes of the model's group."""
        found = sorted(among.allgather(np.array(torch.distributed.get_rank(), np.int64)).tolist())
        if found != self.ranks:
            raise InvalidArgument(
                f"the hook would average over torch's ranks {found}, but the model's process group has {self.ranks}. "
                "If the ranks were not started by a launcher, give Job.from_env() their rank, size and rendezvous. "
                "For a subgroup, give the hook job.group(ranks)."
            )
        self.is_checked = True

    def divides_by_ranks_at_work(self) -> bool:
        """Whether it is under `join(divide_by_initial_world_size=False)`."""
        model = self.reference()
        return bool(model and model._join_config.enable and not model._divide_by_initial_world_size)


_models: weakref.WeakKeyDictionary[object, dict[int, _Model]] = weakref.WeakKeyDictionary()
"""By the hook's state, and by the id of each parameter."""


def _model_of(state: object, bucket: torch.distributed.GradBucket) -> _Model:
    known, parameter = _models.setdefault(state, {}), bucket.parameters()[0]
    found = known.get(id(parameter))
    if found is not None and found.reference() is not None:
        return found
    model = _find_model(state, parameter)
    known.update(dict.fromkeys(map(id, model.parameters()), _Model(model)))
    return known[id(parameter)]


def _find_model(state: object, parameter: torch.Tensor) -> Any:
    def search() -> list[Any]:
        models = [thing for thing in gc.get_objects() if issubclass(type(thing), DistributedDataParallel)]
        return [model for model in models if any(own is parameter for own in model.parameters())]

    models = search()
    if not models and gc.get_freeze_count():
        gc.unfreeze()
        models = search()
        gc.freeze()
    if not models:
        raise InvalidArgument("the hook cannot find the DistributedDataParallel that it serves, to check its ranks")
    # A module may have another wrapper, with another hook or none.
    return max(models, key=lambda model: sum(1 + (own is state) for _, own in getattr(model, "_comm_hooks", ())))


def _has_run_out_of_inputs() -> bool:
    """Whether the hook is called only to match the other ranks' calls."""
    return any(frame.f_code is Join.__exit__.__code__ for frame, _ in traceback.walk_stack(sys._getframe()))


def _average(model: _Model, gradients: torch.Tensor, is_at_work: bool | None, among: Job | Group) -> torch.Tensor:
    if not model.is_checked:
        model.check(among)
    among.allreduce(gradients, "avg")
    if is_at_work is not None:
        at_work = np.array([is_at_work], np.int64)
        among.allreduce(at_work)
        gradients *= among.size / max(1, int(at_work[0]))
    return gradients


def allreduce_hook(
    state: Job | Group | Overlapped, bucket: torch.distributed.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of CPU gradients over the ranks of `state`. They must be those of the model's process group."""
    if not bucket.buffer().is_cpu:
        raise InvalidArgument(f"the gradients are on {bucket.buffer().device}, and this hook is for the CPU; use NCCL")
    model = _model_of(state, bucket)
    is_at_work = not _has_run_out_of_inputs() if model.divides_by_ranks_at_work() else None
    average = partial(_average, model, bucket.buffer(), is_at_work)
    if isinstance(state, Overlapped):
        return state._start(average)
    averaged: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    averaged.set_result(average(state))
    return averaged
