"""Ctrl-C in blocking calls, closing under a wait, and fork."""

import contextlib
import itertools
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farwrite as fw
from conftest import PATIENCE


@contextlib.contextmanager
def when_blocked(action):
    """Sends SIGINT again and again, and runs `action` in the handler once the main thread stays in one call."""
    places, over = [], threading.Event()

    def handler(number, frame):
        places.append((frame, frame.f_lasti))
        if not over.is_set() and "farwrite" in frame.f_globals["__name__"] and places[-3:] == places[-1:] * 3:
            over.set()
            action()

    def press():
        while not over.wait(0.005):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before, finger = signal.signal(signal.SIGINT, handler), threading.Thread(target=press)
    finger.start()
    try:
        yield
    finally:
        over.set()
        finger.join()
        signal.signal(signal.SIGINT, before)
        places.clear()


def interrupt(call, *arguments, **keywords):
    """Checks that the call runs handlers that return while it goes on waiting, and ends with one that raises."""
    with pytest.raises(KeyboardInterrupt), when_blocked(lambda: signal.default_int_handler(signal.SIGINT, None)):
        call(*arguments, **keywords)


def test_ctrl_c_ends_a_wait_for_another_rank_and_the_wait_can_be_tried_again(new_node):
    nodes = new_node(), new_node()
    job, other = (fw.Job.from_addresses(node, rank, [n.address for n in nodes]) for rank, node in enumerate(nodes))
    flag, peer, message = job.pool.alloc("flag", 0, "uint8"), job.peer(1), np.ones(8, np.uint8)
    rx, tx = job.connect_rx(1, 1, 8, "uint8"), job.connect_tx(1, 2, 8, "uint8")
    interrupt(job.node.accept)
    interrupt(flag.wait, 0)
    interrupt(flag.wait, 0, peer=peer)
    interrupt(flag.wait_any, [1, 1])
    interrupt(peer.segment, "late")
    interrupt(rx.read_remote)
    other_tx, other_rx = other.connect_tx(0, 1, 8, "uint8"), other.connect_rx(0, 2, 8, "uint8")
    interrupt(rx.read_remote, out=message)
    # A message this short is sent in one step, so no interruption can fall in its middle.
    interrupt(lambda: [tx.write_remote(message) for _ in itertools.count()])
    interrupt(job.barrier)

    other.pool.alloc("late", 1, "uint8")
    other_tx.write_remote(b"x")
    assert peer.segment("late").shape == (1,) and rx.read_remote().tobytes() == b"x"
    with ThreadPoolExecutor() as threads:
        last = threads.submit(lambda: (tx.write_remote(b"last"), job.barrier()))
        while len(other_rx.read_remote()) != 4:
            pass
        other.barrier()
        last.result()


def test_ctrl_c_ends_a_wait_to_connect_or_to_join(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent, fw.Node() as node:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        interrupt(node.connect, address)
        interrupt(fw.Job.from_env, rank=1, size=2, rendezvous=address, interface="lo")
    interrupt(fw.Job.from_env, rank=0, size=2, rendezvous=f"file:{tmp_path}/meet", interface="lo")


STOPS_ITSELF = """
    import signal
    node = fw.Node(transport=sys.argv[1])
    node.pool.register("plain", np.zeros(1 << 26, np.uint8))
    node.pool.register("words", np.zeros(1, np.uint64))
    looked_up = node.connect(sys.argv[2]).segment("mine")
    input()
    os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_ctrl_c_ends_each_call_that_waits_for_a_stopped_peer(new_node, spawn, transport):
    node = new_node()
    mine = node.pool.alloc("mine", 8, "uint8")
    process = spawn(STOPS_ITSELF, transport, node.address)
    peer = node.accept()
    plain, words, queues = peer.segment("plain"), peer.segment("words"), [peer.queue() for _ in range(7)]
    for queue in queues:
        queue.fetch_add(words, 0, 1)
    tx = peer.connect_tx(1, 8, "uint8")
    print(file=process.stdin, flush=True)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)

    interrupt(peer.names)
    interrupt(peer.find, "other")
    interrupt(peer.push, {"other": b"x"})
    interrupt(peer.pull, {"other": bytearray(1)})
    interrupt(peer.connect_tx, 2, 8, "uint8")
    interrupt(queues[0].fetch_add, words, 0, 1)
    interrupt(queues[1].compare_swap, words, 0, 0, 1)
    # A NIC does these for a process that is stopped.
    if transport != "verbs":
        interrupt(queues[2].write, bytes(plain.size), plain)
        interrupt(queues[3].read, plain, bytearray(8))
        interrupt(queues[4].wait, queues[4].read(plain, mine, wait=False))
        queues[5].write(b"x", plain)
        interrupt(queues[5].flush)
        interrupt(queues[5].close)
        queues[6].write(b"x", plain)
        if transport == "tcp":
            tx.write_remote(b"x")
            interrupt(tx.close)
        interrupt(node.pool.release("mine").wait)
        interrupt(peer.close)
        interrupt(node.close)
    process.kill()


def test_the_default_handler_raises_keyboard_interrupt(spawn):
    process = spawn("""
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with fw.Node() as node:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            node.pool.alloc("never", 0, "uint8").wait(0, timeout=float("inf"))
    """)
    assert process.communicate(timeout=PATIENCE)[1].endswith("KeyboardInterrupt\n")


def test_a_signal_handler_may_use_the_library_but_not_the_end_that_it_interrupted():
    with fw.Job.from_env() as job, job.connect_to(0, 0, 1, 1, "uint8") as ring:

        def handler():
            with pytest.raises(fw.InvalidArgument, match="signal handler"):
                ring.read_remote()
            ring.write_remote(b"x")

        with when_blocked(handler):
            assert ring.read_remote().tobytes() == b"x"


@pytest.mark.parametrize("closed", ["receiver", "node"])
def test_closing_from_another_thread_ends_a_wait(new_node, closed):
    node = new_node()
    rx = node.connect(node.address).connect_rx(1, 1, "uint8")
    with ThreadPoolExecutor() as threads:
        also_waiting, closer = threads.submit(rx.read_remote), (rx if closed == "receiver" else node).close
        with pytest.raises(fw.Closed), when_blocked(lambda: threads.submit(closer)):
            rx.read_remote()
        assert isinstance(also_waiting.exception(), fw.Closed)


def test_a_sender_is_tried_and_closed_while_another_thread_waits_on_it(new_node):
    node = new_node()
    peer = node.connect(node.address)
    tx, rx = peer.connect_tx(1, 1, "uint8"), peer.connect_rx(1, 1, "uint8")
    with ThreadPoolExecutor() as threads:
        for _ in range(256):
            tx.write_remote(b"x")
        done = []
        with (
            pytest.raises(fw.Closed),
            when_blocked(lambda: done.append(threads.submit(lambda: (tx.try_write_remote(b"y"), tx.close())))),
        ):
            tx.write_remote(b"z")
        assert done[0].result() == (False, None)
    assert b"".join(rx.read_remote().tobytes() for _ in range(256)) == b"x" * 256


def test_closing_a_sender_under_another_threads_write_delivers_the_earlier_messages(new_node, spawn, transport):
    node = new_node()
    code = """
        import signal
        node = fw.Node(transport=sys.argv[1])
        rx = node.connect(sys.argv[2]).connect_rx(1, 1 << 24, "uint8")
        rx.read_remote()
        os.kill(os.getpid(), signal.SIGSTOP)
        try:
            while True:
                print(rx.read_remote()[-1])
        except fw.Error:
            pass
    """
    process = spawn(code, transport, node.address)
    tx, written = node.accept().connect_tx(1, 1 << 24, "uint8"), []
    tx.write_remote(b"go")
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    with ThreadPoolExecutor() as threads:
        closing = []
        with pytest.raises(fw.Closed), when_blocked(lambda: closing.append(threads.submit(tx.close))):
            for number in range(100):
                tx.write_remote(np.full(1 << (24 if number > 9 else 12), number, np.uint8))
                written.append(str(number))
        process.send_signal(signal.SIGCONT)
        closing[0].exception()
    assert process.communicate(timeout=PATIENCE)[0].split() == written and len(written) >= 10


FORKS = """
    import signal, threading
    node = fw.Node(transport=sys.argv[1])
    peer = node.connect(sys.argv[2])
    q, remote, writing, forked = peer.queue(), peer.segment("count"), threading.Event(), threading.Event()

    def traffic():
        while not forked.is_set():
            q.fetch_add(remote, 0, 1)
            writing.set()

    thread = threading.Thread(target=traffic)
    thread.start()
    writing.wait()
    if os.fork() == 0:
        for use in (q.flush, peer.names, lambda: node.pool.alloc("x", 1, "uint8")):
            try:
                use()
            except fw.Closed as error:
                print("forked" in str(error))
        node.close()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with fw.Node(transport="tcp") as own:
            print(own.connect(own.address).names())
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                own.accept(timeout=float("inf"))
            except KeyboardInterrupt:
                sys.exit(0)
    print(os.wait()[1])
    if os.fork() == 0:
        input()
        print("outlived")
        sys.exit(0)
    forked.set()
    thread.join()
    q.notify(remote, 0)
    q.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_traffic_goes_on_past_forks_and_the_parents_death_is_noticed(new_node, spawn, transport):
    # So long that only a closed socket can tell of the death.
    node = new_node(liveness=100 * PATIENCE)
    count = node.pool.alloc("count", 1, "uint64")
    process = spawn(FORKS, transport, node.address)
    peer = node.accept()
    assert count.wait(0) == 1 and count.array[0] > 0
    with pytest.raises(fw.PeerLost):
        count.wait(1, peer=peer)
    assert process.communicate("\n", PATIENCE)[0].split() == ["True", "True", "True", "[]", "0", "outlived"]
