"""All-to-all, the calls with a root, the other reductions, and collectives in the background."""

import asyncio
import gc
import threading
import time
import weakref
from ctypes import c_bool, c_uint64

import numpy as np
import pytest

import farwrite as fw
from conftest import PATIENCE
from farwrite._arrays import Copy, memory_of
from farwrite._native import declare


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("length", [1, 30_000])
def test_each_call_gives_its_result_in_both_forms(ranks, in_background, length):
    def body(job):
        def call(name, *arguments, **named):
            if in_background:
                return getattr(job, f"{name}_async")(*arguments, **named).wait()
            return getattr(job, name)(*arguments, **named)

        me, everyone = job.rank, np.arange(3 * length, dtype=np.int32).reshape(3, length)
        sent = np.repeat(10 * me + np.arange(3, dtype=np.int16), np.arange(3) * length)
        out = np.zeros(3 * me * length, np.int16)
        assert call("all_to_all", sent, out, send_counts=np.arange(3) * length, recv_counts=[me * length] * 3) is out
        assert (out == np.repeat(10 * np.arange(3) + me, me * length)).all()

        gathered = call("gather", everyone[me], root=1)
        assert (gathered == everyone).all() if me == 1 else gathered is None
        assert (call("scatter", gathered, np.zeros(length, np.int32), root=1) == everyone[me]).all()
        uneven = call("allgather_uneven", everyone[:me], [0, length, 2 * length])
        assert (uneven == everyone[[0, 0, 1]].ravel()).all()
        assert (call("allgather", everyone[me]) == everyone).all()
        assert (call("reduce_scatter", everyone, op="max") == everyone[me]).all()

        values = everyone[me].copy()
        values.flags.writeable = me == 2
        call("reduce", values, op="bxor", root=2)
        assert (values == (np.bitwise_xor.reduce(everyone) if me == 2 else everyone[me])).all()
        permuted = np.full((2, length), me + 2, np.uint8).T
        call("allreduce", permuted, op="product")
        flags = np.array([me == 0, True, False])
        call("allreduce", flags, op="bor")
        call("broadcast", everyone[me], root=0)
        assert (permuted == 24).all() and flags.tolist() == [True, True, False] and everyone[me, 0] == 0

    ranks(3, body)


@pytest.mark.parametrize("suffix", ["", "_async"])
def test_bad_counts_at_one_rank_fail_the_call_at_all_and_the_group_goes_on(ranks, suffix):
    def body(job):
        cases = {"3 numbers": [1, 1, 2], "is negative": [5, -1], "must be a list": 4, "add up to 5": [4, 1]}
        for clue, counts in cases.items():
            with pytest.raises(fw.InvalidArgument, match=clue if job.rank else "bad argument"):
                getattr(job, f"all_to_all{suffix}")(np.ones(4), np.ones(4), counts if job.rank else None).wait()
        return job.all_to_all(np.full(2, job.rank), np.zeros(2, int)).tolist()

    assert ranks(2, body) == [[0, 1]] * 2


def test_a_call_in_the_background_keeps_its_array_in_place_and_needs_no_handle(ranks):
    started = threading.Event()

    def body(job):
        group, values = job.group([0, 1]), np.ones(100_000)
        if job.rank == 1:
            assert started.wait(PATIENCE)
            group.barrier()
            group.allreduce(values)
            group.allreduce(values)
            return values[0]
        first = group.barrier_async()
        with pytest.raises(fw.Timeout):
            first.wait(0.01)
        group.allreduce_async(np.full(100_000, 2.0))
        last = group.allreduce_async(values)
        gc.collect()
        with pytest.raises(ValueError, match="cannot resize"):
            values.resize(1, refcheck=False)
        assert not last.is_done()
        started.set()
        asyncio.run(last.wait_async())
        total, alive = values[0], weakref.ref(values)
        del values
        assert alive() is None and first.is_done()
        return total

    assert ranks(2, body) == [4, 4]


def test_a_result_is_copied_back_once_however_many_threads_ask(ranks, monkeypatch):
    copies, put_back = [], Copy.put_back
    has_begun = threading.Event()

    def slow_put_back(copy):
        copies.append(has_begun.set())
        time.sleep(0.2)
        put_back(copy)

    def body(job):
        pending = job.allreduce_async(np.ones((2, 3)).T)
        waiter = threading.Thread(target=pending.wait)
        waiter.start()
        assert has_begun.wait(PATIENCE) and pending.is_done()
        waiter.join()

    monkeypatch.setattr(Copy, "put_back", slow_put_back)
    ranks(1, body)
    assert len(copies) == 1


def test_calls_that_nobody_waits_for_are_let_go_behind_ones_that_are_stuck(ranks):
    step = threading.Barrier(2, timeout=PATIENCE)

    def body(job):
        pair, alone, arrays = job.group([0, 1]), job.group([job.rank]), []
        stuck = [pair.barrier_async() for _ in range(3 if job.rank == 0 else 0)]
        for _ in range(200):
            arrays.append(weakref.ref(values := np.ones(1)))
            alone.allreduce_async(values)
            alone.barrier()
        step.wait()
        assert sum(array() is not None for array in arrays) < 20 and not any(call.is_done() for call in stuck)
        step.wait()

    ranks(2, body)


def test_a_call_that_has_timed_out_is_done(ranks):
    step = threading.Barrier(2, timeout=PATIENCE)

    def body(job):
        with job.group([0, 1]) as group:
            if job.rank == 0:
                pending = group.allreduce_async(np.ones(1), timeout=0.02)
                with pytest.raises(fw.Timeout, match="rank 1"):
                    pending.wait()
                assert pending.is_done()
            step.wait()

    ranks(2, body)


@pytest.mark.parametrize("is_behind_another", [False, True])
def test_freeing_a_c_handle_cancels_its_call_and_fails_the_group(ranks, is_behind_another):
    step = threading.Barrier(2, timeout=PATIENCE)

    def body(job):
        group, values, handle, has_ended = job.group([0, 1]), np.ones(4), c_uint64(), c_bool(True)
        if job.rank == 1:
            step.wait()
            # What rank 0 sent before it gave up may arrive ahead of that news, so these calls match its own.
            with pytest.raises(fw.PeerLost, match="rank 0.*interrupted"):
                if is_behind_another:
                    group.barrier()
                group.allreduce(values)
                group.barrier()
            return step.wait()
        if is_behind_another:
            group.barrier_async()
        declare("fw_group_allreduce_async")(group._handle, memory_of(values, "").buffer(), 0, -1.0, handle)
        with pytest.raises(fw.Timeout):
            declare("fw_group_wait")(handle, 0.01, has_ended)
        declare("fw_free")(handle)
        step.wait()
        step.wait()
        assert not has_ended and (values == 1).all()

    ranks(2, body)
