"""Runs farwrite and its peers in turn on two pinned CPUs, over loopback. Start it through benches/compare."""

from __future__ import annotations

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

CPUS = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))[:2]]
LIMIT = 120
MIB = 1 << 20


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """Looks without connecting, since these servers take the first connection for their client."""
    tables = [Path("/proc/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()]
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def pair(server: list[str], client: list[str], env: dict[str, str] | None = None) -> str:
    """Runs a server and its client, which both take `-p PORT`, and returns what the client printed."""
    port, env = free_port(), {**os.environ, **(env or {})}
    server, client = (["taskset", "-c", cpu, *words, "-p", str(port)] for cpu, words in zip(CPUS, (server, client)))
    with subprocess.Popen(server, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + LIMIT
            while not is_listening(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"{' '.join(server)} did not start")
                time.sleep(0.05)
            return subprocess.run(client, env=env, stdout=subprocess.PIPE, text=True, check=True, timeout=LIMIT).stdout
        finally:
            process.kill()


def last_numbers(output: str) -> list[float]:
    rows = [line.replace("Final:", "").split() for line in output.splitlines()]
    return [float(cell) for cell in [row for row in rows if row and row[0].isdigit()][-1]]


def ucx(transport: str, test: str, count: int, size: int) -> dict[str, float]:
    env = {"UCX_TLS": "sm,self"} if transport == "shm" else {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    options = ["-t", test, "-s", str(size), "-n", str(count), "-w", str(count // 10), "-f"]
    row = last_numbers(pair(["ucx_perftest"], ["ucx_perftest", "127.0.0.1", *options], env))
    # The columns: iterations, three latencies in microseconds, two bandwidths in MiB/s, and two rates.
    return {"p50_ns": row[1] * 1e3, "gb_per_s": row[5] * MIB / 1e9, "msgs_per_s": row[7]}


def perftest(program: str, count: int, size: int) -> dict[str, float]:
    device = min(path.name for path in Path("/sys/class/infiniband").glob("rxe*"))
    words = [program, "-d", device, "-x", "1", "-F", "-s", str(size), "-n", str(count)]
    row = last_numbers(pair(words, [*words, "127.0.0.1"]))
    # Latency: size, iterations, least, most, median. Bandwidth: size, iterations, peak, MiB/s, millions a second.
    return {"p50_ns": row[4] * 1e3, "gb_per_s": row[3] * MIB / 1e9, "msgs_per_s": row[4] * 1e6}


def iperf(size: int) -> dict[str, float]:
    client = ["iperf3", "-c", "127.0.0.1", "-t", "1", "-l", str(size), "-J"]
    result = json.loads(pair(["iperf3", "-s", "-1", "-B", "127.0.0.1"], client))
    return {"gb_per_s": result["end"]["sum_received"]["bits_per_second"] / 8e9}


@dataclass(frozen=True)
class Case:
    transport: str
    op: str
    size: int
    figure: str
    peer: str
    run_peer: Callable[[int], dict[str, float]]
    target: float
    """How many times better than the peer we mean to be. For a latency that is its time over ours."""


def against_ucx(transport: str, op: str, size: int, figure: str, test: str, count: int, target: float) -> Case:
    return Case(transport, op, size, figure, f"UCX {test}", partial(ucx, transport, test, count), target)


def against_perftest(op: str, size: int, figure: str, program: str, count: int, target: float) -> Case:
    return Case("verbs", op, size, figure, program, partial(perftest, program, count), target)


CASES = [
    against_perftest("write", MIB, "gb_per_s", "ib_write_bw", 100, 0.95),
    against_perftest("write", 8, "msgs_per_s", "ib_write_bw", 30_000, 1.1),
    against_perftest("write", 8, "p50_ns", "ib_write_lat", 3000, 1 / 1.1),
    against_perftest("write-notify", 8, "p50_ns", "ib_send_lat", 3000, 1 / 1.1),
    against_ucx("shm", "write", 8, "p50_ns", "ucp_put_lat", 2_000_000, 1 / 1.05),
    against_ucx("shm", "write", 8, "msgs_per_s", "ucp_put_bw", 20_000_000, 1.5),
    against_ucx("shm", "write", 64 * MIB, "gb_per_s", "ucp_put_bw", 100, 1.5),
    against_ucx("shm", "channel", 8, "p50_ns", "tag_lat", 1_000_000, 1.3),
    against_ucx("shm", "channel", MIB, "gb_per_s", "tag_bw", 5000, 1.5),
    Case("tcp", "write", MIB, "gb_per_s", "iperf3", iperf, 0.9),
    against_ucx("tcp", "write", 8, "msgs_per_s", "ucp_put_bw", 100_000, 10),
    against_ucx("tcp", "channel", 8, "p50_ns", "tag_lat", 50_000, 1),
]
UNITS = {"p50_ns": ("latency", "µs", 1e3), "gb_per_s": ("bandwidth", "GB/s", 1), "msgs_per_s": ("rate", "M/s", 1e6)}


def bench(farwrite: str, op: str, transport: str, size: int, seconds: float) -> dict[str, float]:
    options = ["--transport", transport, "--size", str(size), "--pin", ",".join(CPUS), "--duration", str(seconds)]
    command = [farwrite, "bench", op, *options, "--json"]
    row = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=LIMIT).stdout)
    if not row["verified"] or row["transport"] != transport:
        sys.exit(f"not a valid result: {row}")
    return {figure: float(row[figure]) for figure in UNITS}


def ours(farwrite: str, case: Case) -> float:
    return bench(farwrite, case.op, case.transport, case.size, 3 if case.transport == "verbs" else 1)[case.figure]


def label(size: int) -> str:
    return f"{size >> 20} MiB" if size >= MIB else f"{size >> 10} KiB" if size >= 1024 else f"{size} B"


def compare(farwrite: str, case: Case, rounds: int) -> str:
    figures = [(ours(farwrite, case), case.run_peer(case.size)[case.figure]) for _ in range(rounds)]
    ratios = [theirs / mine if case.figure == "p50_ns" else mine / theirs for mine, theirs in figures]
    (kind, unit, scale), ratio = UNITS[case.figure], statistics.median(ratios)
    mine, theirs = (f"{statistics.median(column) / scale:.3g} {unit}" for column in zip(*figures))
    size = label(case.size)
    spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
    verdict = f"{case.target:.2f}, {'met' if ratio >= case.target else 'MISSED'}"
    cells = [case.transport, f"{case.op} {size}, {kind}", mine, case.peer, theirs, f"{ratio:.2f}", spread, verdict]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transports", nargs="*", help="shm, tcp or verbs (default: all three)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--farwrite", required=True, help="the program to measure")
    parser.add_argument("--on-rxe", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    transports = args.transports or ["shm", "tcp", "verbs"]
    if len(CPUS) < 2 or args.rounds < 1 or not set(transports) <= {case.transport for case in CASES}:
        parser.error("it needs two CPUs, at least one round, and transports among shm, tcp and verbs")
    if not args.on_rxe:
        print("| Path | Measure | Ours | Peer | Peer's | Times better | Spread | Target |")
        print("|---" * 8 + "|", flush=True)
    for transport in transports:
        if transport == "verbs" and not args.on_rxe:
            again = [sys.executable, __file__, "verbs", "--on-rxe", f"--rounds={args.rounds}"]
            rxe = Path(__file__).parent.parent / "ci/rxe"
            subprocess.run([str(rxe), *again, "--farwrite", args.farwrite], check=True)
            continue
        for case in CASES:
            if case.transport == transport:
                print(compare(args.farwrite, case, args.rounds), flush=True)


if __name__ == "__main__":
    main()
