"""Prefill processes write a paged KV cache into a decode process, layer by layer, under asyncio.

python examples/python/kv_serving.py

It starts its own prefill processes. One request is cancelled in flight, and one prefill process is killed.
"""

import asyncio
import json
import sys
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

import farwrite as fw

LAYERS, PAGES, BLOCK_BYTES = 8, 64, 4096
PAGES_PER_REQUEST = 16
FOREVER = float("inf")


def keys_and_values(request: int, layer: int) -> NDArray[np.uint8]:
    """Stands for a model's work. The decode process repeats it, to check what has arrived."""
    return np.random.default_rng([request, layer]).integers(0, 256, (PAGES_PER_REQUEST, BLOCK_BYTES), np.uint8)


def blocks(pages: list[int], layer: int) -> NDArray[np.int64]:
    """The cache has a block for each page of each layer."""
    return np.array([layer * PAGES + page for page in pages], np.int64)


async def send(queue: fw.Queue, kind: str, request: int = 0, **more: Any) -> None:
    await queue.send_notice_async(json.dumps({"kind": kind, "request": request, **more}).encode())


async def prefill(address: str) -> None:
    """Serves requests, all through one queue, until the decode process has gone."""

    async def serve(request: int, pages: list[int], stalls: bool) -> None:
        try:
            cache = await decoder.segment_async(f"request {request}")
            for layer in range(LAYERS):
                computed = keys_and_values(request, layer)
                await queue.write_blocks_async(computed, range(len(pages)), cache, blocks(pages, layer), notify=layer)
                if stalls:
                    await resume.wait()
            await send(queue, "done", request)
        except fw.Released:
            await send(queue, "refused", request)

    async with fw.Node() as node:
        decoder = await node.connect_async(address)
        queue = await decoder.queue_async()
        resume, tasks = asyncio.Event(), []
        while (notice := await node.read_notice_async(FOREVER)).data is not None:
            order = json.loads(notice.data)
            if order["kind"] == "resume":
                resume.set()
            else:
                tasks.append(asyncio.create_task(serve(order["request"], order["pages"], order["stalls"])))
        await asyncio.gather(*tasks)


class Decoder:
    """Owns the cache, and lends each request its pages under a name of that request's own."""

    def __init__(self, node: fw.Node) -> None:
        self.node = node
        self.cache = node.pool.alloc("kv", (LAYERS * PAGES, BLOCK_BYTES), np.uint8)
        self.free_pages: list[int] = np.random.default_rng(0).permutation(PAGES).tolist()
        self.pages: dict[int, list[int]] = {}
        self.queues: dict[fw.Peer, fw.Queue] = {}
        self.outcomes: defaultdict[int, asyncio.Future[str]] = defaultdict(asyncio.Future)
        self.workers: dict[int, fw.Peer] = {}

    async def read_notices(self) -> None:
        """One task hears from every prefill process, and of the loss of any."""
        while True:
            notice = await self.node.read_notice_async(FOREVER)
            if notice.data is not None:
                reply = json.loads(notice.data)
                self.outcomes[reply["request"]].set_result(reply["kind"])
                continue
            self.queues.pop(notice.peer).close_in_background()
            for request, worker in self.workers.items():
                if worker == notice.peer and not self.outcomes[request].done():
                    self.outcomes[request].set_result("lost")

    async def start(self, request: int, worker: fw.Peer, stalls: bool = False) -> fw.Segment:
        """Returns the request's alias, which counts each layer's arrival. A worker that `stalls` does so after one."""
        self.pages[request] = [self.free_pages.pop() for _ in range(PAGES_PER_REQUEST)]
        self.workers[request] = worker
        self.outcomes.pop(request, None)
        alias = self.node.pool.alias(f"request {request}", self.cache, counters=LAYERS)
        await send(self.queues[worker], "prefill", request, pages=self.pages[request], stalls=stalls)
        return alias

    async def end(self, request: int) -> None:
        """The release is the fence: once it is done, the pages may go to another request."""
        await self.node.pool.release(f"request {request}").wait_async()
        self.free_pages += self.pages.pop(request)

    async def serve(self, request: int, worker: fw.Peer) -> None:
        alias = await self.start(request, worker)
        for layer in range(LAYERS):
            # A model would start on this layer now, while the later ones are on their way.
            await alias.wait_async(layer, peer=worker)
            arrived = self.cache.array[blocks(self.pages[request], layer)]
            assert np.array_equal(arrived, keys_and_values(request, layer))
        assert await self.outcomes[request] == "done"
        await self.end(request)


async def cancel_in_flight(decoder: Decoder, slow: fw.Peer, other: fw.Peer) -> None:
    alias = await decoder.start(10, slow, stalls=True)
    await alias.wait_async(0, peer=slow)
    await decoder.end(10)
    # The pages that were freed last are taken first, so this request gets those of the cancelled one.
    await decoder.serve(11, other)
    before = decoder.cache.array.copy()
    await send(decoder.queues[slow], "resume")
    assert await decoder.outcomes[10] == "refused"
    assert np.array_equal(decoder.cache.array, before)
    await decoder.serve(12, slow)
    print("request 10 was cancelled: its late writer changed nothing, and went on to serve request 12")


async def lose_a_worker(decoder: Decoder, process: asyncio.subprocess.Process, doomed: fw.Peer, other: fw.Peer) -> None:
    alias = await decoder.start(20, doomed, stalls=True)
    await alias.wait_async(0, peer=doomed)
    process.kill()
    assert await decoder.outcomes[20] == "lost"
    # Word of a loss is no fence, since a process that only fell silent may still write.
    await decoder.end(20)
    await decoder.serve(20, other)
    print("request 20 lost its prefill process, and another served it")


async def decode() -> None:
    processes = []
    async with fw.Node() as node:
        decoder = Decoder(node)
        for _ in range(2):
            processes.append(await asyncio.create_subprocess_exec(sys.executable, __file__, node.address))
            peer = await node.accept_async()
            decoder.queues[peer] = await peer.queue_async()
        first, second = decoder.queues
        reader = asyncio.create_task(decoder.read_notices())
        await asyncio.gather(*(decoder.serve(request, (first, second)[request % 2]) for request in range(4)))
        print(f"4 requests of {LAYERS} layers arrived over {first.transport}")
        await cancel_in_flight(decoder, first, second)
        await lose_a_worker(decoder, processes[1], second, first)
        reader.cancel()
    assert [await process.wait() for process in processes] == [0, -9]


if __name__ == "__main__":
    asyncio.run(prefill(sys.argv[1]) if sys.argv[1:] else decode())
