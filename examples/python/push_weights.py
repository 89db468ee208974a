"""Rank 0 trains, and pushes its weights by name into arrays that the other ranks already have.

farwrite run -n 3 -- python examples/python/push_weights.py
"""

import numpy as np

import farwrite as fw

STEPS = 3
weights = {"fc1.weight": np.zeros((256, 128), np.float32), "fc1.bias": np.zeros(256, np.float32)}

with fw.Job.from_env() as job:
    for name, array in weights.items():
        job.pool.register(name, array)
    version = job.pool.alloc("version", 0, "uint8")

    for step in range(1, STEPS + 1):
        # The names are published, and nobody is still using the last step's weights.
        job.barrier()
        if job.rank == 0:
            for array in weights.values():
                array += 1
            for rank in range(1, job.size):
                job.peer(rank).push(weights, notify=("version", 0))
        else:
            version.wait(0, count=step, peer=job.peer(0))
            assert all((array == step).all() for array in weights.values())
            print(f"rank {job.rank} has the weights of step {step}")
    job.barrier()
