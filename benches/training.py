"""The torch.distributed back end beside Gloo, and a fetch of weights beside a raw read. benches/training runs it.

The two sides of each row take turns in the same processes. A ratio is the median of the rounds' ratios.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import farwrite as fw
import farwrite.torch

MODEL = "distilbert/distilgpt2"
SIZES = {"8 B": 8, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "64 MiB": 64 << 20}
Work = Callable[[], object]
Case = tuple[Work, Callable[[], bool]]
"""A call, and whether its result is right."""


def seconds(work: Work, times: int) -> float:
    """The mean time of a call at the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(times):
        work()
    elapsed = torch.tensor((time.perf_counter() - start) / times, dtype=torch.double)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return float(elapsed)


def compare(title: str, ours: Work, theirs: Work, rounds: int) -> None:
    counts = [max(1, int(0.04 / min(seconds(work, 1) for _ in range(2)))) for work in (ours, theirs)]
    times = [(seconds(ours, counts[0]), seconds(theirs, counts[1])) for _ in range(rounds)]
    ratios = sorted(other / own for own, other in times)
    own, other = (statistics.median(side) * 1e6 for side in zip(*times))
    if dist.get_rank() == 0:
        spread = f"{ratios[0]:.2f}-{ratios[-1]:.2f}"
        print(f"| {title} | {own:,.1f} | {other:,.1f} | {statistics.median(ratios):.2f} | {spread} |", flush=True)


def collectives(group: Any, size: int) -> dict[str, Callable[[], Case]]:
    """`size` is the bytes of a rank's longer buffer. A part has at least one element."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    part = max(1, size // 4 // ranks)
    ramp = torch.arange(part * ranks, dtype=torch.float32) % 251
    own, parts = slice(rank * part, (rank + 1) * part), list(ramp.chunk(ranks))

    def fills(
        expected: torch.Tensor, call: Callable[[torch.Tensor, list[torch.Tensor]], object], at: bool = True
    ) -> Case:
        out = torch.zeros_like(expected)
        places = list(out.chunk(ranks))
        return lambda: call(out, places), lambda: not at or torch.equal(out, expected)

    def in_place(call: Callable[[torch.Tensor], object], expected: torch.Tensor, at: bool = True) -> Case:
        values = ramp + rank
        return lambda: call(values), lambda: not at or torch.equal(values, expected)

    def pass_on(out: torch.Tensor, _: object) -> None:
        ends = dist.irecv(out, (rank - 1) % ranks, group), dist.isend(ramp, (rank + 1) % ranks, group)
        for end in ends:
            end.wait()

    total, mine, is_root = ramp * ranks + sum(range(ranks)), ramp[own], rank == 0
    return {
        "all_reduce": lambda: in_place(lambda values: dist.all_reduce(values, group=group), total),
        "reduce": lambda: in_place(lambda values: dist.reduce(values, 0, group=group), total, is_root),
        "broadcast": lambda: in_place(lambda values: dist.broadcast(values, 0, group), ramp),
        "all_gather_single": lambda: fills(ramp, lambda out, _: dist.all_gather_single(out, mine, group)),
        "all_gather": lambda: fills(ramp, lambda _, places: dist.all_gather(places, mine, group)),
        "reduce_scatter_single": lambda: fills(
            mine * ranks, lambda out, _: dist.reduce_scatter_single(out, ramp, group=group)
        ),
        "reduce_scatter": lambda: fills(mine * ranks, lambda out, _: dist.reduce_scatter(out, parts, group=group)),
        "all_to_all_single": lambda: fills(
            mine.repeat(ranks), lambda out, _: dist.all_to_all_single(out, ramp, group=group)
        ),
        "gather": lambda: fills(
            ramp, lambda _, places: dist.gather(mine, places if is_root else None, 0, group), is_root
        ),
        "scatter": lambda: fills(mine, lambda out, _: dist.scatter(out, parts if is_root else None, 0, group)),
        "isend and irecv": lambda: fills(ramp, pass_on),
    }


def checked(title: str, case: Case) -> Work:
    work, is_right = case
    work()
    if not is_right():
        sys.exit(f"{title} gave a wrong result")
    return work


def time_collectives(gloo: Any, rounds: int) -> None:
    compare("barrier", dist.barrier, lambda: dist.barrier(gloo), rounds)
    for label, size in SIZES.items():
        ours, theirs = collectives(dist.group.WORLD, size), collectives(gloo, size)
        for name in ours:
            compare(f"{name}, {label}", checked(name, ours[name]()), checked(name, theirs[name]()), rounds)


def time_fsdp(gloo: Any, rounds: int) -> None:
    tokens = torch.randint(50_000, (1, 64), generator=torch.Generator().manual_seed(dist.get_rank()))
    losses: list[list[float]] = []

    def trainer(group: Any) -> Work:
        model, mesh = AutoModelForCausalLM.from_pretrained(MODEL).eval(), DeviceMesh.from_group(group, "cpu")
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        losses.append(own := [])

        def step() -> None:
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            own.append(loss.item())

        return step

    compare("FSDP2 step of distilgpt2, 64 tokens a rank", trainer(dist.group.WORLD), trainer(gloo), rounds)
    if not torch.allclose(*map(torch.tensor, losses), rtol=1e-4):
        sys.exit(f"the losses differ: {losses}")


def time_weights(gloo: Any, rounds: int) -> None:
    """Rank 0 fetches into its own tensors, from every rank's node or from the last one's."""
    rank, ranks, node = dist.get_rank(), dist.get_world_size(), fw.Node()
    whole = {name: weight.detach() for name, weight in AutoModelForCausalLM.from_pretrained(MODEL).named_parameters()}
    flat, addresses = torch.cat([weight.flatten() for weight in whole.values()]), [None] * ranks
    node.pool.alloc("raw", len(flat), torch.float32).tensor.copy_(flat)
    dist.all_gather_object(addresses, node.address)
    publishers = {name: fw.Publisher(node, name, keep=1) for name in ("whole", "rows", "columns")}
    publishers["whole"].publish(1, whole if rank == ranks - 1 else {})
    for name, axis in (("rows", 0), ("columns", -1)):
        shards = {}
        for key, weight in whole.items():
            start = [0] * weight.dim()
            start[axis] = rank * -(-weight.shape[axis] // ranks)
            shards[key] = fw.Shard(weight.chunk(ranks, axis)[rank], start, weight.shape)
        publishers[name].publish(1, shards)

    server, raw, found = (
        fw.Node(),
        torch.zeros_like(flat),
        {key: torch.zeros_like(weight) for key, weight in whole.items()},
    )
    peer = server.connect(addresses[-1])
    queue, remote = peer.queue(), peer.segment("raw")
    for name in publishers:
        subscriber = fw.Subscriber(server, name, addresses[-1:] if name == "whole" else addresses)
        title = f"fetch of {flat.nbytes / 1e6:.0f} MB published as {name}, beside a raw read"
        for weight in found.values():
            weight.zero_()
        compare(title, lambda own=subscriber: rank or own.fetch(found), lambda: rank or queue.read(remote, raw), rounds)
        if rank == 0 and not (torch.equal(raw, flat) and all(torch.equal(found[key], whole[key]) for key in whole)):
            sys.exit(f"the weights that were published as {name} differ")
    dist.barrier()


PARTS = {"collectives": time_collectives, "fsdp": time_fsdp, "weights": time_weights}


def run(rank: int, store: str, options: argparse.Namespace) -> None:
    dist.init_process_group("farwrite", init_method=store, rank=rank, world_size=options.ranks)
    gloo = dist.new_group(backend="gloo")
    for part in options.parts or PARTS:
        PARTS[part](gloo, options.rounds)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", default="shm", choices=["shm", "tcp"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("parts", nargs="*", choices=list(PARTS))
    options = parser.parse_args()
    os.environ.update(FARWRITE_TRANSPORT=options.transport, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    print(f"{options.ranks} ranks over {options.transport}, PyTorch {torch.__version__}")
    print("| Work | Ours, µs | Peer's, µs | Times faster | Spread |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        fork, store = multiprocessing.get_context("fork"), f"file://{directory}/store"
        ranks = [fork.Process(target=run, args=(rank, store, options)) for rank in range(options.ranks)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    main()
