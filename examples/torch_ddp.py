"""Trains one model under DistributedDataParallel with Gloo and with farwrite, and compares weights and step times.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/torch_ddp.py
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import farwrite as fw
from farwrite.torch import Overlapped, allreduce_hook


def new_model(width: int) -> DistributedDataParallel:
    torch.manual_seed(0)
    hidden = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    return DistributedDataParallel(nn.Sequential(*hidden, nn.Linear(width, 10)), gradient_as_bucket_view=True)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: torch.Tensor) -> float:
    """Returns the seconds that it took."""
    dist.barrier()
    start = time.perf_counter()
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(1)).backward()
    optimizer.step()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=40)
    options = parser.parse_args()

    dist.init_process_group("gloo")
    with fw.Job.from_env() as job:
        models = {name: new_model(options.width) for name in ("Gloo", "farwrite", "farwrite, overlapped")}
        models["farwrite"].register_comm_hook(job, allreduce_hook)
        models["farwrite, overlapped"].register_comm_hook(Overlapped(job), allreduce_hook)

        optimizers = {name: torch.optim.SGD(model.parameters(), lr=0.05) for name, model in models.items()}
        times: dict[str, list[float]] = {name: [] for name in models}
        torch.manual_seed(1 + job.rank)
        for _ in range(options.steps):
            inputs = torch.randn(16, options.width)
            for name, model in models.items():
                times[name].append(train_step(model, optimizers[name], inputs))

        # Two ranks' sum has one order only. With more, Gloo's additions are rounded in another order than ours.
        tolerance = 0.0 if job.size <= 2 else 1e-5
        weights = {name: nn.utils.parameters_to_vector(model.parameters()).detach() for name, model in models.items()}
        for name, own in weights.items():
            torch.testing.assert_close(own, weights["Gloo"], rtol=0, atol=tolerance)
            if job.rank == 0:
                print(f"{name}: {statistics.median(times[name]) * 1e3:.2f} ms a step")
        if job.rank == 0:
            megabytes, transport = weights["Gloo"].nbytes / 1e6, job.peer(job.size - 1).transport
            print(f"the same weights as Gloo on {job.size} ranks ({megabytes:.1f} MB, over {transport})")
        job.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
