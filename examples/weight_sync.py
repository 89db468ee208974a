"""distilgpt2, under FSDP2 on two ranks, keeps two inference servers on its latest weights.

    python examples/weight_sync.py

One server has the whole model. It is killed after the first update, and returns at the third. The other is
tensor-parallel on two ranks. The main process starts them all, and compares their logits with the trainer's.
"""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import farwrite as fw
import farwrite.torch

MODEL = "distilbert/distilgpt2"
PROMPT = torch.tensor([[464, 19590, 389, 3194, 3892, 656, 262, 4382]])


@torch.no_grad()
def logits(model: Any) -> Any:
    return model.eval()(PROMPT).logits.numpy()


def train(main: Connection, rank: int, store: str) -> None:
    dist.init_process_group("farwrite", init_method=store, rank=rank, world_size=2)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    node = fw.Node()
    publisher = fw.Publisher(node, "policy")
    main.send(node.address)
    while version := main.recv():
        model.train()(PROMPT, labels=PROMPT).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        publisher.publish(version, model.state_dict())
        main.send(logits(model))


def empty_model() -> Any:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    model.to_empty(device="cpu").tie_weights()
    return model


def serve_whole(main: Connection, trainers: list[str]) -> None:
    model, subscriber = empty_model(), fw.Subscriber(fw.Node(), "policy", trainers)
    while True:
        version = subscriber.fetch(model.state_dict(), newer_than=subscriber.version)
        main.send((version, logits(model)))


def split_mlps(model: Any, rank: int) -> dict[str, Any]:
    """Gives this rank half the hidden units of each MLP, and returns the state dict with those as shards."""
    shards = {}
    for number, block in enumerate(model.transformer.h):
        up, down = block.mlp.c_fc, block.mlp.c_proj
        width, hidden = up.weight.shape
        up.nf = half = hidden // 2
        up.weight.data, up.bias.data = torch.empty(width, half), torch.empty(half)
        down.weight.data = torch.empty(half, width)
        mlp = f"transformer.h.{number}.mlp"
        shards[f"{mlp}.c_fc.weight"] = fw.Shard(up.weight, (0, rank * half), (width, hidden))
        shards[f"{mlp}.c_fc.bias"] = fw.Shard(up.bias, rank * half, hidden)
        shards[f"{mlp}.c_proj.weight"] = fw.Shard(down.weight, (rank * half, 0), (hidden, width))
        down.register_forward_hook(add_halves)
    return model.state_dict() | shards


def add_halves(layer: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(output)
    # Each rank has added the bias.
    return output - layer.bias


def serve_in_parallel(main: Connection, rank: int, store: str, trainers: list[str]) -> None:
    dist.init_process_group("farwrite", init_method=store, rank=rank, world_size=2)
    model, subscriber = empty_model(), fw.Subscriber(fw.Node(), "policy", trainers)
    state_dict, version = split_mlps(model, rank), torch.tensor(0)
    while True:
        # The ranks must run the same version, so the first chooses it.
        if rank == 0:
            version.fill_(subscriber.fetch(state_dict, newer_than=subscriber.version))
        dist.broadcast(version, 0)
        if rank != 0:
            subscriber.fetch(state_dict, version=int(version))
        main.send((int(version), logits(model)))


class Processes(dict[Connection, Any]):
    """The running processes, by the pipe to each."""

    def start(self, body: Callable[..., None], *arguments: Any) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        self[ours] = multiprocessing.get_context("fork").Process(target=body, args=(theirs, *arguments))
        self[ours].start()
        return ours

    def hear(self, pipe: Connection) -> Any:
        if pipe not in wait([pipe, *(process.sentinel for process in self.values())]):
            sys.exit("a process has failed")
        return pipe.recv()

    def kill(self, pipe: Connection) -> None:
        self.pop(pipe).kill()


def compare(processes: Processes, directory: str) -> None:
    trainers = [processes.start(train, rank, f"file://{directory}/trainer") for rank in (0, 1)]
    addresses = [processes.hear(trainer) for trainer in trainers]
    parallel = [processes.start(serve_in_parallel, rank, f"file://{directory}/server", addresses) for rank in (0, 1)]
    whole: Connection | None = None
    for version in (1, 2, 3, 4):
        for trainer in trainers:
            trainer.send(version)
        expected = [processes.hear(trainer) for trainer in trainers][0]
        if version in (1, 3):
            whole = processes.start(serve_whole, addresses)
        # Adding two halves rounds differently.
        servers = [("tensor-parallel", pipe, 1e-3) for pipe in parallel] + [("whole", whole, 0)] * bool(whole)
        for name, pipe, tolerance in servers:
            served, found = processes.hear(pipe)
            difference = np.abs(found - expected).max()
            if served != version or not difference <= tolerance:
                sys.exit(f"at version {version}, the {name} server has {served} and differs by {difference}")
        print(f"version {version}: the logits of {len(servers)} server ranks equal the trainer's")
        if version == 1 and whole:
            processes.kill(whole)
            whole = None


def main() -> None:
    # The same number of threads on both sides gives the same rounding.
    torch.set_num_threads(1)
    processes = Processes()
    with tempfile.TemporaryDirectory() as directory:
        try:
            compare(processes, directory)
        finally:
            for pipe in list(processes):
                processes.kill(pipe)


if __name__ == "__main__":
    main()
