"""The `_async` twins, under asyncio."""

import asyncio
import gc
import inspect
import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farwrite as fw
from conftest import PATIENCE, stop


async def started(*coroutines):
    """Tasks that have had their first step."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    await asyncio.sleep(0)
    return tasks


def fill(tx):
    """Writes zeros until the ring is full, and says how many messages that took."""
    count = 0
    while True:
        try:
            tx.write_remote(np.zeros(tx.capacity, tx.dtype), timeout=0.2 if count else None)
        except fw.Timeout:
            return count
        count += 1


def test_each_call_that_waits_has_a_twin_with_the_same_arguments():
    for kind in (fw.Node, fw.Peer, fw.Queue, fw.Segment, fw.Release, fw.Sender, fw.Receiver, fw.Duplex, fw.Pending):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            parameters = inspect.signature(method).parameters
            waits = "timeout" in parameters or name == "close"
            if waits and not name.startswith(("_", "connect_compressed")) and not name.endswith("_async"):
                twin = getattr(kind, f"{name}_async")
                assert inspect.iscoroutinefunction(twin) and inspect.signature(twin).parameters == parameters, twin


def test_every_twin_does_what_its_call_does(new_node):
    async def main(owner, node):
        back, peer = await asyncio.gather(owner.accept_async(), node.connect_async(owner.address))
        assert (back.id, peer.id, await peer.find_async("x")) == (node.id, owner.id, None)
        (look_up,) = await started(peer.segment_async("x"))
        far, near = owner.pool.register("x", np.zeros((4, 2), np.int64)), node.pool.alloc("near", (4, 2), np.int64)
        remote = await look_up
        assert await peer.names_async() == ["x"] and (await peer.find_async("x")).shape == (4, 2)

        async with await peer.queue_async() as q:
            one, any_one = await started(far.wait_async(0, 2, peer=back), far.wait_any_async([1, 1], first=4))
            await q.write_async(np.array([1, 2]), remote, offset=2, notify=0)
            near.array[0] = 3, 4
            await q.wait_async(await q.write_blocks_async(near, [0], remote, [3], notify=0))
            await q.notify_async(remote, 5)
            assert (await one, await any_one, far.array.ravel().tolist()) == (2, 5, [0, 0, 1, 2, 0, 0, 3, 4])
            assert await q.fetch_add_async(remote, 0, -5) == 0 and await q.compare_swap_async(remote, 0, -5, 9) == -5
            out = np.zeros((2, 2), np.int64)
            await q.read_async(remote, near)
            await q.read_blocks_async(remote, [0, 3], out, [1, 0])
            assert (near.array == far.array).all() and out.tolist() == [[3, 4], [9, 0]]
            await q.read_async(remote, out)
            await q.read_blocks_async(remote, [3, 1], near, [0, 2])
            assert out.tolist() == [[9, 0], [1, 2]] and near.array[:, 0].tolist() == [3, 1, 1, 3]
            await q.send_notice_async(b"hello")
            await q.flush_async()
            assert owner.try_read_notice().data == b"hello"
            await q.send_notice_async(b"last")
        assert owner.try_read_notice().data == b"last"

        values, pulled = np.arange(8).reshape(2, 4).T, np.zeros((4, 2), np.int64)
        await peer.push_async({"x": values}, notify=("x", 1))
        await peer.pull_async({"x": pulled})
        assert far.count(1) == 1 and (pulled == values).all()

        async with fw.Duplex(back.connect_rx(1, 4, "u1"), await peer.connect_tx_async(1, 4, "u1")) as ends:
            (read,) = await started(ends.read_remote_async())
            await ends.write_remote_async(b"abc")
            await ends.write_remote_async(b"de")
            assert (await read).tobytes() == b"abc"
            assert (await ends.read_remote_async(bytearray(4))).tobytes() == b"de"
            await ends.tx.close_async()
            with pytest.raises(fw.Closed):
                await ends.read_remote_async()

        await owner.pool.release("x").wait_async()
        with pytest.raises(fw.Released):
            await peer.queue().write_async(pulled, remote)
        await peer.close_async()
        assert await owner.read_notice_async() == fw.Notice(back, None)
        async with owner:
            (accept,) = await started(owner.accept_async())
        with pytest.raises(fw.Closed):
            await accept

    asyncio.run(main(new_node(), new_node()))


def test_a_time_out_has_no_effect_even_in_the_middle_of_a_line(link):
    owner, peer = link
    flag, tx = owner.pool.alloc("flag", 0, "u1"), peer.connect_tx(1, 512, "u1")
    rx, count = owner.accept().connect_rx(1, 512, "u1"), fill(tx)

    async def main():
        for wait in (flag.wait_async(0, timeout=0), owner.read_notice_async(0.01), peer.segment_async("no", 0.01)):
            with pytest.raises(fw.Timeout, match="timed out"):
                await wait
        with pytest.raises(fw.InvalidArgument):
            await flag.wait_async(0, timeout=-2)
        limits = {1: None, 2: 0.02, 3: None}
        tasks = await started(*(tx.write_remote_async(bytes([n]) * 512, limit) for n, limit in limits.items()))
        with pytest.raises(fw.Timeout, match="earlier posts"):
            await tasks[1]
        assert [(await rx.read_remote_async())[0] for _ in range(count + 2)] == [0] * count + [1, 3]
        await asyncio.gather(tasks[0], tasks[2])

    asyncio.run(main())


def test_closing_an_object_ends_the_tasks_that_wait_on_it(link):
    _, peer = link
    rx, tx = peer.connect_rx(1, 8, "u1"), peer.connect_tx(2, 512, "u1")
    fill(tx)

    async def main():
        tasks = await started(rx.read_remote_async(), *(tx.write_remote_async(bytes(512)) for _ in range(3)))
        rx.close()
        await tx.close_async()
        assert [type(error) for error in await asyncio.gather(*tasks, return_exceptions=True)] == [fw.Closed] * 4

    asyncio.run(main())


@pytest.mark.parametrize("seed", [1, 2])
def test_cancelling_at_random_loses_and_repeats_nothing(link, transport, seed):
    owner, peer = link
    count, dice, cancelled = 30 if transport == "verbs" else 600, random.Random(seed), []
    q, tx, rx = peer.queue(), peer.connect_tx(1, 4096, "i8"), owner.accept().connect_rx(1, 4096, "i8")
    far = owner.pool.register("x", np.zeros((2, 8), np.uint8))
    remote, messages, notices = peer.segment("x"), [], []

    async def persist(call, *arguments, **options):
        """Tries a call until a try ends before its cancellation.

        A call's very first try is cancelled at once, and now and then a later one is left to finish.
        """
        while call not in cancelled or dice.randrange(16):
            task = asyncio.create_task(call(*arguments, **options))
            for _ in range(dice.randrange(6) if call in cancelled else 0):
                await asyncio.sleep(dice.choice([0, 0, 0, 0, 0.001]))
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                return task.result()
            cancelled.append(call)
        return await call(*arguments, **options)

    async def repeat(times, call, arguments=lambda number: ()):
        for number in range(times):
            await persist(call, *arguments(number))

    async def read_message():
        messages.append((await rx.read_remote_async())[0])

    async def read_notice():
        notices.append(int((await owner.read_notice_async()).data))

    async def main():
        await asyncio.gather(
            repeat(count, tx.write_remote_async, lambda number: [np.full(dice.choice([1, 4096]), number)]),
            repeat(count, q.send_notice_async, lambda number: [b"%d" % number]),
            repeat(count, q.write_blocks_async, lambda _: [np.ones((2, 8), np.uint8), [0, 1], remote, [1, 0], 0]),
            repeat(count // 10, q.flush_async),
            *(repeat(count // 3, read) for read in [read_message, read_notice] * 3),
        )
        await q.flush_async()

    asyncio.run(main())
    assert messages == notices == list(range(count)) and far.count(0) == count
    assert rx.try_read_remote() is None and owner.try_read_notice() is None and len(set(cancelled)) == 6
    assert len(cancelled) > count // 2


def test_a_reader_that_is_woken_and_then_cancelled_strands_no_other(link):
    owner, peer = link
    q = peer.queue()

    async def main():
        for steps in range(5):
            first, second = await started(owner.read_notice_async(), owner.read_notice_async())
            q.send_notice(b"only")
            q.flush()
            for _ in range(steps):
                await asyncio.sleep(0)
            first.cancel()
            await asyncio.wait([first])
            assert (await second if first.cancelled() else first.result()).data == b"only"
            second.cancel()

    asyncio.run(main())


def test_tasks_share_a_queue_in_order_and_one_that_waits_holds_up_nothing(stoppable):
    process, peer = stoppable
    q, remote, out = peer.queue(), peer.segment("x"), np.zeros(1, np.uint8)
    q.write(b"\1", remote)
    q.send_notice(b"")
    q.flush()
    stop(process)

    async def main():
        # Over verbs a stopped process's device still answers.
        waits = await started(q.read_async(remote, out), q.flush_async())
        await q.write_async(b"\2", remote, offset=1)
        q.write(b"\3", remote, offset=2)
        q.send_notice(b"from the loop's thread")
        [notified] = await started(q.notify_async(remote, 0))
        if peer.transport == "verbs":
            # The notice goes by a socket that nobody reads, and the notification may not pass it.
            assert (await asyncio.wait([notified], timeout=0.2))[1]
        else:
            await notified
            assert not any(task.done() for task in waits)
        process.send_signal(signal.SIGCONT)
        await asyncio.gather(notified, *waits)

    asyncio.run(main())
    assert process.stdout.readline() == "1 6\n" and out[0] == 1


def test_posts_that_wait_for_room_are_accepted_in_the_order_in_which_they_started(link):
    owner, peer = link
    tx, rx = peer.connect_tx(1, 512, "i4"), owner.accept().connect_rx(1, 512, "i4")
    count = 300

    async def main():
        # A short message would fit where the long one before it does not.
        writes = await started(*(tx.write_remote_async(np.full((512, 1)[n % 2], n, "i4")) for n in range(count)))
        assert not writes[-1].done()
        assert [(await rx.read_remote_async())[0] for _ in range(count)] == list(range(count))
        await asyncio.gather(*writes)

    asyncio.run(main())


def test_loops_and_blocking_threads_share_a_queue(link, transport):
    owner, peer = link
    far, q, count = owner.pool.register("x", np.zeros(1, np.uint64)), peer.queue(), 5 if transport == "verbs" else 200
    remote = peer.segment("x")

    async def add():
        return await asyncio.gather(*(q.fetch_add_async(remote, 0, 1) for _ in range(count)))

    with ThreadPoolExecutor(3) as threads:
        runs = [threads.submit(asyncio.run, add()) for _ in range(2)]
        runs.append(threads.submit(lambda: [q.fetch_add(remote, 0, 1) for _ in range(count)]))
        assert sorted(old for run in runs for old in run.result()) == list(range(3 * count))
    assert far.array[0] == 3 * count


def test_a_thousand_waits_on_two_nodes_take_no_thread_and_one_descriptor():
    async def main(flags):
        threads, descriptors = set(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))
        tasks = await started(*(flags[number % 2].wait_async(number) for number in range(1000)))
        assert set(os.listdir("/proc/self/task")) <= threads and len(os.listdir("/proc/self/fd")) == descriptors + 1
        for number in range(1000):
            flags[number % 2].notify(number)
        assert await asyncio.gather(*tasks) == [1] * 1000

    gc.collect()
    with fw.Node() as first, fw.Node() as second:
        asyncio.run(main([node.pool.alloc("flag", 0, "u1", counters=1000) for node in (first, second)]))


def test_asyncio_run_ends_with_waits_outstanding_and_leaks_no_descriptor(spawn):
    process = spawn("""
        assert "asyncio" not in sys.modules
        import asyncio, gc
        gc.disable()
        node = fw.Node(timeout="inf")
        peer, flag = node.connect(node.address), node.pool.alloc("flag", 0, "u1")
        rx, tasks = peer.connect_rx(1, 1, "u1"), []
        async def main():
            waits = flag.wait_async(0), node.read_notice_async(), peer.segment_async("no"), rx.read_remote_async()
            tasks.extend(map(asyncio.create_task, waits))
            await asyncio.sleep(0.01)
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(5):
            asyncio.run(main())
        print(sum(task.cancelled() for task in tasks), len(os.listdir("/proc/self/fd")) - before)
        # The process ends in good order with a loop that was never closed, too.
        asyncio.new_event_loop().run_until_complete(main())
    """)
    assert process.communicate(timeout=PATIENCE)[0] == "20 0\n" and process.returncode == 0


def test_a_forked_child_has_loops_of_its_own_and_leaves_its_parents_alone(spawn):
    process = spawn("""
        import asyncio
        async def child(inherited):
            try:
                await inherited.wait_async(0)
            except fw.Closed:
                node = fw.Node()
                (await node.connect_async(node.address)).queue().send_notice(b"child")
                print((await node.read_notice_async()).data)
        async def main():
            flag = fw.Node().pool.alloc("flag", 0, "u1")
            wait = asyncio.create_task(flag.wait_async(0))
            await asyncio.sleep(0.01)
            flag.notify(0)
            if os.fork() == 0:
                wait.get_coro().close()
                asyncio.run(child(flag))
                os._exit(0)
            print(os.wait()[1], await wait)
        asyncio.run(main())
    """)
    out, err = process.communicate(timeout=PATIENCE)
    assert out == "b'child'\n0 1\n", err


def test_an_array_stays_in_place_until_its_task_ends(link):
    _, peer = link
    rx, array, buffer = peer.connect_rx(1, 8, "u1"), np.zeros(8, np.uint8), bytearray(8)

    async def main():
        tasks = await started(rx.read_remote_async(array), rx.read_remote_async(buffer))
        with pytest.raises(ValueError, match="resize"):
            array.resize(1 << 20, refcheck=False)
        with pytest.raises(BufferError):
            buffer.clear()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        array.resize(1 << 20, refcheck=False)

    asyncio.run(main())


@pytest.mark.torch
def test_a_tensor_that_moves_under_a_task_is_not_written_and_its_message_stays(link):
    import torch

    owner, peer = link
    rx, out = owner.accept().connect_rx(1, 8, "u1"), torch.zeros(8, dtype=torch.uint8)

    async def main():
        (read,) = await started(rx.read_remote_async(out))
        out.share_memory_()
        peer.connect_tx(1, 8, "u1").write_remote(b"abc")
        with pytest.raises(fw.InvalidArgument, match="moved"):
            await read
        assert (await rx.read_remote_async(out)).tolist() == list(b"abc")

    asyncio.run(main())


def test_a_pending_call_is_awaited_by_several_tasks_and_outlasts_a_cancellation(transport):
    def double(inputs):
        gate.wait()
        return {"y": 2 * inputs["x"][0]}

    async def main():
        call = client.call_async({"x": np.array([21])})
        cancelled, *others = await started(*(call.wait_async() for _ in range(3)))
        with pytest.raises(fw.Timeout):
            await call.wait_async(0.01)
        cancelled.cancel()
        gate.set()
        assert [outputs["y"] for outputs in [*await asyncio.gather(*others), await call]] == [42] * 3
        with pytest.raises(fw.HandlerError):
            await client.call_async({})

    gate = threading.Event()
    with fw.Worker("127.0.0.1:0", double, transport=transport) as worker:
        with fw.Client([worker.address], transport=transport) as client:
            try:
                asyncio.run(main())
            finally:
                gate.set()


def test_a_tables_calls_are_awaited(ranks):
    async def step(table):
        await table.add_async(np.ones(3, np.float32), lr=1.0)
        return (await table.get_async()).tolist()

    def body(job):
        with job.array_table("t", 3, solver="sgd", assigned_value=5) as table:
            return asyncio.run(step(table))

    assert ranks(1, body) == [[4, 4, 4]]


def test_a_flush_covers_a_queues_first_notice(link):
    owner, peer = link

    async def main():
        q = peer.queue()
        (send,) = await started(q.send_notice_async(b"first"))
        await q.flush_async()
        assert owner.try_read_notice().data == b"first"
        await send

    asyncio.run(main())
