"""Collectives and compressed channels."""

import signal

import numpy as np
import pytest

import farwrite as fw


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "int64"])
def test_reductions_match_numpy(dtype):
    def body(job):
        for length in (0, 7, 9001):
            inputs = np.random.default_rng(length).integers(-40, 40, (3, length))
            for op, expected in dict(sum=np.sum, avg=np.mean, min=np.min, max=np.max).items():
                values, expected = inputs[job.rank].astype(dtype), expected(inputs, axis=0).astype(dtype)
                assert np.array_equal(job.reduce_scatter(values, op=op), expected[job.share(length)])
                job.allreduce(values, op=op)
                assert np.array_equal(values, expected)

    fw.Job.local(3, body)


def test_arrays_and_segments_are_gathered_broadcast_and_reduced(ranks):
    def body(job):
        assert job.allgather(np.full((1, 2), job.rank, np.uint8)).tolist() == [[[0, 0]], [[1, 1]]]
        for length in (3, 9000):
            everyone = np.full((2, length), job.rank + 1, np.int32)
            assert job.allgather(everyone[job.rank], out=everyone) is everyone
            assert (everyone == [[1], [2]]).all()
            values = np.arange(length) * job.rank
            values.flags.writeable = job.rank == 0
            job.broadcast(values, root=1)
            assert np.array_equal(values, np.arange(length))
        segment = job.pool.alloc("s", 4, "float32")
        segment.array[:] = 1
        job.allreduce(segment.slice(1, 3))
        assert segment.array.tolist() == [1, 2, 2, 1]

    ranks(2, body)


def test_a_group_counts_its_own_places():
    def body(job):
        if job.rank == 1:
            return None
        with job.group([2, 0], tag=5) as group:
            value = np.array([job.rank])
            group.broadcast(value, root=0)
            group.barrier()
            return group.rank, group.size, value[0], group.share(3)

    assert fw.Job.local(3, body) == [(1, 2, 2, slice(2, 3)), None, (0, 2, 2, slice(0, 2))]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda job: job.allreduce(np.ones(5)), "5 float64"),
        (lambda job: job.allreduce(np.ones(4, np.complex64)), "complex64 cannot be reduced"),
        (lambda job: job.allreduce(np.ones(8)[::2]), "contiguous"),
        (lambda job: job.allreduce(np.frombuffer(bytes(32))), "read-only"),
        (lambda job: job.allreduce(np.frombuffer(bytearray(33), offset=1)), "aligned"),
        (lambda job: job.allreduce(np.ones(4), op="mean"), "sum, avg, min, max"),
        (lambda job: job.broadcast(np.ones(4), root=-1), "negative"),
        (lambda job: job.allgather(np.ones(2), out=np.ones(4, np.float32)), "float32"),
    ],
)
def test_one_ranks_bad_call_fails_on_all_and_the_job_goes_on(call, cause):
    def body(job):
        values = np.ones(4)
        with pytest.raises(fw.InvalidArgument, match=cause if job.rank else "disagree"):
            call(job) if job.rank else job.allreduce(values)
        job.allreduce(values, op=" Sum")
        return values.tolist()

    assert fw.Job.local(2, body) == [[2] * 4] * 2


@pytest.mark.parametrize("over", ["shm", "tcp"])
def test_a_killed_rank_is_named_on_every_other_and_the_job_stays_failed(spawn, tmp_path, over):
    code = """
        job, values = fw.Job.from_env(), np.zeros(100_000, np.float32)
        job.allreduce(values)
        print("running")
        for _ in range(2):
            try:
                while True:
                    job.allreduce(values)
            except fw.PeerLost as error:
                print(error)
    """
    job = {"FARWRITE_SIZE": "4", "FARWRITE_TRANSPORT": over, "FARWRITE_RENDEZVOUS": f"file:{tmp_path}/job"}
    ranks = [spawn(code, FARWRITE_RANK=str(rank), FARWRITE_INTERFACE="lo", **job) for rank in range(4)]
    assert [rank.stdout.readline() for rank in ranks] == ["running\n"] * 4
    ranks.pop(2).kill()
    for rank in ranks:
        assert [line[:12] for line in rank.stdout] == ["lost rank 2 "] * 2


def test_ctrl_c_ends_a_collective(spawn):
    code = """
        nodes = [fw.Node(), fw.Node()]
        job = fw.Job.from_addresses(nodes[0], 0, [node.address for node in nodes])
        absent = fw.Job.from_addresses(nodes[1], 1, [node.address for node in nodes])
        try:
            print("waiting")
            job.allreduce(np.ones(3))
        except KeyboardInterrupt:
            print("interrupted")
    """
    process = spawn("import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\nif True:" + code)
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "interrupted\n"


def test_a_compressed_channel_sends_the_top_and_keeps_the_rest(ranks):
    def body(job):
        other, vector = 1 - job.rank, np.arange(1000, dtype=np.float32)
        tx, rx = job.connect_compressed_tx(other, 0, 1000, top_k=0.01), job.connect_compressed_rx(other, 0, 1000)
        tx.write_remote(vector)
        received = rx.read_remote()
        assert np.flatnonzero(received).tolist() == list(range(990, 1000))
        assert tx.bytes_sent < 0.03 * vector.nbytes and np.array_equal(received + tx.rests, vector)
        tx.flush_rests()
        rx.read_remote_add(received)
        assert np.array_equal(received, vector)

        tx.set_threshold(2)
        tx.write_remote(np.array([1, -3, np.nan], np.float32))
        assert np.array_equal(rx.read_remote(), [0, -3, np.nan], equal_nan=True) and tx.rests.sum() == 1
        tx.reset_rests()
        assert not tx.rests.any()
        for bad in (lambda: tx.write_remote(np.ones(3)), lambda: tx.set_threshold(top_k=2)):
            pytest.raises(fw.InvalidArgument, bad)
        tx.close()
        pytest.raises(fw.Closed, rx.read_remote)

    ranks(2, body)
