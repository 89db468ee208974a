"""What benches/compare measures, and each peer's settings. A peer runs with all those that were best for some case."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from engines import Farwrite, Lists, Mooncake, Nixl, measure
from programs import KIB, MIB, TRANSFERS, Timing, Work, bench, iperf, label, mpi, perftest, ucx, ucx_settings

Program = Callable[[Work], Timing]
Contender = Callable[[], float]
"""Measures once, and gives the seconds that one operation takes."""


@dataclass(frozen=True)
class Case:
    transport: str
    name: str
    figure: str
    """One of latency, bandwidth and rate."""
    size: int
    ours: Contender
    peers: dict[str, Contender]
    target: float | None
    """How many times faster than the best peer we mean to be."""


def of_program(
    work: Work, name: str, figure: str, ours: Program, peers: Mapping[str, Program], target: float | None
) -> Case:
    def seconds(program: Program) -> float:
        return program(work).of(figure)

    contenders = {name: partial(seconds, program) for name, program in peers.items()}
    return Case(work.transport, name, figure, work.size, partial(seconds, ours), contenders, target)


def transfers(farwrite: str, peers: Path) -> Iterator[Case]:
    for work, figure, target in TRANSFERS:
        programs: dict[str, Program]
        if (work.transport, work.op, figure) == ("tcp", "write", "bandwidth"):
            work, programs = replace(work, seconds=2), {"iperf3": iperf}
        else:
            programs = {name: partial(ucx, peers, settings) for name, settings in ucx_settings(work.transport).items()}
        yield of_program(work, f"{work.op} {label(work.size)}", figure, partial(bench, farwrite), programs, target)


def allreduces(farwrite: str, peers: Path) -> Iterator[Case]:
    def open_mpi(**settings: str) -> Program:
        return partial(mpi, peers / "openmpi", {f"OMPI_MCA_{name}": value for name, value in settings.items()})

    segmented = {
        "coll_tuned_use_dynamic_rules": "1",
        "coll_tuned_allreduce_algorithm": "5",
        "coll_tuned_allreduce_algorithm_segmentsize": str(256 * KIB),
    }
    shm, tcp = {"pml": "ob1", "btl": "self,sm"}, {"pml": "ob1", "btl": "self,tcp", "btl_tcp_if_include": "lo"}
    over_tcp = ucx_settings("tcp")["UCX"] | {"UCX_TLS": "tcp,self", "MPIR_CVAR_NOLOCAL": "1"}
    programs = {
        "shm": {
            "Open MPI": open_mpi(**shm),
            "Open MPI, no CMA": open_mpi(**shm, smsc="^cma"),
            "Open MPI, segmented": open_mpi(**shm, **segmented),
            "MPICH": partial(mpi, peers / "mpich", {}),
        },
        "tcp": {
            "Open MPI": open_mpi(**tcp),
            "Open MPI, segmented": open_mpi(**tcp, **segmented),
            "MPICH": partial(mpi, peers / "mpich", over_tcp),
        },
    }
    targets = {("shm", MIB): 1.5, ("shm", 64 * MIB): 2}
    for transport in programs:
        for size, memory in [(8, "own"), (MIB, "own"), (MIB, "pool"), (64 * MIB, "own"), (64 * MIB, "pool")]:
            name = f"allreduce {label(size)}, {'a Vec' if memory == 'own' else 'a segment'}"
            work, target = Work(transport, "allreduce", size, memory, 0.3), targets.get((transport, size))
            yield of_program(work, name, "latency", partial(bench, farwrite), programs[transport], target)


def from_python() -> Iterator[Case]:
    engines: dict[str, dict[str, Nixl | Mooncake]] = {
        "shm": {name.replace("UCX", "NIXL"): Nixl(settings) for name, settings in ucx_settings("shm").items()},
        "tcp": {"NIXL": Nixl(ucx_settings("tcp")["UCX"]), "Mooncake": Mooncake()},
    }
    for transport, count, block, target in [
        ("shm", 1, 64 * MIB, 1.2),
        ("shm", 4096, 16 * KIB, 2.5),
        ("shm", 4096, 512, 10),
        ("tcp", 1, 64 * MIB, 2.1),
        ("tcp", 4096, 16 * KIB, 2.5),
        ("tcp", 4096, 512, None),
    ]:
        for op in ("write", "read"):
            lists = Lists(op, count, block)
            name = f"Python {op} {label(block)}" if count == 1 else f"Python {op} {count:,} × {label(block)}"
            peers = {peer: partial(measure, engine, lists) for peer, engine in engines[transport].items()}
            ours = partial(measure, Farwrite(transport), lists)
            case = Case(transport, name, "bandwidth", count * block, ours, peers, target)
            yield case
            if (transport, op, count) == ("shm", "write", 4096):
                ours = partial(measure, Farwrite(transport, "pool"), lists)
                yield replace(case, name=f"{name}, pool memory", ours=ours, target=None)


def on_verbs(farwrite: str) -> Iterator[Case]:
    for op, size, figure, program, count, target in [
        ("write", MIB, "bandwidth", "ib_write_bw", 100, 0.95),
        ("write", 8, "rate", "ib_write_bw", 30_000, 1.1),
        ("write", 8, "latency", "ib_write_lat", 3000, 0.9),
        ("write-notify", 8, "latency", "ib_send_lat", 3000, 0.9),
    ]:
        work, peers = Work("verbs", op, size, seconds=3), {program: partial(perftest, program, count)}
        yield of_program(work, f"{op} {label(size)}", figure, partial(bench, farwrite), peers, target)


def all_cases(farwrite: str, peers: Path) -> list[Case]:
    return [*from_python(), *allreduces(farwrite, peers), *transfers(farwrite, peers), *on_verbs(farwrite)]
