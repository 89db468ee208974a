"""A trainer pushes distilgpt2's weights to an inference server that joins later, and times that beside Gloo.

    python examples/weight_sync.py

The server has two copies of the model in its pool. Update n goes to slot n % 2 while the server runs on the other, and
its notification makes the server switch. The server's answer tells the trainer that the old slot is free.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import farwrite as fw

MODEL = "distilbert/distilgpt2"
PROMPT = torch.tensor([[464, 19590, 389, 3194, 3892, 656, 262, 4382]])
UPDATES, TIMED_ROUNDS = 3, 5
ANSWERS, ARRIVED = 0, 0


@torch.no_grad()
def logits(model: torch.nn.Module) -> torch.Tensor:
    return model.eval()(PROMPT).logits.flatten()


def new_slot(pool: fw.Pool, slot: int) -> torch.nn.Module:
    """An empty model whose weights lie in the pool. Tied weights are one segment under two names."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL))
    segments: dict[int, fw.Segment] = {}
    weights = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        if id(weight) in segments:
            pool.register(f"{slot}/{name}", segments[id(weight)])
        else:
            segments[id(weight)] = pool.alloc(f"{slot}/{name}", weight.shape, weight.dtype)
        weights[name] = segments[id(weight)].tensor
    model.load_state_dict(weights, assign=True)
    return model


def distinct_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The state dict with tied weights once, since the server ties them too."""
    first = {weight.data_ptr(): (name, weight) for name, weight in reversed(model.state_dict().items())}
    return dict(reversed(first.values()))


def serve(address: str, store: str) -> None:
    with fw.Node(listen="127.0.0.1:0") as node:
        slots = [new_slot(node.pool, slot) for slot in (0, 1)]
        updates = node.pool.alloc("updates", 0, "uint8")
        trainer = node.connect(address)
        answers = trainer.connect_tx(ANSWERS, PROMPT.numel() * slots[0].config.vocab_size, torch.float32)
        updates.wait(ARRIVED, 1, peer=trainer)
        for update in range(1, UPDATES + 1):
            model = slots[update % 2]
            answer = logits(model)
            answers.write_remote(answer)
            # It goes on serving while the next update lands, and at least once after all of it has.
            is_stale = update == UPDATES
            while not is_stale:
                is_stale = updates.count(ARRIVED) > update or not trainer.alive
                if not torch.equal(logits(model), answer):
                    sys.exit(f"the server's logits changed while it ran on update {update}")
            updates.wait(ARRIVED, min(update + 1, UPDATES), peer=trainer)

        dist.init_process_group("gloo", init_method=store, rank=1, world_size=2)
        idle = distinct_weights(slots[(UPDATES + 1) % 2])
        for _ in range(TIMED_ROUNDS):
            for request in [dist.irecv(weight, 0) for weight in idle.values()]:
                request.wait()
            dist.barrier()
        dist.barrier()
        dist.destroy_process_group()


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    model.train()(PROMPT, labels=PROMPT).loss.backward()
    optimizer.step()


def seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def train(node: fw.Node, start_server: Callable[[], None], store: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    train_step(model, optimizer)
    start_server()
    server = node.accept()
    answers = server.connect_rx(ANSWERS, PROMPT.numel() * model.config.vocab_size, torch.float32)
    weights = distinct_weights(model)

    def push(update: int) -> None:
        server.push({f"{update % 2}/{name}": weight for name, weight in weights.items()}, notify=("updates", ARRIVED))

    for update in range(1, UPDATES + 1):
        train_step(model, optimizer)
        push(update)
        if not torch.equal(answers.read_remote(), logits(model)):
            sys.exit(f"the server's logits differ from the trainer's after update {update}")
        print(f"update {update}: the server's logits equal the trainer's")

    def send() -> None:
        for request in [dist.isend(weight, 1) for weight in weights.values()]:
            request.wait()
        dist.barrier()

    dist.init_process_group("gloo", init_method=store, rank=0, world_size=2)
    rounds = [(seconds(lambda: push(UPDATES + 1)), seconds(send)) for _ in range(TIMED_ROUNDS)]
    ours, gloo = (statistics.median(side) * 1e3 for side in zip(*rounds, strict=True))
    megabytes = sum(weight.nbytes for weight in weights.values()) / 1e6
    print(f"{megabytes:.0f} MB: farwrite over {server.transport} {ours:.0f} ms, Gloo {gloo:.0f} ms, {gloo / ours:.1f}x")
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--serve", nargs=2, metavar=("ADDRESS", "STORE"), help="be the server, as the trainer asks")
    options = parser.parse_args()
    # The same number of threads on both sides gives the same rounding.
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if options.serve:
        return serve(*options.serve)
    servers: list[subprocess.Popen[bytes]] = []
    with fw.Node(listen="127.0.0.1:0") as node, tempfile.TemporaryDirectory() as directory:
        store = f"file://{directory}/gloo"

        def start_server() -> None:
            servers.append(subprocess.Popen([sys.executable, __file__, "--serve", node.address, store]))
            # A server that fails before it connects is no lost peer, so nothing else would end the wait for it.
            threading.Thread(target=lambda: servers[0].wait() and node.abort(), daemon=True).start()

        try:
            train(node, start_server, store)
            sys.exit(servers[0].wait())
        finally:
            for server in servers:
                server.kill()


if __name__ == "__main__":
    main()
