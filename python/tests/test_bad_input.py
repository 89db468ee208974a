"""Bad input raises an exception that names the cause, moves no byte, and leaves everything usable."""

import copy
import types

import numpy as np
import pytest

import farwrite as fw


class OnTheGpu:
    __cuda_array_interface__ = {"version": 3}


def ones(shape=4, dtype=np.float32):
    return np.ones(shape, dtype)


def read_only():
    return np.frombuffer(bytes(16), np.float32)


@pytest.fixture
def it():
    with fw.Job.from_env(transport="shm") as job:
        w, words, peer = job.pool.alloc("w", 4, "float32"), job.pool.alloc("words", 2, "uint64"), job.peer(0)
        ring = job.connect_to(0, 0, 1, 4, "float32")
        yield types.SimpleNamespace(
            **{"job": job, "pool": job.pool, "peer": peer, "w": w, "words": words, "tx": ring.tx, "rx": ring.rx},
            **{"q": peer.queue(), "remote": peer.segment("w"), "remote_words": peer.segment("words")},
        )


MISTAKES = {
    # Types and shapes.
    "q.write(ones(4, 'float64'), remote)": "holds float32, not float64",
    "q.write(ones(4, 'int32'), remote)": "holds float32, not int32",
    "q.write(bytes(16), remote)": "holds float32, not uint8",
    "q.write(words, remote)": "holds float32, not uint64",
    "q.write(ones(4, '>f4'), remote)": "byte order",
    "q.write([1.0], remote)": "not list",
    "q.write(ones(), w)": "peer.segment",
    "q.write(ones(5), remote)": "0..5 is out of bounds",
    "q.write(ones(2), remote, 3)": "3..5 is out of bounds",
    "q.read(remote, ones(4, 'int32'))": "holds float32, not int32",
    "q.fetch_add(remote, 0, 1)": "atomics need uint64 or int64",
    "q.fetch_add(remote_words, 2, 1)": "2..3 is out of bounds",
    "tx.write_remote(ones(2, 'float64'))": "holds float32, not float64",
    "tx.write_remote(ones(5))": "5 elements does not fit",
    "rx.read_remote(out=ones(4, 'int32'))": "holds float32, not int32",
    "peer.push({'w': ones(), 'words': ones(2, 'int64')})": "holds uint64, not int64",
    "peer.push({'w': ones(), 'other': ones()})": '"other"',
    "peer.push({'w': ones((2, 2))})": r"shape \[4\].*\[2, 2\]",
    "peer.push({('w', 3): ones(2)})": r"starting at \[3\]",
    "peer.push({('w', (0, 0)): ones(2)})": "cannot start at",
    "peer.push({'w': ones()}, notify=('w', 16))": "no counter 16",
    "peer.push({'w': ones()}, notify='w')": r"\(name, counter\)",
    "peer.push({7: ones()})": "key must be a name",
    "peer.push([ones()])": "mapping",
    "peer.push({'w': np.ones(4, 'f4,u1')['f0']})": "not whole elements",
    "pool.alloc('x', 1, 'datetime64[s]')": "datetime64.* is not supported",
    "pool.alloc('x', 1, None)": "None is not supported",
    "pool.alloc('w', 5, 'float32')": "already published",
    "pool.register('x', np.array([None]))": "object is not supported",
    "pool.register('x', np.ones(9, 'u1')[1:].view('f4'))": "not aligned",
    "w.wait(0, peer=q)": "is a queue, not a peer",
    "pool.alloc('x', 1, 'float8_e5m2').slice(0, 2)": "out of bounds",
    # Read-only, strided and device memory.
    "q.read(remote, read_only())": "read-only",
    "q.read(remote, ones(8)[::2])": "strided",
    "q.write(ones((2, 2)).T, remote)": "strided",
    "q.write(OnTheGpu(), remote)": "CUDA",
    "rx.read_remote(out=read_only())": "read-only",
    "pool.register('x', b'abc')": "read-only",
    "pool.register('x', ones(8)[::2])": "strided",
    "peer.pull({'w': read_only()})": "'w' is read-only",
    "peer.pull({'w': np.lib.stride_tricks.as_strided(ones(), strides=(0,))})": "stride of 0",
    # Numbers that ctypes would wrap.
    "q.write(ones(1), remote, -1)": "offset is negative",
    "q.write(ones(), remote, 2**64)": "offset is too large",
    "q.write(ones(1), remote, 2**62)": "out of bounds",
    "q.write(ones(1), remote, 1.0)": "offset must be an integer",
    "q.write(ones(), remote, notify=2**32)": "notify is too large",
    "q.write(ones(), remote, notify=False)": "not bool",
    "q.write(w, remote, notify=-1)": "notify is negative",
    "q.fetch_add(remote_words, 0, -1)": "amount is negative",
    "q.fetch_add(remote_words, 2**61, 1)": "out of bounds",
    "q.compare_swap(remote_words, 0, 0, 2**64 + 1)": "new is too large",
    "q.wait(99)": "no ticket 99",
    "q.flush(timeout=-1)": "timeout",
    "q.flush(timeout=float('nan'))": "timeout",
    "w.wait(2**32)": "counter is too large",
    "w.wait(0, 10**5000)": "count is too large",
    "pool.alloc('x', (2, -1), 'uint8')": "negative",
    "pool.alloc('x', (2**32, 2**32), 'uint8')": "too large",
    "pool.alloc('x', 1, 'uint8', counters=2**32)": "counters is too large",
    "peer.push({('w', -1): ones(1)})": "negative",
    "job.peer(-1)": "rank is negative",
    "job.peer(1)": "no rank 1",
    "job.connect_tx(0, 2**63, 1, 'uint8')": "tag is too large",
    "job.connect_rx(0, 2, -1, 'uint8')": "capacity is negative",
    # Text.
    r"pool.find('w\0x')": "NUL",
    r"pool.release('w\0x')": "NUL",
    r"peer.segment('w\0x')": "NUL",
    r"peer.push({'w\0x': ones()})": "NUL",
    r"peer.push({'\udc80': ones()})": "UTF-8",
    "pool.find(b'w')": "must be a str",
    "pool.alloc('x' * 2000, 1, 'uint8')": "limit of 1024",
    "fw.Node(transport='rdma')": "rdma",
    "fw.Node(timeout=-1)": "timeout",
    "fw.Node(tiemout=1)": '"tiemout" is not a setting',
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_and_has_no_effect(it, mistake):
    with pytest.raises(fw.InvalidArgument, match=MISTAKES[mistake]):
        eval(mistake, globals(), vars(it))
    it.q.flush()
    assert not it.w.array.any() and not it.words.array.any() and it.w.count(0) == 0
    it.q.write(ones(), it.remote, notify=0)
    it.tx.write_remote(ones(1))
    assert it.w.wait(0) == 1 and it.w.array.all() and it.rx.read_remote().tolist() == [1]


@pytest.mark.parametrize(
    ("closed", "use"),
    [
        ("q", "q.write(ones(), remote)"),
        ("q", "q.flush()"),
        ("tx", "tx.write_remote(ones())"),
        ("rx", "rx.read_remote()"),
        ("peer", "peer.queue()"),
        ("job", "job.peer(0)"),
        ("job", "job.barrier()"),
        ("job", "job.node.accept()"),
        ("job", "pool.alloc('x', 1, 'uint8')"),
        ("job", "peer.push({'w': ones()})"),
        ("job", "q.write(ones(), remote)"),
        ("job", "tx.write_remote(ones())"),
        ("job", "w.wait(0)"),
    ],
)
def test_use_after_close_says_so(it, closed, use):
    getattr(it, closed).close()
    getattr(it, closed).close()
    with pytest.raises(fw.Closed, match="closed"):
        eval(use, globals(), vars(it))


def test_a_handle_cannot_be_copied(it):
    with pytest.raises(TypeError, match="Queue cannot be pickled or copied"):
        copy.copy(it.q)
