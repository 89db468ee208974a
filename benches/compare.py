"""Runs farwrite and its peers in turn on two pinned CPUs, over loopback. Start it through benches/compare."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from cases import Case, Contender, all_cases
from programs import CPUS, figure, line_time

OURS = "farwrite"
LEAST_SAMPLES = 2


@dataclass(frozen=True)
class Placements:
    """Tells whether the two CPUs share a cache. A virtual machine's host moves them about, even during a run."""

    farwrite: str
    apart_from: float

    def now(self) -> str:
        return "apart" if line_time(self.farwrite) >= self.apart_from else "together"


def sample(case: Case, rounds: int, placements: Placements | None) -> dict[str, dict[str, list[float]]]:
    """Each contender's times, by placement. A time counts if the placement was the same before and after it.

    If the CPUs have moved so often that no placement has enough, it takes more rounds.
    """
    contenders: dict[str, Contender] = {OURS: case.ours, **case.peers}
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    before = placements.now() if placements else "any"
    for done in range(3 * rounds):
        if done >= rounds and any(all(len(of[name]) >= LEAST_SAMPLES for name in contenders) for of in times.values()):
            break
        for name, measure in contenders.items():
            seconds = measure()
            after = placements.now() if placements else "any"
            if after == before:
                times[after][name].append(seconds)
            before = after
        # A peer that is far behind the best one only takes time.
        best = {name: min((min(of[name]) for of in times.values() if of[name]), default=0) for name in case.peers}
        bar = 4 * min((seconds for seconds in best.values() if seconds), default=float("inf"))
        contenders = {name: measure for name, measure in contenders.items() if best.get(name, 0) <= bar}
    return {place: {name: of[name] for name in contenders} for place, of in sorted(times.items())}


def row(case: Case, placement: str, times: dict[str, list[float]]) -> str:
    medians = {name: statistics.median(of) for name, of in times.items()}
    ours = medians.pop(OURS)
    peer = min(medians, key=lambda name: medians[name])
    ratio = medians[peer] / ours
    spread = f"{medians[peer] / max(times[OURS]):.2f}-{medians[peer] / min(times[OURS]):.2f} of {len(times[OURS])}"
    verdict = "" if case.target is None else f"{case.target:g}, {'met' if ratio >= case.target else 'missed'}"
    mine, theirs = (figure(case.figure, case.size, seconds) for seconds in (ours, medians[peer]))
    cells = [case.transport, case.name, placement, mine, peer, theirs, f"{ratio:.2f}", spread, verdict]
    return f"| {' | '.join(cells)} |"


def report(case: Case, args: argparse.Namespace) -> None:
    # The guest's CPUs are emulated, and what a line takes there says nothing of the host's.
    placements = None if args.on_rxe else Placements(args.farwrite, args.apart_from / 1e9)
    by_placement = sample(case, args.rounds, placements)
    whole = {place: times for place, times in by_placement.items() if min(map(len, times.values())) >= LEAST_SAMPLES}
    if not whole:
        print(f"| {case.transport} | {case.name} | The CPUs moved too often. Give it more rounds. |", flush=True)
    for placement, times in whole.items():
        print(row(case, placement, times), flush=True)
    for placement, times in by_placement.items() if args.all else ():
        for name, of in times.items():
            print(f"    {placement}, {name}: {', '.join(figure(case.figure, case.size, seconds) for seconds in of)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose path and measure have all these words")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--all", action="store_true", help="also print every sample of every contender")
    parser.add_argument(
        "--apart-from", type=float, default=150, help="the ns that a line takes between separate caches"
    )
    parser.add_argument("--farwrite", required=True, help="the program to measure")
    parser.add_argument("--peers", required=True, type=Path, help="where benches/peers.sh has installed them")
    parser.add_argument("--on-rxe", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()

    def is_wanted(case: Case) -> bool:
        words = f"{case.transport} {case.name} {case.figure}".lower().replace(",", "").split()
        return all(word.lower() in words for word in args.words)

    cases = list(filter(is_wanted, all_cases(args.farwrite, args.peers)))
    if len(CPUS) < 2 or args.rounds < 1 or not cases:
        parser.error("it needs two CPUs, at least one round, and words that some case has")
    if not args.on_rxe:
        print("| Path | Measure | CPUs | Ours | Best peer | Peer's | Times faster | Spread | Target |")
        print("|---" * 9 + "|", flush=True)
    for case in cases:
        if (case.transport == "verbs") == args.on_rxe:
            report(case, args)
    if not args.on_rxe and any(case.transport == "verbs" for case in cases):
        rxe = Path(__file__).parent.parent / "ci/rxe"
        subprocess.run([str(rxe), sys.executable, *sys.argv, "--on-rxe"], check=True)


if __name__ == "__main__":
    main()
