"""Other libraries' arrays and buffers as sources, as registered memory, and as views of segments."""

import gc
import mmap

import numpy as np
import pytest

import farwrite as fw
from conftest import PATIENCE


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)


def test_an_object_with_only_dlpack_is_registered_pushed_and_pulled(link):
    (owner, peer), values = link, np.arange(12, dtype=np.complex64).reshape(3, 4) * 1j
    target, back = np.zeros_like(values), np.zeros((4, 3), np.complex64).T
    owner.pool.register("w", OnlyDLPack(target))
    gc.collect()
    peer.push({"w": OnlyDLPack(values)})
    peer.pull({"w": OnlyDLPack(back)})
    assert np.array_equal(target, values) and np.array_equal(back, values)
    back.flags.writeable = False
    with pytest.raises(fw.InvalidArgument, match="read-only"):
        peer.pull({"w": OnlyDLPack(back)})


@pytest.mark.parametrize("view", [np.asarray, np.from_dlpack])
def test_a_segment_is_an_array_that_outlives_its_node(view):
    with fw.Node() as node:
        segment = node.pool.alloc("w", (2, 3), np.int16)
        whole, part, copied = view(segment), view(segment.slice(1, 3)), np.array(segment)
        segment.array[...] = 7
    del node, segment
    gc.collect()
    assert (whole.dtype, whole.tolist(), part.tolist()) == (np.int16, [[7] * 3] * 2, [7, 7]) and not copied.any()


def test_registered_memory_cannot_be_resized_or_closed(link):
    owner, peer = link
    array, mapped, grown = np.zeros(4096, np.uint8), mmap.mmap(-1, 4096), bytearray(4096)
    memories = {"array": array[:], "mapped": np.ndarray(4096, np.uint8, mapped), "grown": grown}
    for name in list(memories):
        owner.pool.register(name, memories.pop(name))
    for free in (lambda: array.resize(1 << 20, refcheck=False), mapped.close, grown.clear):
        with pytest.raises((ValueError, BufferError)):
            free()
    peer.push(dict.fromkeys(("array", "mapped", "grown"), b"x" * 4096))
    assert array.tobytes() == mapped[:] == grown == b"x" * 4096


def test_jax_arrays_and_arrow_buffers_are_moved_and_never_written(spawn):
    # JAX starts threads that a later fork in this process would trip over.
    process = spawn("""
        import jax.numpy as jnp, pyarrow, pytest
        weights, buffer = jnp.arange(6, dtype=jnp.bfloat16), pyarrow.py_buffer(bytes([1, 200]))

        def body(job):
            slot, raw = job.pool.alloc("w", 6, "bfloat16"), job.pool.alloc("raw", 2, "uint8")
            job.pool.register("r", weights, read_only=True), job.pool.register("b", buffer, read_only=True)
            job.barrier()
            peer, copy = job.peer(1 - job.rank), job.pool.alloc("copy", 6, "bfloat16")
            peer.push({"w": weights, "raw": buffer})
            job.broadcast(copy if job.rank else weights, 0)
            with pytest.raises(fw.InvalidArgument, match="read-only"):
                peer.pull({"r": weights})
            job.barrier()
            return jnp.from_dlpack(copy if job.rank else slot).tolist(), raw.array.tolist()

        with pytest.warns(RuntimeWarning, match="resizable=False"):
            fw.Node().pool.register("grows", pyarrow.allocate_buffer(8, resizable=True))
        print(fw.Job.local(2, body))
    """)
    out, err = process.communicate(timeout=PATIENCE)
    assert out == f"{[([0.0, 1.0, 2.0, 3.0, 4.0, 5.0], [1, 200])] * 2}\n", err


def test_a_reduce_scatter_may_write_into_its_own_input(ranks):
    def body(job):
        for count in (7, 30_011):
            share = job.share(count)
            for start in (share.start, 0, 1):
                values = np.arange(count, dtype=np.float64) * (job.rank + 1)
                out = job.reduce_scatter(values, values[start : start + share.stop - share.start])
                assert np.array_equal(out, 6 * np.arange(count)[share])
        gathered = np.full((3, 20_000), float(job.rank))
        job.allgather(gathered[job.rank], gathered)
        assert (gathered == np.arange(3)[:, None]).all()

    ranks(3, body)
