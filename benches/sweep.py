"""Latency and bandwidth against size, beside UCX's. Start it through benches/sweep."""

from __future__ import annotations

import statistics
import sys
from dataclasses import dataclass

import matplotlib.pyplot as plt
from compare import MIB, bench, label, ucx
from matplotlib.axes import Axes

SIZES = [1 << power for power in range(3, 29)]
ROUNDS = 3


@dataclass(frozen=True)
class Line:
    transport: str
    op: str
    peer: str
    """The name of UCX's tests, less `_lat` and `_bw`."""
    colour: str


LINES = [
    Line(transport, op, peer, colour)
    for transport in ("shm", "tcp")
    for op, peer, colour in (("write", "ucp_put", "#0072b2"), ("channel", "tag", "#d55e00"))
]


@dataclass(frozen=True)
class Point:
    microseconds: float
    gb_per_s: float


def ours(farwrite: str, line: Line, size: int) -> Point:
    row = bench(farwrite, line.op, line.transport, size, 0.2)
    return Point(row["p50_ns"] / 1e3, row["gb_per_s"])


def theirs(line: Line, size: int) -> Point:
    most, budget = (200_000, 1024 * MIB) if line.transport == "shm" else (5000, 256 * MIB)
    count = max(10, min(most, budget // size))
    latency = ucx(line.transport, f"{line.peer}_lat", max(10, count // 2), size)["p50_ns"] / 1e3
    return Point(latency, ucx(line.transport, f"{line.peer}_bw", count, size)["gb_per_s"])


def median(points: list[Point]) -> Point:
    return Point(statistics.median(p.microseconds for p in points), statistics.median(p.gb_per_s for p in points))


def measure(farwrite: str, line: Line, size: int) -> tuple[Point, Point]:
    mine, peer = median([ours(farwrite, line, size) for _ in range(ROUNDS)]), theirs(line, size)
    latency = f"{mine.microseconds:.3g} µs, {peer.microseconds / mine.microseconds:.2f}"
    bandwidth = f"{mine.gb_per_s:.3g} GB/s, {mine.gb_per_s / peer.gb_per_s:.2f}"
    print(f"| {line.transport} | {line.op} | {label(size)} | {latency} | {bandwidth} |", flush=True)
    return mine, peer


def draw(axes: Axes, title: str, line: Line, mine: list[float], peer: list[float]) -> None:
    axes.loglog(SIZES, mine, color=line.colour, label=f"farwrite {line.op}")
    axes.loglog(SIZES, peer, color=line.colour, label=f"UCX {line.peer}", linestyle=":")
    axes.set_xticks(SIZES[::5], [label(size) for size in SIZES[::5]])
    axes.minorticks_off()
    axes.set_title(f"{line.transport}: {title}")
    axes.grid(color="#e4e4e4")
    axes.legend()


def main(farwrite: str, output: str) -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "farwrite"})
    figure, rows = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
    print("| Path | Operation | Size | Latency, and times better | Bandwidth, and times better |\n" + "|---" * 5 + "|")
    for line in LINES:
        both = list(zip(*(measure(farwrite, line, size) for size in SIZES)))
        latency, bandwidth = rows[int(line.transport == "tcp")]
        draw(latency, "latency, µs", line, *([point.microseconds for point in side] for side in both))
        draw(bandwidth, "bandwidth, GB/s", line, *([point.gb_per_s for point in side] for side in both))
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
