"""Each rank writes into the next rank's memory.

farwrite run -n 2 -- python examples/python/first_write.py
"""

import numpy as np

import farwrite as fw

with fw.Job.from_env() as job:
    inbox = job.pool.alloc("inbox", 4, np.float32)

    peer = job.peer((job.rank + 1) % job.size)
    peer.queue().write(np.full(4, job.rank, np.float32), peer.segment("inbox"), notify=0)

    inbox.wait(0)
    print(f"rank {job.rank} got {inbox.array} over {peer.transport}")
    assert (inbox.array == (job.rank - 1) % job.size).all()
    job.barrier()
