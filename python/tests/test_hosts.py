"""The programs that host the library: workers, gevent servers, sandboxes, and those that wait for signals."""

import platform
import sys
import textwrap

import pytest

import farwrite as fw
from conftest import PATIENCE

WORKER = """
    import multiprocessing, sys, threading, time
    import numpy as np, farwrite as fw
    kept = []

    def post(transport, first):
        node = fw.Node(transport=transport)
        kept.append(node.connect(first).connect_tx(1, 100, "uint8"))
        kept[0].write_remote(node.address.encode())
        job = fw.Job.from_addresses(node, 1, [first, node.address])
        kept.extend([job, table := job.array_table("sum", 1 << 14, servers=[0])])
        for number in range(40):
            kept[0].write_remote(bytes([number]) * 100)
            table.add_async(np.ones(1 << 14, np.float32))
        return job

    def work(ending, *arguments):
        if ending == "thread":
            return threading.Timer(0.1, post, arguments).start()
        job = post(*arguments)
        if ending == "drop":
            kept.clear()
        if ending == "exit":
            sys.exit(0)
        if ending in ("close", "leave"):
            getattr(job, ending)()

    if __name__ == "__main__":
        method, *arguments = sys.argv[1:]
        if method == "main":
            work(*arguments)
        else:
            worker = multiprocessing.get_context(method).Process(target=work, args=arguments)
            worker.start(), worker.join()
            sys.exit(worker.exitcode)
"""
ENDINGS = """main-return main-close main-leave fork-return fork-drop fork-exit fork-thread forkserver-return
    spawn-return""".split()


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_orderly_end_delivers_what_was_posted(new_node, spawn, transport, tmp_path, caplog, ending):
    node, script = new_node(), tmp_path / "worker.py"
    script.write_text(textwrap.dedent(WORKER))
    process = spawn(script, *ending.split("-"), transport, node.address)
    rx = node.accept().connect_rx(1, 100, "uint8")
    job = fw.Job.from_addresses(node, 0, [node.address, rx.read_remote().tobytes().decode()])
    table = job.array_table("sum", 1 << 14, servers=[0])
    assert (process.communicate(timeout=PATIENCE), process.returncode) == (("", ""), 0)
    assert [rx.read_remote()[99] for _ in range(40)] == list(range(40))
    with pytest.raises(fw.Closed):
        rx.read_remote()
    assert (table.get() == 40).all() and "lost" not in caplog.text


def test_a_record_file_that_is_open_at_exit_has_all_its_records(spawn, tmp_path):
    code = """
        import multiprocessing
        kept = []
        def work(path):
            kept.append(fw.RecordWriter(path))
            kept[-1].write(b"last")
        worker = multiprocessing.get_context("fork").Process(target=work, args=sys.argv[1:2])
        work(sys.argv[2]), worker.start(), worker.join()
    """
    paths = tmp_path / "worker", tmp_path / "main"
    assert spawn(code, *paths).communicate(timeout=PATIENCE) == ("", "")
    assert [list(fw.RecordReader(path)) for path in paths] == [[b"last"]] * 2


@pytest.mark.parametrize("order", ["patch; load", "load; patch"])
def test_nodes_jobs_and_workers_run_under_gevent(spawn, order):
    steps = {"patch": "import gevent.monkey as m; m.patch_all()", "load": "import farwrite as fw, numpy as np"}
    code = "\n".join(steps[step] for step in order.split("; ")) + textwrap.dedent("""
        import gevent, signal
        def body(job):
            job.allreduce(total := np.ones(1))
            return total.item()
        print(fw.Job.local(2, body))
        with fw.Worker("127.0.0.1:0", lambda inputs: inputs) as worker, fw.Client([worker.address]) as client:
            print(client.call({"x": np.arange(2)})["x"])
        with fw.Node() as node:
            flag = node.pool.alloc("flag", 0, "uint8")
            gevent.spawn_later(0.01, flag.notify, 0)
            print(gevent.get_hub().threadpool.apply(flag.wait, (0,)))
            signal.signal(signal.SIGALRM, signal.default_int_handler), signal.setitimer(signal.ITIMER_REAL, 0.1)
            try:
                flag.wait(1)
            except KeyboardInterrupt:
                print("interrupted")
    """)
    process = spawn("os.execv(sys.executable, [sys.executable, '-c', sys.argv[1]])", code)
    assert process.communicate(timeout=PATIENCE) == ("[2.0, 2.0]\n[0 1]\n1\ninterrupted\n", "")


def test_no_thread_of_the_library_takes_a_signal(spawn, tmp_path):
    code = """
        import signal, threading
        with fw.SampleWriter(sys.argv[1], {"x": "int64"}) as writer:
            [writer.write_sample({"x": number}) for number in range(99)]
        job, worker = fw.Job.from_env(), fw.Worker("127.0.0.1:0", lambda inputs: inputs)
        table, client, master = job.array_table("t", 1), fw.Client([worker.address]), fw.Master("127.0.0.1:0")
        table.add_async([1]), client.call({}), next(feeder := iter(fw.Feeder(sys.argv[1], 1)))
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        print(len(os.listdir("/proc/self/task")) > 10)
        os.kill(os.getpid(), signal.SIGTERM)
        print(signal.sigpending() == {signal.SIGTERM}, signal.sigwait({signal.SIGTERM}).name)
    """
    process = spawn(code, tmp_path / "samples")
    assert (process.communicate(timeout=PATIENCE), process.returncode) == (("True\nTrue SIGTERM\n", ""), 0)


SYSTEM_CALLS = {
    "memfd_create": (319, 279),
    "fallocate": (285, 47),
    "madvise": (28, 233),
    "membarrier": (324, 283),
    "prctl": (157, 167),
    "epoll_create1": (291, 20),
}
"""Their numbers on x86-64 and on aarch64."""

SANDBOX = """
    import ctypes, errno, struct
    LOAD, JUMP_IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 38, 22, 2
    test = [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 1, 0, int(sys.argv[1]))]
    rules = np.array([*test, (RETURN, 0, 0, ALLOW), (RETURN, 0, 0, FAIL | errno.EPERM)], "u2,u1,u1,u4")
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
    assert prctl(NO_NEW_PRIVILEGES, ctypes.c_ulong(1), zero, zero, zero) == 0
    assert prctl(SET_SECCOMP, ctypes.c_ulong(FILTER), struct.pack("HP", len(rules), rules.ctypes.data), zero, zero) == 0
    os.execv(sys.argv[2], sys.argv[2:])
"""


@pytest.fixture
def without(spawn):
    """`without(call, *command)` runs a command whose every use of that system call is refused."""

    def run(call, *command):
        process = spawn(SANDBOX, SYSTEM_CALLS[call][platform.machine() == "aarch64"], *command)
        out, err = process.communicate(timeout=PATIENCE)
        assert process.returncode == 0, err
        return out

    return run


@pytest.mark.parametrize("call", list(SYSTEM_CALLS)[:-1])
def test_a_job_runs_in_a_sandbox(without, command, call):
    code = """if True:
        import os, numpy as np, farwrite as fw
        with fw.Job.from_env() as job:
            own = job.pool.alloc("w", 1 << 22, np.float32)
            own.array[:] = 1
            job.peer(1 - job.rank).segment("w"), job.allreduce(own.slice(0, 50_000)), job.pool.release("w").wait()
            os.write(1, b"%d" % own.array[49_999])
    """
    assert without(call, command, "run", "-n", 2, "--", sys.executable, "-c", code) == "22"


def test_a_system_call_that_is_needed_and_refused_is_named_and_is_the_cause(without):
    code = """if True:
        import farwrite as fw
        try:
            fw.Node()
        except fw.Error as error:
            print(error, type(error.__cause__).__name__)
    """
    out = without("epoll_create1", sys.executable, "-c", code)
    assert "epoll_create" in out and out.endswith(" PermissionError\n")


def test_a_secret_is_its_bytes(spawn):
    with fw.Node(secret=b"\xff1") as node:
        code = "print(fw.Node().connect(sys.argv[1]).names())"
        same, other = (spawn(code, node.address, FARWRITE_SECRET=secret) for secret in ("\udcff1", "\udcfe1"))
        assert same.communicate(timeout=PATIENCE)[0] == "[]\n"
        assert "AccessDenied" in other.communicate(timeout=PATIENCE)[1]
        for secret in (b"\xfe1", "\ufffd1", repr(b"\xff1")):
            with fw.Node(secret=secret) as stranger, pytest.raises(fw.AccessDenied):
                stranger.connect(node.address)
