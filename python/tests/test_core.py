"""Pools, queues, channels and jobs, as a user calls them."""

import array
import logging
import mmap
import queue as queues

import numpy as np
import pytest

import farwrite as fw
from conftest import PATIENCE


def test_a_write_lands_before_its_notification(ranks):
    values = np.arange(12, dtype=np.float32).reshape(3, 4)

    def body(job):
        w = job.pool.alloc("w", (4, 4), np.float32)
        if job.rank == 0:
            remote = job.peer(1).segment("w")
            assert (remote.shape, remote.dtype, remote.nbytes) == ((4, 4), np.float32, 64)
            job.peer(1).queue().write(values, remote, offset=4, notify=3)
        else:
            assert w.wait(3, peer=job.peer(0)) == 1
        job.barrier()
        return w.array

    untouched, written = ranks(2, body)
    assert not untouched.any() and not written[0].any()
    assert np.array_equal(written[1:], values)


def test_segments_and_their_slices_are_sources_and_destinations(link):
    owner, peer = link
    target = owner.pool.alloc("target", 1 << 18, "int32")
    here = owner.connect(owner.address)
    source, back = owner.pool.alloc("source", 1 << 18, "int32"), owner.pool.alloc("back", 8, "int32")
    source.array[:] = np.arange(1 << 18)
    with here.queue() as q:
        remote = here.segment("target")
        ticket = q.write(source, remote)
        q.wait(ticket)
        assert q.is_done(ticket)
        q.flush()
        q.write(source.slice(100, 102), remote, offset=1)
        q.read(remote, back.slice(2, 6))
        assert back.array.tolist() == [0, 0, 0, 100, 101, 3, 0, 0]
        q.wait(q.read(remote, back, offset=8, wait=False))
    assert back.array.tolist() == list(range(8, 16))
    assert np.array_equal(target.array[3:], source.array[3:])


@pytest.mark.parametrize(
    "dtype", "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64".split()
)
def test_every_numpy_dtype_keeps_its_name(dtype):
    with fw.Node() as node:
        segment = node.pool.alloc("x", (), dtype)
        node.connect(node.address).push({"x": np.ones((), dtype)})
        assert (segment.dtype, segment.array.dtype, segment.array.shape, segment.array[()]) == (dtype, dtype, (), 1)
        with pytest.raises(fw.InvalidArgument, match=f"holds {dtype}, not bfloat16"):
            node.connect(node.address).push({"x": node.pool.alloc("y", (), "bfloat16")})


def test_buffers_are_used_in_place(link):
    owner, peer = link
    with mmap.mmap(-1, 4) as out:
        raw, floats = bytearray(4), array.array("f", [0, 0])
        owner.pool.register("raw", raw), owner.pool.register("floats", floats)
        q = peer.queue()
        q.write(b"abcd", peer.segment("raw"))
        q.write(np.float32(1.5), peer.segment("floats"), 1)
        q.read(peer.segment("raw"), out)
        q.flush()
        assert (raw, floats.tolist(), out[:]) == (b"abcd", [0, 1.5], b"abcd")
    with pytest.raises(BufferError):
        raw.extend(bytes(1 << 20))


def test_a_pool_finds_lists_and_releases_names(link):
    owner, peer = link
    values = np.zeros(4)
    first = owner.pool.register("größe", values)
    assert np.shares_memory(owner.pool.register("größe", values).array, values)
    tail = owner.pool.register("tail", first.slice(2, 4), counters=64)
    assert owner.pool.names() == peer.names() == ["größe", "tail"]
    assert (owner.pool.find("tail").shape, peer.find("tail").counters) == ((2,), 64)
    assert owner.pool.find("other") is None and peer.find("other") is None
    stale, q = peer.segment("größe"), peer.queue()
    release = owner.pool.release("größe")
    release.wait()
    assert release.is_done() and owner.pool.find("größe") is None
    with pytest.raises(fw.InvalidArgument, match="released"):
        q.write(values, stale)
    peer.push({"tail": np.ones(2)})
    assert values.tolist() == [0, 0, 1, 1] and tail.array.all()


def test_read_only_memory_can_be_pulled_and_not_written(link):
    owner, peer = link
    assert not owner.pool.register("constant", b"abc", read_only=True).array.flags.writeable
    owner.pool.alloc("own", 1, "uint8", read_only=True).array[0] = 7
    constant, own = bytearray(3), bytearray(1)
    peer.pull({"constant": constant, "own": own})
    assert (constant, own) == (b"abc", b"\7")
    with pytest.raises(fw.InvalidArgument, match="read-only"):
        peer.push({"own": b"x"})


def test_atomics_return_old_values_with_the_segments_sign(link):
    owner, peer = link
    unsigned, signed = owner.pool.alloc("u", 2, np.uint64), owner.pool.alloc("i", 1, np.int64)
    q, u, i = peer.queue(), peer.segment("u"), peer.segment("i")
    assert [q.fetch_add(u, 1, 2**63), unsigned.fetch_add(1, 5), q.compare_swap(u, 1, 0, 1)] == [0, 2**63, 2**63 + 5]
    assert [q.fetch_add(i, 0, -3), q.compare_swap(i, 0, -3, -9), signed.compare_swap(0, -9, 4)] == [0, -3, -9]
    assert (unsigned.array.tolist(), signed.array.tolist()) == ([0, 2**63 + 5], [4])


def test_counters_count_and_a_wait_times_out(link):
    owner, peer = link
    done = owner.pool.alloc("done", 0, "uint8", counters=64)
    with pytest.raises(TimeoutError, match='counter 63 of "done"'):
        done.wait(63, timeout=0.01)
    peer.queue().notify(peer.segment("done"), 63)
    assert done.wait_any([1, 1], first=62) == 63
    done.notify(63)
    assert (done.count(63), done.count(0), done.array.shape) == (2, 0, (0,))


def test_push_and_pull_take_strided_tensors_and_blocks(link):
    owner, peer = link
    w, done = owner.pool.alloc("w", (6, 8), "float64"), owner.pool.alloc("done", 0, "uint8")
    whole, expected = np.arange(200.0).reshape(10, 20), np.zeros((6, 8))
    for start, block in [
        ((0, 0), whole[:6, :8]),
        ((0, 4), whole[:4, :6].T),
        ((3, 1), whole[8:2:-2, 9:0:-3]),
        ((1, 0), np.broadcast_to(whole[5, :8], (2, 8))),
        ((6, 8), whole[:0, :0]),
    ]:
        peer.push({("w", start): block}, notify=("done", 1))
        expected[start[0] :, start[1] :][: block.shape[0], : block.shape[1]] = block
        assert np.array_equal(w.array, expected)
    assert done.wait(1, 5) == 5
    columns, corner = np.zeros((8, 12)), np.zeros((2, 3))
    peer.pull({"w": columns[::-1, ::2].T, ("w", (4, 5)): corner})
    assert np.array_equal(columns[::-1, ::2].T, expected) and not columns[:, 1::2].any()
    assert np.array_equal(corner, expected[4:, 5:])


def test_messages_arrive_in_order_with_their_length_and_then_closed(ranks):
    def body(job):
        if job.rank == 0:
            with job.connect_tx(1, tag=7, capacity=4096, dtype=np.float32) as tx:
                for length in (4096, 0, 3, 2):
                    tx.write_remote(np.full(length, length, np.float32))
            return
        rx = job.connect_rx(0, tag=7, capacity=4096, dtype=np.float32)
        assert [rx.read_remote().tolist() for _ in range(2)] == [[4096] * 4096, []]
        with pytest.raises(fw.InvalidArgument, match="3 elements does not fit"):
            rx.read_remote(out=np.zeros(2, np.float32))
        out = np.zeros(4, np.float32)
        assert len(rx.read_remote(out=out)) == 3 and out.tolist() == [3, 3, 3, 0]
        assert rx.read_remote(out=job.pool.alloc("in", 9, "float32")).tolist() == [2, 2]
        with pytest.raises(EOFError):
            rx.read_remote()

    ranks(2, body)


def test_a_ring_of_ranks_writes_and_then_reads(ranks):
    def body(job):
        with job.connect_to((job.rank - 1) % 3, (job.rank + 1) % 3, 1, 8, "int64") as ring:
            assert ring.try_read_remote() is None
            job.barrier()
            ring.write_remote(np.array([job.rank]))
            received = int(ring.read_remote()[0])
            job.barrier()
            return received

    assert ranks(3, body) == [2, 0, 1]


def test_the_first_failure_of_a_local_job_is_the_one_raised(ranks):
    def body(job):
        if job.rank == 1:
            raise KeyError("the cause")
        job.pool.alloc("never", 0, "uint8").wait(0)

    with pytest.raises(KeyError, match="the cause"):
        ranks(2, body)


def test_stats_count_operations_bytes_stalls_and_errors(link):
    owner, peer = link
    owner.pool.alloc("x", 100, "uint8")
    q, remote = peer.queue(), peer.segment("x")
    q.write(bytes(100), remote)
    q.read(remote, bytearray(10))
    with pytest.raises(fw.InvalidArgument):
        q.write(bytes(101), remote)
    assert (peer.stats().operations, peer.stats().bytes, peer.stats().errors) == (2, 110, 0)
    tx = peer.connect_tx(1, 8, "uint8")
    with pytest.raises(fw.Timeout):
        while True:
            if not tx.try_write_remote(b"x"):
                tx.write_remote(b"x", timeout=0.01)
    assert peer.stats().stalls >= 1 and peer.stats().errors == 1


def test_rails_share_a_large_write_and_a_bad_number_of_them_is_refused(new_node, transport):
    owner = new_node()
    target = owner.pool.alloc("x", 1 << 20, "uint8")
    peer = new_node(rails=2).connect(owner.address)
    q, data = peer.queue(), np.arange(1 << 20).astype(np.uint8)
    for _ in range(4):
        q.write(data, peer.segment("x"))
        q.flush()
    assert np.array_equal(target.array, data)
    rails, count = peer.rails, 0 if transport == "shm" else 2
    assert [rail.up and rail.bytes > 0 for rail in rails] == [True] * count
    assert sum(rail.bytes for rail in rails) == count * 2 << 20
    if transport == "tcp":
        assert {(rail.local, rail.remote) for rail in rails} == {("127.0.0.1", "127.0.0.1")}
    for bad in (0, 33, "both"):
        with pytest.raises(fw.InvalidArgument, match="auto, all or a whole number from 1 to 32"):
            new_node(rails=bad)


def test_a_node_accepts_lists_and_loses_peers(new_node):
    server, client = new_node(), new_node()
    peer = client.connect(server.address)
    assert (peer.id, peer.alive, server.accept().id) == (server.id, True, client.id)
    assert [other.id for other in server.peers()] == [client.id]
    server.close()
    with pytest.raises(ConnectionError, match=server.address):
        client.pool.alloc("x", 0, "uint8").wait(0, peer=peer)
    assert not peer.alive


def test_another_secret_is_a_permission_error():
    with fw.Node(secret="one") as one, fw.Node(secret="two") as two:
        with pytest.raises(PermissionError, match="FARWRITE_SECRET"):
            one.connect(two.address)


def test_with_no_launcher_a_job_has_one_rank():
    with fw.Job.from_env() as job:
        assert (job.rank, job.size, job.peer(0).id) == (0, 1, job.node.id)


def test_logs_reach_the_logging_module(caplog):
    records = queues.SimpleQueue()
    caplog.set_level(logging.INFO, "farwrite")
    caplog.handler.addFilter(keep := lambda record: records.put(record) or True)
    with fw.Node() as one, fw.Node() as two:
        one.connect(two.address)
        while two.address not in (record := records.get(timeout=PATIENCE)).getMessage():
            pass
    caplog.handler.removeFilter(keep)
    assert record.name == "farwrite" and "connected" in record.getMessage()


def test_the_log_variable_shows_events_and_torch_is_never_imported(spawn):
    code = """
        with fw.Node() as node:
            node.pool.register("x", np.zeros(3))
            node.connect(node.address).push({"x": np.ones(3)})
        print([name for name in sys.modules if name.split(".")[0] == "torch"])
    """
    out, err = spawn(code, FARWRITE_LOG=" Info ").communicate(timeout=PATIENCE)
    assert out == "[]\n" and "INFO connected" in err
