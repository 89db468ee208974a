"""Notices, aliases as fences, and ending a connection or a queue without waiting."""

import asyncio
import signal

import numpy as np
import pytest

import farwrite as fw
from conftest import stop

LARGEST = 64 << 10


def test_notices_come_once_in_order_and_after_their_data(new_node):
    owner, node = new_node(), new_node()
    far, peer = owner.pool.alloc("x", 20, np.uint8), node.connect(owner.address)
    q, remote = peer.queue(), peer.segment("x")
    assert owner.try_read_notice() is None
    for number in range(20):
        q.write(bytes([number + 1]), remote, offset=number)
        q.send_notice(bytes([number]))
    for number in range(20):
        notice = owner.read_notice()
        assert (notice.peer.id, notice.data, far.array[number]) == (node.id, bytes([number]), number + 1)
    for data in (b"", bytearray(b"a\0b"), memoryview(b"abcd")[::2], np.arange(3), bytes(LARGEST)):
        q.send_notice(data)
        q.flush()
        assert owner.try_read_notice() == fw.Notice(notice.peer, bytes(data))
    objects = np.array(["text"], object), "Python objects"
    for wrong, message in (("text", "not str"), (3, "not int"), objects, (bytes(LARGEST + 1), "65537 bytes")):
        with pytest.raises(fw.InvalidArgument, match=message):
            q.send_notice(wrong)
    with pytest.raises(fw.Timeout):
        owner.read_notice(0.01)


def test_a_sender_waits_at_the_bound_and_holds_up_no_write(link):
    owner, peer = link
    far, q = owner.pool.alloc("x", 1, np.uint8), peer.queue()
    remote = peer.segment("x")
    for number in range(16):
        q.send_notice(bytes([number]) * LARGEST)
    with pytest.raises(fw.Timeout):
        q.send_notice(b"never sent", timeout=0.05)

    async def main():
        waiting = [asyncio.create_task(q.send_notice_async(bytes([number]) * LARGEST)) for number in (16, 17)]
        await asyncio.sleep(0)
        await q.write_async(b"\7", remote, notify=0)
        await q.flush_async()
        assert far.array[0] == 7 and not any(task.done() for task in waiting)
        with pytest.raises(fw.Timeout, match=r"room for a notice.*process \d+"):
            await q.send_notice_async(b"never sent", timeout=0.05)
        assert [(await owner.read_notice_async()).data[0] for _ in range(18)] == list(range(18))
        await asyncio.gather(*waiting)

    asyncio.run(main())


def test_word_of_a_killed_peer_comes_once_after_its_notices(new_node, spawn, transport):
    owner = new_node()
    code = """
        q = fw.Node(transport=sys.argv[1]).connect(sys.argv[2]).queue()
        q.send_notice(b"first"); q.send_notice(b"last"); q.flush()
        os.kill(os.getpid(), 9)
    """
    spawn(code, transport, owner.address).wait()
    notices = [owner.read_notice() for _ in range(3)]
    assert [notice.data for notice in notices] == [b"first", b"last", None]
    assert len({notice.peer for notice in notices}) == 1 and not notices[0].peer.alive
    assert owner.try_read_notice() is None


def test_an_alias_keeps_its_shape_and_has_its_own_counters_and_access(link):
    owner, peer = link
    kv, q = owner.pool.alloc("kv", (4, 3), np.uint8), peer.queue()
    whole, part = owner.pool.alias("whole", kv, counters=40), owner.pool.alias("part", kv.slice(6, 12), shape=(2, 3))
    assert (peer.segment("whole").shape, peer.segment("whole").counters, part.shape) == ((4, 3), 40, (2, 3))
    q.write_blocks(np.full((1, 3), 9, np.uint8), [0], peer.segment("part"), [1], notify=0)
    assert (part.wait(0), kv.count(0), whole.array[:, 0].tolist()) == (1, 0, [0, 0, 0, 9])
    assert owner.pool.alias("view", kv.slice(0, 2), read_only=True).shape == (2,)
    with pytest.raises(fw.InvalidArgument, match="read-only") as refusal:
        q.write(b"ab", peer.segment("view"))
    assert not isinstance(refusal.value, fw.Released)
    with pytest.raises(fw.InvalidArgument, match=r"12 elements, so it cannot have shape \(5,\)"):
        owner.pool.alias("wrong", kv, shape=5)
    with pytest.raises(fw.InvalidArgument, match="not ndarray"):
        owner.pool.alias("wrong", kv.array)


def test_nothing_lands_through_a_released_alias_even_from_a_writer_that_was_stopped(new_node, spawn, transport):
    owner = new_node()
    kv = owner.pool.alloc("kv", (8, 64), np.uint8)
    request = owner.pool.alias("request", kv)
    code = """
        peer = fw.Node(transport=sys.argv[1]).connect(sys.argv[2])
        q, request, ones = peer.queue(), peer.segment("request"), np.ones((8, 64), np.uint8)
        try:
            while True:
                q.write_blocks(ones, [0, 1, 2], request, [6, 4, 2], notify=0); q.flush()
        except fw.Released:
            input()
        q.write_blocks(ones, [0], peer.segment("kv"), [0]); q.send_notice(b"went on")
    """
    writer = spawn(code, transport, owner.address)
    request.wait(0, 3)
    stop(writer)
    release = owner.pool.release("request")
    with pytest.raises(fw.Timeout):
        release.wait(0.05)
    writer.send_signal(signal.SIGCONT)
    asyncio.run(release.wait_async())
    kv.array[:] = 0
    assert writer.communicate("\n") == ("", "")
    assert owner.read_notice().data == b"went on"
    assert kv.array[0].all() and not kv.array[1:].any()


def test_abort_ends_the_waits_on_a_stopped_peer(stoppable):
    process, peer = stoppable
    q, remote, rx = peer.queue(), peer.segment("x"), peer.connect_rx(1, 1, np.uint8)
    stop(process)

    async def main():
        waits = asyncio.gather(peer.segment_async("y"), rx.read_remote_async(), return_exceptions=True)
        await asyncio.sleep(0)
        peer.abort()
        assert [type(error) for error in await waits] == [fw.Closed] * 2

    asyncio.run(main())
    assert not peer.alive
    with pytest.raises(fw.Closed):
        q.write(b"a", remote)


@pytest.mark.parametrize("how", ["close_in_background", "collected", "cancelled"])
def test_a_queue_and_a_sender_go_without_waiting_for_a_stopped_peer_and_still_deliver(stoppable, how):
    process, peer = stoppable
    remote = peer.segment("x")

    async def use():
        q, tx = peer.queue(), peer.connect_tx(1, 8, np.uint8)
        q.write(bytes(64), remote)
        q.flush()
        stop(process)
        if how == "close_in_background":
            q.write(b"\5\6", remote, notify=0)
            tx.write_remote(b"a")
            q.close_in_background()
            tx.close_in_background()
            with pytest.raises(fw.Closed):
                q.flush()
            return
        await q.write_async(b"\5\6", remote, notify=0)
        await tx.write_remote_async(b"a")
        if how == "cancelled":
            with pytest.raises(asyncio.CancelledError):
                async with q, tx:
                    raise asyncio.CancelledError

    # A wait would last until the peer counted as lost.
    asyncio.run(use())
    assert peer.alive
    process.send_signal(signal.SIGCONT)
    assert process.stdout.readline() == "1 11\n"
