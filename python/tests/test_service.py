"""The tensor service."""

import signal
import threading

import numpy as np
import pytest

import farwrite as fw
from conftest import PATIENCE


def test_calls_are_spread_and_a_pass_ends_with_its_totals(transport):
    def start():
        seen = []

        def end_pass():
            total, seen[:] = sum(seen), []
            return {"total": total}

        def double(inputs):
            seen.append(int(inputs["x"].sum()))
            gate.wait()
            return {"y": 2 * inputs["x"].T, "empty": np.zeros((0, 3), bool)}

        return fw.Worker("127.0.0.1:0", double, end_pass, transport=transport)

    gate = threading.Event()
    with start() as first, start() as second, fw.Client([first.address, second.address], transport=transport) as client:
        try:
            calls = [client.call_async({"x": np.array([[n, 0, 0], [0, 0, 0]], np.int16)}) for n in range(4)]
            assert not calls[0].is_done()
        finally:
            gate.set()
        for n, call in enumerate(calls):
            outputs = call.wait()
            assert outputs["y"].tolist() == [[2 * n, 0], [0, 0], [0, 0]] and outputs["y"].dtype == np.int16
            assert outputs["empty"].shape == (0, 3)
        assert [client.end_pass(worker)["total"] for worker in (0, 1, 1)] == [2, 4, 0]
        client.stop(0)
        first.wait()
        with pytest.raises(fw.Timeout):
            second.wait(0.01)
        client.stop()
        second.wait()


def test_a_handlers_exception_reaches_the_caller_and_the_worker_carries_on():
    cases = [lambda: 1 / 0, lambda: exit(3), lambda: [1], lambda: {"x": "text"}, lambda: None]
    with (
        fw.Worker("127.0.0.1:0", lambda inputs: cases[inputs["case"]]()) as worker,
        fw.Client([worker.address]) as client,
    ):
        for case, words in enumerate(["ZeroDivisionError", "SystemExit", "must be a dict", "tensor 'x'"]):
            with pytest.raises(fw.HandlerError, match=words):
                client.call({"case": case})
        assert client.call({"case": 4}) == client.end_pass(0) == {}
        for call, words in [
            (lambda: client.call({1: np.ones(1)}), "name"),
            (lambda: client.call({}, worker=1), "no worker 1"),
            (lambda: fw.Client([]), "at least one"),
            (lambda: fw.Worker("127.0.0.1:0", None), "handler"),
        ]:
            with pytest.raises(fw.InvalidArgument, match=words):
                call()


STUCK = """
    import threading
    worker = fw.Worker("127.0.0.1:0", lambda inputs: (print("called"), threading.Event().wait()))
    try:
        print(worker.address)
        {}
    except KeyboardInterrupt:
        print("interrupted")
"""


def test_a_killed_workers_calls_fail_and_later_ones_go_to_the_others(spawn):
    doomed = spawn(STUCK.format("worker.wait()"))
    with fw.Worker("127.0.0.1:0", lambda inputs: inputs) as survivor:
        client = fw.Client([doomed.stdout.readline().strip(), survivor.address])
        call = client.call_async({}, worker=0)
        assert doomed.stdout.readline() == "called\n"
        doomed.kill()
        for _ in range(2):
            with pytest.raises(fw.PeerLost, match="worker 0"):
                call.wait()
        assert [client.call({"n": n})["n"] for n in range(3)] == [0, 1, 2]
        assert client.live_workers() == [1]


def test_ctrl_c_ends_a_call_and_the_process_exits_with_its_worker_busy(spawn):
    process = spawn(STUCK.format("fw.Client([worker.address]).call({})"))
    assert process.stdout.readline() and process.stdout.readline() == "called\n"
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "interrupted\n"
    assert process.wait() == 0


@pytest.mark.torch
def test_tensors_of_types_that_numpy_lacks_come_back_as_tensors():
    import torch

    sent = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    with fw.Worker("127.0.0.1:0", lambda inputs: {"y": inputs["x"] + 1}) as worker:
        assert torch.equal(fw.Client([worker.address]).call({"x": sent})["y"], sent + 1)


def test_a_result_that_ctrl_c_cut_short_is_given_at_the_next_wait(monkeypatch):
    with fw.Worker("127.0.0.1:0", dict) as worker, fw.Client([worker.address]) as client:
        pending = client.call_async({"x": 7})

        def interrupted(handle):
            fw._service.Owned(handle).close()
            raise KeyboardInterrupt

        client.call({})
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(fw._service, "_unpack", interrupted)
            pending.wait()
        assert pending.wait() == pending.wait() == {"x": 7}


def test_a_workers_wait_that_was_interrupted_waits_again():
    with fw.Worker("127.0.0.1:0", dict) as worker:
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            worker.wait()
        signal.signal(signal.SIGALRM, previous)
        with pytest.raises(fw.Timeout):
            worker.wait(0.01)


def test_a_worker_that_is_closed_while_the_interpreter_exits_does_not_hold_it(spawn):
    code = """
        def serving():
            with fw.Worker("127.0.0.1:0", dict):
                yield
        suspended = serving()
        next(suspended)
    """
    assert spawn(code).wait(timeout=PATIENCE) == 0
