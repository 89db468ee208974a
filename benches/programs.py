"""Runs `farwrite bench` and the peers that are programs, on two pinned CPUs, and gives what each measured."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

CPUS = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))[:2]]
LIMIT = 120
KIB, MIB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Work:
    transport: str
    op: str
    size: int
    memory: str = "pool"
    seconds: float = 0.5


@dataclass(frozen=True)
class Timing:
    """Seconds for one operation: the median of those that are waited for, and the mean in a stream."""

    alone: float
    streamed: float

    def of(self, kind: str) -> float:
        return self.alone if kind == "latency" else self.streamed


def label(size: int) -> str:
    return f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB" if size >= KIB else f"{size} B"


def figure(kind: str, size: int, seconds: float) -> str:
    if kind == "latency":
        return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"
    return f"{size / seconds / 1e9:.3g} GB/s" if kind == "bandwidth" else f"{1e-6 / seconds:.3g} M/s"


TRANSFERS = [
    (Work("shm", "write", 8), "latency", 0.95),
    (Work("shm", "write", 8), "rate", 1.5),
    (Work("shm", "write", 64 * MIB), "bandwidth", 1.5),
    (Work("shm", "channel", 8), "latency", 1.3),
    (Work("shm", "channel", MIB), "bandwidth", 1.5),
    (Work("tcp", "write", 8), "rate", 10),
    (Work("tcp", "write", MIB), "bandwidth", 0.9),
    (Work("tcp", "channel", 8), "latency", 1),
    (Work("tcp", "channel", 256 * KIB), "bandwidth", 1),
    (Work("tcp", "channel", MIB), "bandwidth", 1),
    (Work("tcp", "channel", 64 * MIB), "bandwidth", 1),
]
"""Each with the figure that counts, and how many times faster than its peer we mean to be."""


def checked(command: list[str], env: dict[str, str] | None = None) -> Timing:
    """Runs a program whose last line is a row of `farwrite bench --json`."""
    ended = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=LIMIT)
    if ended.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{ended.stderr}")
    row = json.loads(ended.stdout.splitlines()[-1])
    if not row["verified"]:
        sys.exit(f"wrong data from {' '.join(command)}")
    return Timing(row["p50_ns"] / 1e9, 1 / row["msgs_per_s"])


def bench(farwrite: str, work: Work) -> Timing:
    options = ["--transport", work.transport, "--size", str(work.size), "--duration", str(work.seconds)]
    # Commits from before GPU memory have no such option.
    memory = [] if work.memory == "pool" else ["--memory", work.memory]
    return checked([farwrite, "bench", work.op, *options, *memory, "--pin", ",".join(CPUS), "--json"])


def line_time(farwrite: str) -> float:
    """The seconds that a cache line takes to pass between the two CPUs."""
    return bench(farwrite, Work("shm", "write", 8, seconds=0.01)).alone


def ucx_settings(transport: str) -> dict[str, dict[str, str]]:
    if transport == "shm":
        # With segments of 64 KiB, a large write fails its check.
        return {"UCX": {"UCX_TLS": "sm,self"}, "UCX, no CMA": {"UCX_TLS": "posix,self", "UCX_MM_SEG_SIZE": "32k"}}
    # With its own choices, UCX moves a large message over TCP at a quarter of the speed.
    tuned = {"UCX_TLS": "tcp", "UCX_TCP_TX_SEG_SIZE": "1m", "UCX_TCP_RX_SEG_SIZE": "1m"}
    return {"UCX": tuned, "UCX, eager": tuned | {"UCX_RNDV_THRESH": "inf"}}


def ucx(peers: Path, settings: dict[str, str], work: Work) -> Timing:
    program = str(peers / "openmpi/bin/ucx_pair")
    command = [program, work.op, work.memory, str(work.size), str(work.seconds), *CPUS]
    return checked(command, {"UCX_NET_DEVICES": "lo", "UCX_LOG_LEVEL": "error", **settings})


def mpi(prefix: Path, settings: dict[str, str], work: Work) -> Timing:
    rank = [str(prefix / "bin/mpi_allreduce"), str(work.size), str(work.seconds)]
    first, second = (["-n", "1", "taskset", "-c", cpu, *rank] for cpu in CPUS)
    # Left to itself, glibc maps and unmaps the scratch memory of each large call, which is most of that call's time.
    keeps_memory = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    env = {"UCX_NET_DEVICES": "lo", "UCX_LOG_LEVEL": "error", **keeps_memory, **as_root, **settings}
    return checked([str(prefix / "bin/mpirun"), "--bind-to", "none", *first, ":", *second], env)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """Looks without connecting, since these servers take the first connection for their client."""
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()]
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def pair(server: list[str], client: list[str]) -> str:
    """Runs a server and its client, which both take `-p PORT`, and returns what the client printed."""
    port = free_port()
    server, client = (["taskset", "-c", cpu, *words, "-p", str(port)] for cpu, words in zip(CPUS, (server, client)))
    with subprocess.Popen(server, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + LIMIT
            while not is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{' '.join(server)} did not start")
                time.sleep(0.05)
            return subprocess.run(client, stdout=subprocess.PIPE, text=True, check=True, timeout=LIMIT).stdout
        finally:
            process.kill()


def perftest(program: str, count: int, work: Work) -> Timing:
    device = min(path.name for path in Path("/sys/class/infiniband").glob("rxe*"))
    words = [program, "-d", device, "-x", "1", "-F", "-s", str(work.size), "-n", str(count)]
    rows = [line.split() for line in pair(words, [*words, "127.0.0.1"]).splitlines()]
    row = [row for row in rows if row and row[0].isdigit()][-1]
    # Latency: size, iterations, least, most, median. Bandwidth: size, iterations, peak, MiB/s, millions a second.
    seconds = float(row[4]) / 1e6 if program.endswith("_lat") else 1e-6 / float(row[4])
    return Timing(seconds, seconds)


def iperf(work: Work) -> Timing:
    client = ["iperf3", "-c", "127.0.0.1", "-t", "1", "-l", str(work.size), "-J"]
    result = json.loads(pair(["iperf3", "-s", "-1", "-B", "127.0.0.1"], client))
    seconds = 8 * work.size / result["end"]["sum_received"]["bits_per_second"]
    return Timing(seconds, seconds)
