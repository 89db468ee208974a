"""GPU memory, on the stand-in for the CUDA driver. `ci/gpu` runs these."""

import asyncio
import gc
import sys
import traceback
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import farwrite as fw
from conftest import PATIENCE, comes_true
from cuda_array import CudaArray, Stream
from farwrite import _dlpack, _native

pytestmark = pytest.mark.gpu
ROUTES = {"shm": "ipc", "tcp": "staged"}


def on_host(segment):
    values = np.empty(segment.shape, segment.dtype)
    segment.copy_to(values)
    return values


def test_allocated_memory_is_written_and_exported_on_its_device(link, transport):
    owner, peer = link
    w, host = owner.pool.alloc("w", (3, 4), np.float32, device="cuda:1"), owner.pool.alloc("host", 1, np.uint8)
    remote, values = peer.segment("w"), np.arange(12, dtype=np.float32).reshape(3, 4)
    assert (w.device, remote.route) == ("cuda:1", ROUTES[transport])
    assert (host.device, peer.segment("host").route) == ("cpu", None)
    peer.queue().write(values, remote, notify=0)
    w.wait(0)
    exported, found = _dlpack.take(w), np.empty_like(values)
    Stream(1).copy(found.ctypes.data, exported.address, found.nbytes)
    assert (exported.device, exported.shape, w.__dlpack_device__()) == (1, (3, 4), (2, 1))
    assert (found == values).all() and (on_host(w) == values).all()


def test_a_registered_array_is_kept_until_its_release_is_over(link):
    owner, peer = link
    array = CudaArray(np.zeros(100, np.int16), ordinal=2)
    segment, queue = owner.pool.register("a", array), peer.queue()
    queue.write(CudaArray(np.arange(100, dtype=np.int16)), peer.segment("a"), notify=0)
    segment.wait(0)
    assert segment.device == "cuda:2" and (array.get() == np.arange(100)).all()
    alive = weakref.ref(array)
    del array, segment
    gc.collect()
    assert alive() is not None
    owner.pool.release("a").wait()
    assert comes_true(lambda: gc.collect() is None or alive() is None)


def test_every_call_takes_an_array_that_is_not_registered(link):
    owner, peer = link
    values = np.arange(24, dtype=np.float32).reshape(6, 4)
    w, queue = owner.pool.alloc("w", (6, 4), np.float32, device=0), peer.queue()
    remote, out = peer.segment("w"), CudaArray(np.zeros_like(values))
    queue.write_blocks(CudaArray(values), CudaArray(np.array([0, 1])), remote, [5, 3])
    queue.read_blocks(remote, [3, 5], out, [2, 4])
    assert (out.get()[[2, 4]] == values[[1, 0]]).all()
    peer.push({"w": CudaArray(values.T, view=np.transpose)})
    queue.read(remote, out)
    assert (out.get() == values).all()
    strided = CudaArray(np.zeros((2, 8), np.float32), view=lambda array: array[:, ::2])
    peer.pull({("w", (1, 0)): strided})
    assert (strided.get() == values[1:3]).all()

    async def in_a_task():
        await queue.write_async(CudaArray(values + 1), remote, notify=0)
        await w.wait_async(0)
        await queue.read_async(remote, out)

    asyncio.run(in_a_task())
    assert (out.get() == values + 1).all()


def test_channels_collectives_and_tables_take_gpu_memory(ranks):
    def rank(job):
        peer, values = job.peer(1 - job.rank), np.arange(1000, dtype=np.float32)
        tx, rx = peer.connect_tx(0, 1000, np.float32), peer.connect_rx(0, 1000, np.float32)
        tx.write_remote(CudaArray(values[:10] + job.rank, job.rank))
        out = CudaArray(np.zeros_like(values), job.rank)
        assert len(message := rx.read_remote(out=out)) == 10 and _dlpack.take(message).shape == (10,)
        assert (out.get()[:10] == values[:10] + 1 - job.rank).all()
        ours = CudaArray(values, job.rank)
        job.allreduce(ours)
        assert (ours.get() == 2 * values).all() and (job.allgather(ours) == 2 * values).all()
        job.all_to_all_async(ours, out).wait()
        assert (out.get() == np.tile(2 * values[job.share(1000)], 2)).all()
        with job.array_table("t", 1000, np.float32) as table:
            table.add(ours)
            job.barrier()
            table.get(out=out)
            assert (np.abs(out.get()) == 4 * values).all()
            job.barrier()

    ranks(2, rank)


def test_a_call_that_gives_up_leaves_its_tensor_alone_and_notifies_nothing(link):
    owner, peer = link
    w, queue = owner.pool.alloc("w", (4, 8), np.uint8, device="cuda:1"), peer.queue()
    w.copy_from(np.full(32, 50, np.uint8))
    remote, array = peer.segment("w"), CudaArray(np.zeros((4, 8), np.uint8))
    queue.read(remote, array)
    peer.pull({"w": array})
    calls = {
        "read": (queue, remote, array),
        "read_blocks": (queue, remote, [0], array, [1]),
        "write": (queue, array, remote, 0, 0),
        "write_blocks": (queue, array, [0], remote, [1], 0),
        "pull": (peer, {"w": array}),
        "push": (peer, {"w": array}, ("w", 0)),
    }
    stream = Stream(default=True)
    end = stream.keep_busy()
    try:
        for name, (subject, *arguments) in calls.items():
            with pytest.raises(fw.Timeout):
                getattr(subject, name)(*arguments, timeout=0.02)
            with pytest.raises(asyncio.TimeoutError):
                asyncio.run(asyncio.wait_for(getattr(subject, f"{name}_async")(*arguments), 0.02))
        stream.fill(array.address, 7, 32)
    finally:
        end.set()
    queue.flush()
    peer.push({}, notify=("w", 1))
    assert (array.get() == 7).all() and (on_host(w) == 50).all() and (w.count(0), w.count(1)) == (0, 1)
    peer.push({"w": array}, notify=("w", 0))
    assert (on_host(w) == 7).all() and w.count(0) == 1


def test_a_push_of_millions_of_short_runs_stops_at_its_deadline(link):
    owner, peer = link
    # 67 million runs. To end them before the deadline, a copy would have to take under 8 ns.
    values = np.ones((8192, 8192), np.uint8)
    owner.pool.alloc("w", values.shape, np.uint8, device=0)
    peer.push({"w": CudaArray(values)})
    with pytest.raises(fw.Timeout, match='the copies of "w"|a write to "w"'):
        peer.push({"w": CudaArray(values, view=np.transpose)}, timeout=0.5)


def test_a_type_that_numpy_lacks_is_copied_as_its_bits():
    with fw.Node() as node:
        w, bits = node.pool.alloc("w", 2, "bfloat16", device=0), np.zeros(2, np.uint16)
        w.copy_from(np.array([1, 2], np.uint16))
        w.copy_to(bits)
        assert bits.tolist() == [1, 2]


def as_torch(stream):
    cuda = SimpleNamespace(is_initialized=lambda: True, device_count=lambda: 1, current_stream=lambda _: stream)
    return {"torch": SimpleNamespace(cuda=cuda, Tensor=(), dtype=())}


def as_cupy(stream):
    return {"cupy": SimpleNamespace(cuda=SimpleNamespace(get_current_stream=lambda _: stream))}


def as_torch_beside_cupy(stream):
    return as_torch(stream) | as_cupy(Stream())


@pytest.mark.parametrize("framework", [as_torch, as_cupy, as_torch_beside_cupy])
def test_a_post_follows_the_frameworks_current_stream(new_node, framework, monkeypatch):
    owner, node, stream, array = new_node(), new_node(), Stream(), CudaArray(np.zeros(64, np.uint8))
    w, source = owner.pool.alloc("w", 64, np.uint8, device="cuda:0"), node.pool.register("source", array)
    peer = node.connect(owner.address)
    remote, queue = peer.segment("w"), peer.queue()
    queue.write(source, remote)
    queue.flush()
    with monkeypatch.context() as patch:
        for name, module in framework(stream).items():
            patch.setitem(sys.modules, name, module)
        for count, post in enumerate([lambda: queue.write(source, remote, notify=0), lambda: queue.notify(remote, 0)]):
            end = stream.keep_busy()
            try:
                stream.fill(array.address, 7, 64)
                post()
                with pytest.raises(fw.Timeout):
                    w.wait(0, count + 1, timeout=0.05)
            finally:
                end.set()
            w.wait(0, count + 1)
        queue.write(array, remote)
    assert (on_host(w) == 7).all() and array.streams_asked_for[0] == 1 and array.streams_asked_for[-1] == stream.ptr


def test_what_gpu_memory_cannot_do_is_an_error_that_names_the_cause(link, tmp_path):
    owner, peer = link
    w, ones = owner.pool.alloc("w", 2, np.uint64, device="cuda:0"), CudaArray(np.ones(2, np.uint64))
    elsewhere = CudaArray(np.ones(2, np.uint64))
    elsewhere.ordinal = 9
    for error, cause, call in [
        (fw.InvalidArgument, "no view from the host", lambda: w.array),
        (fw.InvalidArgument, "no view from the host", lambda: np.asarray(w.slice(0, 1))),
        (BufferError, "only in place", lambda: w.__dlpack__(dl_device=(1, 0))),
        (fw.InvalidArgument, "no atomics", lambda: w.fetch_add(0, 1)),
        (fw.InvalidArgument, "no atomics", lambda: peer.queue().fetch_add(peer.segment("w"), 0, 1)),
        (fw.InvalidArgument, "no cuda:9", lambda: owner.pool.alloc("x", 1, np.uint8, device="cuda:9")),
        (fw.InvalidArgument, "no cuda:9", lambda: _native.declare("fw_set_cuda_stream")(9, None)),
        (fw.InvalidArgument, "the source: there is no cuda:9", lambda: w.copy_from(elsewhere)),
        (fw.InvalidArgument, "CUDA memory.* on the CPU", lambda: fw.RecordWriter(tmp_path / "records").write(ones)),
        (fw.InvalidArgument, "not a device", lambda: owner.pool.alloc("x", 1, np.uint8, device="mps")),
        (fw.Exhausted, "out of memory", lambda: owner.pool.alloc("x", 1 << 40, np.uint8, device="cuda")),
        (fw.InvalidArgument, "counter", lambda: peer.queue().write(ones, peer.segment("w"), notify=16)),
        (fw.InvalidArgument, "counter", lambda: peer.push({"w": ones}, notify=("w", 16))),
        (fw.InvalidArgument, "no segment named", lambda: peer.push({"w": ones}, notify=("absent", 0))),
        (fw.InvalidArgument, "has 2 elements", lambda: w.copy_to(np.empty(3, np.uint64))),
    ]:
        with pytest.raises(error, match=cause) as caught:
            call()
        # A debugger reads no device pointer.
        traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    assert owner.pool.names() == ["w"] and not on_host(w).any() and repr(w).endswith("on cuda:0>")


def finish(process):
    out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, err
    return out, err


ALLOCATES = """
    node = fw.Node()
    try:
        node.pool.alloc("w", 1, np.uint8, device="cuda:0")
    except fw.Unavailable as error:
        print(error)
    node.pool.alloc("w", 1, np.uint8)
"""


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"STAND_IN_VERSION": "11080"}, "CUDA 11.8, and farwrite needs 12.0"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "CUDA_ERROR_NO_DEVICE"),
    ],
)
def test_a_driver_that_cannot_start_is_named_and_host_memory_goes_on(spawn, variables, cause):
    assert cause in finish(spawn(ALLOCATES, **variables))[0]


def test_a_driver_that_cannot_be_loaded_is_named(spawn, tmp_path):
    (tmp_path / "libcuda.so.1").touch()
    assert "cannot load the CUDA driver" in finish(spawn(ALLOCATES, LD_LIBRARY_PATH=str(tmp_path)))[0]


def test_the_driver_is_loaded_at_the_first_use_of_a_gpu_and_does_not_survive_fork(spawn):
    code = """
        node = fw.Node()
        node.pool.alloc("host", 1, np.uint8)
        node.connect(node.address).push({"host": np.ones(1, np.uint8)})
        assert "libcuda" not in open("/proc/self/maps").read()
        w = node.pool.alloc("w", 1, np.uint8, device="cuda:0")
        if os.fork() == 0:
            child = fw.Node()
            host, peer = child.pool.alloc("host", 1, np.uint8), child.connect(child.address)
            peer.queue().notify(peer.segment("host"), 0)
            host.wait(0)
            for call in (
                lambda: child.pool.alloc("w", 1, np.uint8, device=0),
                lambda: w.copy_to(bytearray(1)),
                lambda: w.tensor,
                w.__dlpack__,
                w.slice(0, 1).__dlpack__,
            ):
                try:
                    call()
                except fw.Error as error:
                    print(error)
            sys.exit()
        assert os.wait()[1] == 0
        w.copy_from(np.ones(1, np.uint8))
    """
    lines = finish(spawn(code))[0].splitlines()
    assert len(lines) == 5 and all("fork" in line for line in lines)


def test_an_exit_waits_for_unpinning_before_the_driver_ends(spawn):
    code = """
        import ctypes
        sys.path.append(sys.argv[1])
        from cuda_array import Stream, call
        node = fw.Node(transport="tcp", gpu_route="staged")
        w, peer = node.pool.alloc("w", 8, np.uint8, device=0), node.connect(node.address)
        queue = peer.queue()
        queue.write(np.ones(8, np.uint8), peer.segment("w"))
        queue.flush()
        call(0, "cuLaunchHostFunc", Stream().ptr, ctypes.CDLL(None).usleep, 200_000)
        queue.close()
        print(ctypes.CDLL("libcuda.so.1").stand_in_calls(b"cuMemHostRegister_v2") > 0)
    """
    assert finish(spawn(code, Path(__file__).parent, STAND_IN_ENDS_IDLE="1"))[0] == "True\n"


def test_a_list_works_on_a_driver_that_has_no_batches(spawn):
    code = """
        node = fw.Node()
        w, peer = node.pool.alloc("w", (4, 2), np.uint8, device=0), node.connect(node.address)
        source = np.arange(8, dtype=np.uint8).reshape(4, 2)
        peer.queue().write_blocks(source, [0, 2], peer.segment("w"), [3, 1], notify=0)
        w.wait(0)
        w.copy_to(found := np.empty(8, np.uint8))
        print(*found)
    """
    assert finish(spawn(code, STAND_IN_VERSION="12000"))[0] == "0 0 4 5 0 0 0 1\n"


def test_a_slower_route_is_logged_once_with_its_reason_and_one_that_is_asked_for_is_kept(spawn):
    owner = fw.Node(transport="shm")
    segments = [owner.pool.alloc(f"w{index}", 8, np.uint8, device="cuda:1") for index in range(3)]
    code = """
        peer = fw.Node(transport="shm", gpu_route=sys.argv[2]).connect(sys.argv[1])
        try:
            print(*{peer.segment(f"w{index}").route for index in range(3)})
            peer.push({"w2": np.full(8, len(sys.argv[2]), np.uint8)})
        except fw.Unavailable as error:
            print(error)
    """

    def visit(route, gpus="0"):
        return finish(spawn(code, owner.address, route, CUDA_VISIBLE_DEVICES=gpus))

    with owner:
        out, err = visit("auto")
        assert out == "staged\n" and err.count("staged through the host") == 1 and "CUDA_VISIBLE_DEVICES" in err
        assert (on_host(segments[2]) == 4).all()
        assert visit("auto", gpus="3,1") == ("ipc\n", "") and visit("staged", gpus="1") == ("staged\n", "")
        assert "the ipc route was asked for" in visit("ipc")[0]
        assert "connected over shm" in visit("gpudirect")[0]


@pytest.mark.parametrize("on_host", [False, True])
def test_weights_go_between_any_mix_of_gpu_and_host_memory(new_node, on_host):
    whole, nodes = np.arange(6000, dtype=np.float32).reshape(60, 100), [new_node(), new_node()]
    publishers = [fw.Publisher(node, "w", on_host=on_host) for node in nodes]
    subscriber = fw.Subscriber(new_node(), "w", [node.address for node in nodes])
    columns, rows = CudaArray(np.zeros((60, 30), np.float32), 2), np.zeros((4, 100), np.float32)
    wanted = {"m": [fw.Shard(columns, (0, 70), whole.shape), fw.Shard(rows, (28, 0), whole.shape)]}
    for version in (1, 2, 3):
        halves = CudaArray(whole[:30] + version, 1), whole[30:] + version
        for rank, publisher in enumerate(publishers):
            publisher.publish(version, {"m": fw.Shard(halves[rank], (30 * rank, 0), whole.shape)})
        assert subscriber.fetch(wanted) == version
        assert (columns.get() == whole[:, 70:] + version).all() and (rows == whole[28:32] + version).all()
    devices = {nodes[0].pool.find(name).device for name in nodes[0].pool.names()}
    assert devices == ({"cpu"} if on_host else {"cpu", "cuda:1"})
