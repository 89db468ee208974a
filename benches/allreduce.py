#!/usr/bin/env python3
"""Runs `farwrite bench allreduce` and Open MPI in turn, and prints how many times faster farwrite is.

Needs Open MPI (`ci/tools/setup mpi`). Both sides sum float32 in place on this machine, and check their results.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MPI_TRANSPORTS = {"shm": "self,vader", "tcp": "self,tcp"}


def median_times(command: list[str], environment: dict[str, str]) -> dict[int, float]:
    """Each size's median time in nanoseconds, from a command that prints a JSON object a line."""
    ended = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True, timeout=600)
    rows = [json.loads(line) for line in ended.stdout.splitlines()]
    if not all(row["verified"] for row in rows):
        raise SystemExit(f"{command[0]} computed a wrong sum")
    return {row["bytes"]: row["p50_ns"] for row in rows}


def compare(farwrite: str, mpi_program: str, transport: str, options: argparse.Namespace) -> None:
    ranks = str(options.ranks)
    ours = [farwrite, "bench", "allreduce", "--json", "-n", ranks, "--transport", transport, "--size", options.size]
    settings = {"pml": "ob1", "btl": MPI_TRANSPORTS[transport], "btl_tcp_if_include": "lo", "oob_tcp_if_include": "lo"}
    mpi = {f"OMPI_MCA_{name}": value for name, value in settings.items()}
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", ranks, mpi_program]
    rounds = []
    for _ in range(options.rounds):
        times = median_times([*ours, "--duration", options.duration], {})
        rounds.append((times, median_times([*mpirun, *map(str, times)], mpi)))
    for size in rounds[0][0]:
        our_us, their_us = (statistics.median(sides[side][size] for sides in rounds) / 1e3 for side in (0, 1))
        ratios = [theirs[size] / ours[size] for ours, theirs in rounds]
        spread = f"{statistics.median(ratios):6.2f}  {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{transport:9} {size:10} {our_us:12.2f} {their_us:12.2f} {spread}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--farwrite", help="the command to measure (default: a release build of this checkout)")
    parser.add_argument("--transport", choices=MPI_TRANSPORTS, action="append", help="default: both")
    parser.add_argument("--size", default="8,1M,64M", help="bytes, as for farwrite bench")
    parser.add_argument("--duration", default="0.5", help="seconds for each size, as for farwrite bench")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if not options.farwrite:
        subprocess.run(["cargo", "build", "--quiet", "--release", "--bin", "farwrite"], cwd=ROOT, check=True)
    farwrite = options.farwrite or str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/farwrite")
    with tempfile.TemporaryDirectory() as directory:
        program = f"{directory}/mpi_allreduce"
        subprocess.run(["mpicc", "-O2", "-o", program, ROOT / "benches/mpi_allreduce.c"], check=True)
        print("transport      bytes  farwrite µs  Open MPI µs  ratio  spread")
        for transport in options.transport or MPI_TRANSPORTS:
            compare(farwrite, program, transport, options)


if __name__ == "__main__":
    main()
