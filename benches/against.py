"""Runs two builds of farwrite in turn on two pinned CPUs. Start it through benches/against."""

from __future__ import annotations

import argparse
import statistics
import sys
from dataclasses import replace

from programs import CPUS, TRANSFERS, Work, bench, figure, label

LEAST_RATIO = 0.95
SECONDS = 0.3
"""Short runs keep the two of a pair close in time, so that the host treats both alike."""


def pair(old: str, new: str, work: Work, kind: str, old_first: bool) -> tuple[float, float]:
    order = (old, new) if old_first else (new, old)
    first, second = (bench(program, replace(work, seconds=SECONDS)).of(kind) for program in order)
    return (first, second) if old_first else (second, first)


def report(old: str, new: str, work: Work, kind: str, rounds: int) -> float:
    """Prints one row, and returns how many times better the new build is."""
    pairs = [pair(old, new, work, kind, old_first=number % 2 == 0) for number in range(rounds)]
    low, median, high = statistics.quantiles([before / after for before, after in pairs], n=4)
    figures = [figure(kind, work.size, statistics.median(column)) for column in zip(*pairs)]
    name = f"{work.op} {label(work.size)}, {kind}"
    cells = [work.transport, name, *figures, f"{median:.2f}", f"{low:.2f}-{high:.2f}"]
    print(f"| {' | '.join(cells)} |", flush=True)
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--old", required=True, help="the earlier program")
    parser.add_argument("--new", required=True, help="the program to judge")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    if len(CPUS) < 2 or args.rounds < 2:
        parser.error("it needs two CPUs and at least two rounds")
    print("| Path | Measure | Old | New | Times better | Quartiles |")
    print("|---" * 6 + "|", flush=True)
    ratios = [report(args.old, args.new, work, kind, args.rounds) for work, kind, _ in TRANSFERS]
    if min(ratios) < LEAST_RATIO:
        sys.exit("a figure is more than 5% worse")


if __name__ == "__main__":
    main()
