"""What serving costs from Python, between two processes. Start it through benches/serving.

Each figure is the median of rounds that alternate with those of its peers, and every byte that moves is checked.
"""

import argparse
import asyncio
import platform
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from multiprocessing.connection import Connection

import numpy as np
from two_processes import CPUS, between

import farwrite as fw

FENCES = 3000
TRIPS = 5000
PEERS, WAITS, IDLE_SECONDS = 64, 1000, 3


def alternate(rounds: int, contenders: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            figures[name].append(measure())
    return figures


def summary(values: list[float], scale: float = 1, digits: int = 1) -> str:
    median, least, most = (f"{pick(values) * scale:,.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median} ({least} to {most})"


def ratios(above: list[float], below: list[float]) -> str:
    return summary([first / second for first, second in zip(above, below)], digits=2)


def lend(writer: Connection) -> float:
    """For each request: an alias, the writer's look-up and write, and a release that is waited for."""
    with fw.Node(transport="shm") as node:
        cache = node.pool.alloc("kv", FENCES, np.int64)
        writer.send(node.address)
        node.accept()
        start = time.perf_counter()
        for request in range(FENCES):
            alias = node.pool.alias(f"request {request}", cache)
            alias.wait(0)
            node.pool.release(alias.name).wait()
        seconds = time.perf_counter() - start
        assert np.array_equal(cache.array, np.arange(FENCES) + 1)
        writer.send("done")
        return FENCES / seconds


def borrow(owner: Connection) -> None:
    with fw.Node(transport="shm") as node:
        peer = node.connect(owner.recv())
        queue, word = peer.queue(), np.zeros(1, np.int64)
        for request in range(FENCES):
            word[0] = request + 1
            queue.write(word, peer.segment(f"request {request}"), request, notify=0)
        owner.recv()


def fences(rounds: int) -> None:
    rates = [between(borrow, lend) for _ in range(rounds)]
    print(f"alias, look-up, write and release over shm, one at a time: {summary(rates, digits=0)} a second")


async def seconds_per_trip(trip: Callable[[bytes], Awaitable[bytes]]) -> float:
    times = []
    for number in range(TRIPS):
        word = number.to_bytes(8, "little")
        start = time.perf_counter()
        answer = await trip(word)
        times.append(time.perf_counter() - start)
        assert answer == word
    return statistics.median(times)


async def echo_stream(client: Connection) -> None:
    accepted: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = asyncio.Queue()
    server = await asyncio.start_server(lambda *ends: accepted.put_nowait(ends), "127.0.0.1", 0)
    client.send(server.sockets[0].getsockname())
    reader, writer = await accepted.get()
    for _ in range(TRIPS):
        writer.write(await reader.readexactly(8))
        await writer.drain()
    writer.close()


async def ask_stream(server: Connection) -> float:
    reader, writer = await asyncio.open_connection(*server.recv())

    async def trip(word: bytes) -> bytes:
        writer.write(word)
        await writer.drain()
        return await reader.readexactly(8)

    return await seconds_per_trip(trip)


async def echo_channel(client: Connection) -> None:
    async with fw.Node(transport="tcp") as node:
        client.send(node.address)
        peer, word = await node.accept_async(), np.zeros(8, np.uint8)
        rx, tx = peer.connect_rx(0, 8, np.uint8), await peer.connect_tx_async(0, 8, np.uint8)
        for _ in range(TRIPS):
            await tx.write_remote_async(await rx.read_remote_async(word))


async def ask_channel(server: Connection) -> float:
    async with fw.Node(transport="tcp") as node:
        peer, answer = await node.connect_async(server.recv()), np.zeros(8, np.uint8)
        rx, tx = peer.connect_rx(0, 8, np.uint8), await peer.connect_tx_async(0, 8, np.uint8)

        async def trip(word: bytes) -> bytes:
            await tx.write_remote_async(word)
            await rx.read_remote_async(answer)
            return answer.tobytes()

        return await seconds_per_trip(trip)


async def echo_notice(client: Connection) -> None:
    async with fw.Node(transport="tcp") as node:
        client.send(node.address)
        queue = await (await node.accept_async()).queue_async()
        while (notice := await node.read_notice_async()).data is not None:
            await queue.send_notice_async(notice.data)


async def ask_notice(server: Connection) -> float:
    async with fw.Node(transport="tcp") as node:
        queue = await (await node.connect_async(server.recv())).queue_async()

        async def trip(word: bytes) -> bytes:
            await queue.send_notice_async(word)
            return (await node.read_notice_async()).data or b""

        return await seconds_per_trip(trip)


def trips(rounds: int) -> None:
    contenders: dict[str, Callable[[], float]] = {
        "asyncio's streams": partial(between, echo_stream, ask_stream),
        "a channel": partial(between, echo_channel, ask_channel),
        "notices": partial(between, echo_notice, ask_notice),
    }
    figures = alternate(rounds, contenders)
    streams = figures.pop("asyncio's streams")
    print(f"an awaited 8-byte round trip over TCP\n  asyncio's streams: {summary(streams, 1e6)} us")
    for name, seconds in figures.items():
        print(f"  {name}: {summary(seconds, 1e6)} us, times the streams' time: {ratios(seconds, streams)}")


def stay_quiet(server: Connection, transport: str) -> None:
    address = server.recv()
    nodes = [fw.Node(transport=transport) for _ in range(PEERS)]
    peers = [node.connect(address) for node in nodes]
    ends = [(peer.queue(), peer.segment("flags")) for peer in peers]
    server.send([node.id for node in nodes])
    server.recv()
    for counter in range(WAITS):
        queue, flags = ends[counter % PEERS]
        queue.notify(flags, counter)
    server.recv()


async def wait_idly(clients: Connection, transport: str) -> float:
    """The share of one CPU that the whole process takes. Every wait must then end when it is notified."""
    async with fw.Node(transport=transport) as node:
        flags = node.pool.alloc("flags", 0, np.uint8, counters=WAITS)
        clients.send(node.address)
        ids = clients.recv()
        peers = {peer.id: peer for peer in node.peers()}
        waits = asyncio.gather(*(flags.wait_async(n, peer=peers[ids[n % PEERS]]) for n in range(WAITS)))
        await asyncio.sleep(0.5)
        start, used = time.perf_counter(), time.process_time()
        await asyncio.sleep(IDLE_SECONDS)
        share = (time.process_time() - used) / (time.perf_counter() - start)
        clients.send("notify")
        assert await waits == [1] * WAITS
        clients.send("done")
        return share


def idle(rounds: int) -> None:
    figures = alternate(rounds, {name: partial(between, stay_quiet, wait_idly, name) for name in ("shm", "tcp")})
    for transport, shares in figures.items():
        print(f"{WAITS:,} idle waits on {PEERS} peers over {transport}: {summary(shares, 100, 3)} % of a CPU")


def main() -> None:
    parts = {part.__name__: part for part in (fences, trips, idle)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if len(CPUS) < 2 or args.rounds < 1 or not set(args.parts) <= set(parts):
        parser.error(f"it needs two CPUs, at least one round, and parts among {', '.join(parts)}")
    print(f"Python {platform.python_version()}, numpy {np.__version__}; the median and range of {args.rounds} rounds")
    for name in args.parts or parts:
        parts[name](args.rounds)


if __name__ == "__main__":
    main()
