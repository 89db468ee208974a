"""Runs two builds of farwrite in turn on two pinned CPUs. Start it through benches/against."""

from __future__ import annotations

import argparse
import statistics
import sys

from compare import CASES, CPUS, UNITS, Case, bench, label

LEAST_RATIO = 0.95
SECONDS = 0.3
"""Short runs keep the two of a pair close in time, so that the host treats both alike."""


def measure(program: str, case: Case) -> float:
    return bench(program, case.op, case.transport, case.size, SECONDS)[case.figure]


def pair(old: str, new: str, case: Case, old_first: bool) -> tuple[float, float]:
    if old_first:
        return measure(old, case), measure(new, case)
    after = measure(new, case)
    return measure(old, case), after


def report(old: str, new: str, case: Case, rounds: int) -> float:
    """Prints one row, and returns how many times better the new build is."""
    pairs = [pair(old, new, case, old_first=number % 2 == 0) for number in range(rounds)]
    ratios = [before / after if case.figure == "p50_ns" else after / before for before, after in pairs]
    low, median, high = statistics.quantiles(ratios, n=4)
    kind, unit, scale = UNITS[case.figure]
    figures = [f"{statistics.median(column) / scale:.3g} {unit}" for column in zip(*pairs)]
    name = f"{case.op} {label(case.size)}, {kind}"
    cells = [case.transport, name, *figures, f"{median:.2f}", f"{low:.2f}-{high:.2f}"]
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
    ratios = [report(args.old, args.new, case, args.rounds) for case in CASES if case.transport != "verbs"]
    if min(ratios) < LEAST_RATIO:
        sys.exit("a figure is more than 5% worse")


if __name__ == "__main__":
    main()
