"""Latency and bandwidth against size, beside UCX's. Start it through benches/sweep."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from programs import Timing, Work, bench, figure, label, ucx, ucx_settings

SIZES = [1 << power for power in range(3, 29)]
SECONDS = 0.06
COLOURS = {"write": "#0072b2", "read": "#009e73", "channel": "#d55e00"}


@dataclass(frozen=True)
class Panel:
    title: str
    transport: str
    memory: str
    ops: tuple[str, ...]


PANELS = [
    Panel("shm, pool memory", "shm", "pool", ("write", "channel")),
    Panel("shm, registered memory", "shm", "own", ("write", "read")),
    Panel("TCP", "tcp", "own", ("write", "channel")),
]


def best(timings: list[Timing]) -> Timing:
    return Timing(min(timing.alone for timing in timings), min(timing.streamed for timing in timings))


def measure(farwrite: str, peers: Path, work: Work) -> tuple[Timing, Timing]:
    """The best of a run for each of UCX's settings, and of as many of ours."""
    rounds = [(bench(farwrite, work), ucx(peers, settings, work)) for settings in ucx_settings(work.transport).values()]
    mine, theirs = (best(list(side)) for side in zip(*rounds))
    latency = f"{figure('latency', work.size, mine.alone)}, {theirs.alone / mine.alone:.2f}"
    bandwidth = f"{figure('bandwidth', work.size, mine.streamed)}, {theirs.streamed / mine.streamed:.2f}"
    print(
        f"| {work.transport} | {work.memory} | {work.op} | {label(work.size)} | {latency} | {bandwidth} |", flush=True
    )
    return mine, theirs


def draw(axes: Axes, title: str, op: str, mine: list[float], peer: list[float]) -> None:
    axes.loglog(SIZES, mine, color=COLOURS[op], label=f"farwrite {op}")
    axes.loglog(SIZES, peer, color=COLOURS[op], label=f"UCX {op}", linestyle=":")
    axes.set_xticks(SIZES[::5], [label(size) for size in SIZES[::5]])
    axes.minorticks_off()
    axes.set_title(title)
    axes.grid(color="#e4e4e4")
    axes.legend()


def main(farwrite: str, peers: str, output: str) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "farwrite"})
    page, rows = plt.subplots(len(PANELS), 2, figsize=(10, 10), layout="constrained")
    print("| Path | Memory | Operation | Size | Latency, and times better | Bandwidth, and times better |")
    print("|---" * 6 + "|")
    for panel, (latency, bandwidth) in zip(PANELS, rows):
        for op in panel.ops:
            works = (Work(panel.transport, op, size, panel.memory, SECONDS) for size in SIZES)
            both = list(zip(*(measure(farwrite, Path(peers), work) for work in works)))
            microseconds = ([timing.alone * 1e6 for timing in side] for side in both)
            rates = ([size / timing.streamed / 1e9 for size, timing in zip(SIZES, side)] for side in both)
            draw(latency, f"{panel.title}: latency, µs", op, *microseconds)
            draw(bandwidth, f"{panel.title}: bandwidth, GB/s", op, *rates)
    page.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
