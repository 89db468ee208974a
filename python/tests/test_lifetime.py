"""Memory stays alive while anything needs it, whatever is collected first, and no longer."""

import gc
import itertools
import threading
import weakref

import numpy as np
import pytest

import farwrite as fw
from conftest import PATIENCE


def watch(array):
    freed = threading.Event()
    weakref.finalize(array, freed.set)
    return freed


def test_a_view_outlives_its_segment_its_name_and_its_node(transport):
    with fw.Node(transport=transport) as node:
        views = [node.pool.alloc("a", 1 << 22, "uint8").array[5:], node.pool.register("b", np.zeros(1 << 20)).array]
        for view, name in zip(views, "ab", strict=True):
            view[:] = 7
            node.pool.release(name).wait()
        node.pool.alloc("a", 1 << 22, "uint8")
    del node
    gc.collect()
    assert all((view == 7).all() for view in views)


def test_a_registration_keeps_its_array_until_it_is_released(link):
    owner, peer = link
    array = np.zeros(1 << 16)
    freed = watch(array)
    owner.pool.register("x", array)
    del array
    gc.collect()
    peer.push({"x": np.ones(1 << 16)})
    assert not freed.is_set() and owner.pool.find("x").array.all()
    owner.pool.release("x")
    assert freed.wait(PATIENCE)


def test_an_array_is_let_go_when_its_registration_fails_or_its_node_is_collected():
    node, arrays = fw.Node(), [np.zeros(1), np.zeros(2)]
    registered, refused = map(watch, arrays)
    node.pool.register("x", arrays.pop(0))
    with pytest.raises(fw.InvalidArgument):
        node.pool.register("x", arrays.pop(0))
    gc.collect()
    assert refused.wait(PATIENCE) and not registered.is_set()
    del node
    assert registered.wait(PATIENCE)


def test_an_operation_keeps_a_source_that_was_dropped_and_released(new_node):
    owner, writer = new_node(), new_node()
    target, peer = owner.pool.alloc("target", 1 << 18, "int64"), writer.connect(owner.address)
    queue = peer.queue()
    queue.write(writer.pool.register("source", np.arange(1 << 18)), peer.segment("target"), notify=0)
    writer.pool.release("source")
    gc.collect()
    target.wait(0)
    assert np.array_equal(target.array, np.arange(1 << 18))


def test_a_queue_works_whichever_other_objects_go_first():
    with fw.Node() as owner:
        target = owner.pool.alloc("target", 1, "uint8")
        for count, order in enumerate(itertools.permutations(range(3)), 1):
            objects = [fw.Node()]
            objects += [objects[0].pool, objects[0].connect(owner.address)]
            queue, remote = objects[2].queue(), objects[2].segment("target")
            for index in order:
                objects[index] = None
            queue.write(bytes([count]), remote, notify=0)
            del queue
            assert target.wait(0, count) == target.array[0] == count


EXITS = """
    import threading
    node = fw.Node(transport=sys.argv[1])
    segment = node.pool.register("big", np.zeros(1 << 24, np.uint8))
    peer = node.connect(sys.argv[2])
    threading.Thread(target=segment.wait, args=(1,), daemon=True).start()
    segment.wait(0)
    tx = peer.connect_tx(1, 3, "uint8")
    tx.write_remote(b"bye")
    cycle = [node, tx, segment.array]
    cycle.append(cycle)
"""


def test_the_interpreter_exits_cleanly_under_a_peers_writes_and_delivers_its_messages(new_node, spawn, transport):
    node = new_node()
    process = spawn(EXITS, transport, node.address)
    peer = node.accept()
    queue, remote, block = peer.queue(), peer.segment("big"), bytes(1 << 16)
    with pytest.raises(fw.PeerLost):
        for offset in itertools.cycle(range(0, 1 << 24, 1 << 16)):
            queue.write(block, remote, offset, notify=0)
    assert (process.communicate(timeout=PATIENCE), process.returncode) == (("", ""), 0)
    assert peer.connect_rx(1, 3, "uint8").read_remote().tobytes() == b"bye"
