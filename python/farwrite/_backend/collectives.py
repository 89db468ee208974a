"""torch's collectives as steps of the library's.

Each function has the name and the arguments of torch's method, after a `Plan`. It gives the tensors of the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._arguments import sizes, whole
from .._calls import REDUCTIONS
from .._collective import BLOCKING, Group
from .._errors import Error, InvalidArgument
from .._native import declare
from .tensors import Steps, check_on_cpu, copy, nothing

_all_to_all_parts = declare("fw_python_all_to_all_parts")
_OPS = {getattr(dist.ReduceOp, name.upper()).value: code for name, code in REDUCTIONS.items()}
_SUMS = (REDUCTIONS["sum"], REDUCTIONS["avg"])

MOST_IN_PAIRS = 8
"""In a larger group a list is gathered round the ring, so that not every pair of ranks has to connect."""

Tensors = list[Any]


class Plan(Steps):
    """The steps of one call on one group."""

    __slots__ = ("_factor", "_shared_steps", "group", "limit")

    def __init__(self, group: Group, limit: float) -> None:
        Steps.__init__(self)
        self.group, self.limit = group, limit
        self._factor: Any = None
        self._shared_steps = 0
        """How many steps there are up to the last in which the other ranks take part."""

    def run(self) -> None:
        """A rank that left out a call in silence would have its next one matched with that."""
        done = 0
        try:
            for function, arguments in self._steps:
                function(*arguments)
                done += 1
        except Error:
            raise
        except Exception:
            if done < self._shared_steps:
                self.group._refuse(self.limit)
            raise
        except BaseException:
            self.group.close()
            raise
        if self._after:
            self.run_after()

    def share(self, function: Callable[..., None], *arguments: Any) -> None:
        """Adds a step in which the other ranks take part."""
        self._steps.append((function, (*arguments, self.limit)))
        self._shared_steps = len(self._steps)

    def call(self, name: str, *arguments: Any) -> None:
        self.share(BLOCKING[name], self.group._handle, *arguments)

    def exchange(self, inputs: dict[int, Any], outputs: dict[int, Any]) -> None:
        """Sends each of `inputs` to the rank that is its key, and fills `outputs` from theirs."""
        size = self.group.size
        sent = [nothing(next(iter((inputs or outputs).values())).dtype)] * size
        filled, last, buffer = sent.copy(), None, b""
        for rank, tensor in inputs.items():
            # An allgather sends every rank the same one.
            if tensor is not last:
                last, buffer = tensor, self.buffer(tensor)
            sent[rank] = buffer
        for rank, tensor in outputs.items():
            filled[rank] = self.buffer(tensor, True)
        self.share(_all_to_all_parts, self.group._handle, b"".join(sent), b"".join(filled), size)

    def by_rank(self, tensors: Tensors) -> dict[int, Any]:
        if len(tensors) != self.group.size:
            raise InvalidArgument(f"a list has {len(tensors)} tensors, and the group has {self.group.size} ranks")
        return dict(enumerate(tensors))

    def root(self, opts: Any) -> int:
        root: int = opts.rootRank
        if not 0 <= root < self.group.size:
            raise InvalidArgument(f"there is no root {root} in a group of {self.group.size}")
        return root

    def reduction(self, opts: Any, tensor: Any) -> int:
        op = opts.reduceOp.op
        code = _OPS.get(op.value)
        if code is None:
            if op.name != "PREMUL_SUM" or tensor.is_sparse:
                raise InvalidArgument(f"the farwrite back end has no {op.name} of this tensor")
            code, self._factor = REDUCTIONS["sum"], opts.reduceOp.__getstate__()[1]
        if code not in _SUMS and tensor.is_complex():
            raise InvalidArgument(f"{tensor.dtype} has no {op.name}")
        return code

    def operand(self, tensor: Any, writes: bool = False) -> bytes:
        """As `buffer`, for this rank's values in the `reduction`, which may first multiply them."""
        if self._factor is None:
            return self.buffer(tensor, writes)
        rows = self.rows(tensor, writes)
        scaled = rows if writes else torch.empty_like(rows)
        self.add(_scale, scaled, rows, self._factor)
        return self.buffer(scaled, True)


def _scale(to: Any, source: Any, factor: Any) -> None:
    copy(to, source.detach() * factor)


def _only(tensors: Tensors) -> Any:
    if len(tensors) != 1:
        raise InvalidArgument(f"this call takes one tensor or list for each rank, not {len(tensors)}")
    return tensors[0]


def _pairs(outputs: Tensors, inputs: Tensors) -> zip[tuple[Any, Any]]:
    if len(outputs) != len(inputs):
        raise InvalidArgument(f"there are {len(outputs)} outputs for {len(inputs)} inputs")
    return zip(outputs, inputs)


def barrier(plan: Plan, opts: Any) -> Tensors:
    plan.call("barrier")
    return []


def broadcast(plan: Plan, tensors: Tensors, opts: Any) -> Tensors:
    root = plan.root(opts)
    plan.call("broadcast", plan.buffer(_only(tensors), root != plan.group.rank), root)
    return tensors


def allreduce(plan: Plan, tensors: Tensors, opts: Any) -> Tensors:
    _only(tensors)
    return allreduce_coalesced(plan, tensors, opts)


def allreduce_coalesced(plan: Plan, tensors: Tensors, opts: Any) -> Tensors:
    for tensor in tensors:
        code = plan.reduction(opts, tensor)
        if not tensor.is_sparse:
            plan.call("allreduce", plan.operand(tensor, True), code)
        elif code == REDUCTIONS["sum"]:
            check_on_cpu(tensor)
            plan.share(_sum_sparse, plan.group, tensor)
        else:
            raise InvalidArgument(f"sparse tensors can only be summed, not reduced by {opts.reduceOp.op.name}")
    return tensors


def _sum_sparse(group: Group, tensor: Any, limit: float) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        own = tensor.detach().coalesce()
        indices, values = own.indices().t().contiguous(), own.values().contiguous()
        form = hash((own.sparse_dim(), *own.shape))
        counts, forms = group.allgather(torch.tensor([len(values), form], device="cpu"), timeout=limit).t().tolist()
        if len(set(forms)) > 1:
            other = group.ranks[next(place for place, theirs in enumerate(forms) if theirs != form)]
            raise InvalidArgument(f"the ranks disagree: the sparse tensor of rank {other} has another shape")

        def gathered(rows: Any) -> Any:
            elements = [count * math.prod(rows.shape[1:]) for count in counts]
            return group.allgather_uneven(rows, elements, timeout=limit).view(sum(counts), *rows.shape[1:])

        entries = gathered(indices).t(), gathered(values)
        tensor.copy_(torch.sparse_coo_tensor(*entries, own.shape, check_invariants=False, device="cpu").coalesce())


def reduce(plan: Plan, tensors: Tensors, opts: Any) -> Tensors:
    tensor, root = _only(tensors), plan.root(opts)
    code = plan.reduction(opts, tensor)
    plan.call("reduce", plan.operand(tensor, root == plan.group.rank), code, root)
    return tensors


def all_gather_single(plan: Plan, output: Any, tensor: Any, opts: Any) -> Tensors:
    plan.call("allgather", plan.buffer(tensor), plan.buffer(output, True))
    return [output]


def all_gather_single_coalesced(plan: Plan, outputs: Tensors, inputs: Tensors, opts: Any) -> Tensors:
    for output, tensor in _pairs(outputs, inputs):
        all_gather_single(plan, output, tensor, opts)
    return outputs


def allgather(plan: Plan, lists: list[Tensors], inputs: Tensors, opts: Any) -> Tensors:
    tensor, outputs = _only(inputs), plan.by_rank(_only(lists))
    if plan.group.size <= MOST_IN_PAIRS:
        plan.exchange(dict.fromkeys(outputs, tensor), outputs)
        return lists[0]
    if any(output.dtype != tensor.dtype for output in lists[0]):
        raise InvalidArgument(f"the input is {tensor.dtype}, and not all the outputs are")
    counts = [output.numel() for output in lists[0]]
    flat, parts = torch.empty(sum(counts), dtype=tensor.dtype, device="cpu"), 2 if tensor.is_complex() else 1
    places = [plan.rows(output, True) for output in lists[0]]
    plan.call("allgather_uneven", plan.buffer(tensor), plan.buffer(flat, True), sizes(tuple(n * parts for n in counts)))
    for place, part in zip(places, flat.split(counts)):
        plan.add(copy, place, part)
    return lists[0]


def allgather_coalesced(plan: Plan, lists: list[Tensors], inputs: Tensors, opts: Any) -> Tensors:
    for outputs in plan.by_rank(lists).values():
        _pairs(outputs, inputs)
    for index, tensor in enumerate(inputs):
        allgather(plan, [[outputs[index] for outputs in lists]], [tensor], opts)
    return [output for outputs in lists for output in outputs]


def gather(plan: Plan, lists: list[Tensors], inputs: Tensors, opts: Any) -> Tensors:
    root = plan.root(opts)
    outputs = plan.by_rank(_only(lists)) if root == plan.group.rank else {}
    plan.exchange({root: _only(inputs)}, outputs)
    return list(outputs.values())


def gather_single(plan: Plan, output: Any, tensor: Any, opts: Any) -> Tensors:
    root = plan.root(opts)
    plan.call("gather", plan.buffer(tensor), plan.buffer(output, True) if root == plan.group.rank else None, root)
    return [output]


def scatter(plan: Plan, outputs: Tensors, lists: list[Tensors], opts: Any) -> Tensors:
    root = plan.root(opts)
    plan.exchange(plan.by_rank(_only(lists)) if root == plan.group.rank else {}, {root: _only(outputs)})
    return outputs


def reduce_scatter_single(plan: Plan, output: Any, tensor: Any, opts: Any) -> Tensors:
    if tensor.numel() != output.numel() * plan.group.size:
        given, size = output.numel(), plan.group.size
        raise InvalidArgument(f"the input has {tensor.numel()} elements, and not {given} for each of {size} ranks")
    code = plan.reduction(opts, tensor)
    plan.call("reduce_scatter", plan.operand(tensor), plan.buffer(output, True), code)
    return [output]


def reduce_scatter_single_coalesced(plan: Plan, outputs: Tensors, inputs: Tensors, opts: Any) -> Tensors:
    for output, tensor in _pairs(outputs, inputs):
        reduce_scatter_single(plan, output, tensor, opts)
    return outputs


def reduce_scatter(plan: Plan, outputs: Tensors, lists: list[Tensors], opts: Any) -> Tensors:
    """The parts may differ in length, so each is reduced to its rank."""
    output, parts = _only(outputs), plan.by_rank(_only(lists))
    own, code = parts[plan.group.rank], plan.reduction(opts, output)
    if (own.numel(), own.dtype) != (output.numel(), output.dtype):
        raise InvalidArgument(
            f"this rank's input has {own.numel()} {own.dtype}, and its output {output.numel()} {output.dtype}"
        )
    place, parts = plan.rows(output, True), {root: plan.rows(part) for root, part in parts.items()}
    # The output may overlap an input that a later step has still to send.
    start, end = place.data_ptr(), place.data_ptr() + place.nbytes
    is_an_input = any(part.data_ptr() < end and start < part.data_ptr() + part.nbytes for part in parts.values())
    total = torch.empty_like(place) if is_an_input else place
    plan.add(copy, total, parts[plan.group.rank])
    for root, part in parts.items():
        plan.call("reduce", plan.operand(total, True) if root == plan.group.rank else plan.operand(part), code, root)
    if is_an_input:
        plan.add(copy, place, total)
    return outputs


def alltoall(plan: Plan, outputs: Tensors, inputs: Tensors, opts: Any) -> Tensors:
    plan.exchange(plan.by_rank(inputs), plan.by_rank(outputs))
    return outputs


def _counts(tensor: Any, splits: list[int], size: int) -> Any:
    """torch's splits count steps of the first axis."""
    if not len(splits):
        if not tensor.dim() or len(tensor) % size:
            raise InvalidArgument(f"a tensor of shape {tuple(tensor.shape)} does not split equally among {size} ranks")
        return None
    if len(splits) != size:
        raise InvalidArgument(f"there are {len(splits)} split sizes, and the group has {size} ranks")
    rows = [whole(split, "a split size") for split in splits]
    if tensor.shape[:1] != (sum(rows),):
        raise InvalidArgument(f"the split sizes {rows} do not add up to the first axis of shape {tuple(tensor.shape)}")
    step = math.prod(tensor.shape[1:]) * (2 if tensor.is_complex() else 1)
    return sizes(tuple([count * step for count in rows]))


def all_to_all_single(plan: Plan, output: Any, tensor: Any, expected: list[int], sent: list[int], opts: Any) -> Tensors:
    counts = _counts(tensor, sent, plan.group.size), _counts(output, expected, plan.group.size)
    plan.call("all_to_all", plan.buffer(tensor), plan.buffer(output, True), *counts)
    return [output]


BY_NAME: dict[str, Callable[..., Tensors]] = {
    function.__name__: function
    for function in (
        *(barrier, broadcast, allreduce, allreduce_coalesced, reduce, gather, gather_single, scatter, alltoall),
        *(allgather, allgather_coalesced, all_gather_single, all_gather_single_coalesced, all_to_all_single),
        *(reduce_scatter, reduce_scatter_single, reduce_scatter_single_coalesced),
    )
} | {
    # The names of other releases.
    "_allgather_base": all_gather_single,
    "_reduce_scatter_base": reduce_scatter_single,
    "allgather_into_tensor_coalesced": all_gather_single_coalesced,
    "allreduce_sparse": allreduce,
    "alltoall_base": all_to_all_single,
    "gather_into_tensor": gather_single,
    "reduce_scatter_tensor_coalesced": reduce_scatter_single_coalesced,
}
