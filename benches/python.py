"""What Python adds to a write, between two processes.

farwrite run -n 2 --transport shm -- python benches/python.py [--farwrite PATH]

The Rust figures come from `farwrite bench write`, which rank 0 runs between Python's rounds.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import time
from collections.abc import Callable

import numpy as np

import farwrite as fw

SIZES = (1 << 20, 16 << 20)
TENSORS = 10_000
ROUNDS = 5


def median_seconds(work: Callable[[], object], times: int) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    work()
    return statistics.median(once() for _ in range(times))


def seconds_per_write(queue: fw.Queue, source: object, remote: fw.RemoteSegment, count: int) -> float:
    def stream() -> None:
        for _ in range(count):
            queue.write(source, remote)
        queue.flush()

    return median_seconds(stream, 9) / count


def rust_gb_per_s(command: str, transport: str, size: int) -> float:
    outside_the_job = {name: value for name, value in os.environ.items() if not name.startswith("FARWRITE_")}
    line = [command, "bench", "write", "--transport", transport, "--size", str(size), "--duration", "0.3", "--json"]
    row = json.loads(subprocess.run(line, env=outside_the_job, check=True, capture_output=True).stdout)
    assert row["verified"]
    return float(row["gb_per_s"])


def seconds_to_interrupt(segment: fw.Segment, delay: float) -> float:
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    sent = time.perf_counter() + delay
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        segment.wait(0)
    except KeyboardInterrupt:
        return time.perf_counter() - sent
    raise AssertionError("the wait was not interrupted")


def measure(job: fw.Job, command: str, tensors: dict[str, np.ndarray]) -> None:
    peer, random = job.peer(1), np.random.default_rng(0)
    queue = peer.queue()

    def verify(name: str, sent: np.ndarray) -> None:
        arrived = np.empty_like(sent)
        peer.pull({name: arrived})
        assert np.array_equal(arrived, sent), name

    for size in (8, *SIZES):
        source, remote = job.pool.find(str(size)), peer.segment(str(size))
        assert source is not None
        source.array[:] = random.integers(1, 256, size)
        if size == 8:
            for kind, small in (("an array", ~source.array), ("a segment", source)):
                print(f"8-byte write from {kind}: {seconds_per_write(queue, small, remote, 20_000) * 1e6:.2f} us")
                verify("8", small.array if small is source else small)
            continue
        python, rust = [], []
        for _ in range(ROUNDS):
            python.append(size / seconds_per_write(queue, source, remote, (256 << 20) // size) / 1e9)
            rust.append(rust_gb_per_s(command, peer.transport, size))
        verify(str(size), source.array)
        ours, theirs = statistics.median(python), statistics.median(rust)
        print(f"{size >> 20} MiB writes: Python {ours:.2f} GB/s, Rust {theirs:.2f} GB/s, ratio {ours / theirs:.2f}")

    print(f"push of {TENSORS:,} tensors of 256 bytes: {median_seconds(lambda: peer.push(tensors), 15) * 1e3:.1f} ms")
    for name, tensor in tensors.items():
        verify(name, tensor)

    never = job.pool.alloc("never", 0, np.uint8)
    slowest = max(seconds_to_interrupt(never, step * 0.007) for step in range(1, 21))
    print(f"from a signal to KeyboardInterrupt, the slowest of 20: {slowest * 1e3:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--farwrite", default="farwrite", help="the command that gives the Rust figures")
    command = parser.parse_args().farwrite
    tensors = {f"layers.{index}.weight": np.full((8, 8), index + 1, np.float32) for index in range(TENSORS)}
    with fw.Job.from_env() as job:
        if job.size != 2:
            parser.error("run it with `farwrite run -n 2`")
        for size in (8, *SIZES):
            job.pool.alloc(str(size), size, np.uint8)
        for name, tensor in tensors.items():
            job.pool.alloc(name, tensor.shape, tensor.dtype)
        job.barrier()
        if job.rank == 0:
            measure(job, command, tensors)
        job.barrier()


if __name__ == "__main__":
    main()
