"""Futures, lists and notices as a C program sees them."""

import ctypes
import os
import select
from ctypes import c_bool, c_int32, c_size_t, c_uint64

import numpy as np
import pytest

import farwrite as fw
from conftest import PATIENCE
from farwrite import _header
from farwrite._header import FW_CLOSED, FW_INVALID_ARGUMENT, FW_OK
from farwrite._native import declare_plain


class Library:
    def __getattr__(self, name):
        return declare_plain(f"fw_{name}")


c = Library()


class Loop:
    def __init__(self):
        self.handle, self.descriptor = c_uint64(), c_int32()
        assert c.event_loop_new(self.handle, self.descriptor) == FW_OK

    def start(self, twin, *arguments):
        future = c_uint64()
        assert twin(*arguments, self.handle, future) == FW_OK, c.last_error()
        return future.value

    def is_readable(self, timeout):
        poller = select.poll()
        poller.register(self.descriptor.value, select.POLLIN)
        return bool(poller.poll(timeout * 1000))

    def take(self, capacity):
        futures, count = (c_uint64 * capacity)(), c_size_t()
        assert c.event_loop_take_woken(self.handle, futures, capacity, count) == FW_OK
        return futures[: count.value]


@pytest.fixture
def loop():
    loop = Loop()
    yield loop
    assert c.free(loop.handle) == FW_OK
    with pytest.raises(OSError):
        os.fstat(loop.descriptor.value)


def poll(future):
    done = c_bool()
    return c.future_poll(future, done), done.value


def test_the_descriptor_is_readable_while_a_future_is_woken(loop):
    with fw.Node() as node:
        flag, value = node.pool.alloc("flag", 0, "u1"), c_uint64()
        future = loop.start(c.segment_wait_async, flag._handle, 0, 1, 0, -1, value)
        # A wait asks to be polled again for a moment before it sleeps.
        assert poll(future) == (FW_OK, False)
        while loop.is_readable(0.05):
            assert loop.take(8) == [future] and poll(future) == (FW_OK, False)
        flag.notify(0)
        assert loop.is_readable(PATIENCE) and loop.take(0) == [] and loop.is_readable(0)
        assert loop.take(8) == [future] and not loop.is_readable(0) and value.value == 0
        assert poll(future) == poll(future) == (FW_OK, True) and value.value == 1
        assert c.free(future) == FW_OK and poll(future) == (FW_CLOSED, True)


def test_freeing_a_handle_ends_its_futures_and_a_freed_future_is_never_taken(loop):
    with fw.Node() as node:
        peer, places = node.connect(node.address), [c_uint64(), c_uint64()]
        kept, freed = (loop.start(c.peer_segment_async, peer._handle, b"no", -1, place) for place in places)
        assert poll(kept) == poll(freed) == (FW_OK, False)
        peer._free()
        assert c.free(freed) == FW_OK
        assert loop.take(8) == [kept] and poll(kept) == (FW_CLOSED, True)
        assert c.free(kept) == FW_OK


def test_one_future_posts_several_operations(loop):
    with fw.Node(transport="tcp") as node:
        far, peer, data = node.pool.alloc("x", 4, "u1"), node.connect(node.address), ctypes.create_string_buffer(b"ab")
        q, remote, local = peer.queue(), peer.segment("x"), (ctypes.addressof(data), 0, 0, 2, _header.FW_UINT8, 0)
        kinds = {_header.FW_WRITE: 0, _header.FW_WRITE_NOTIFY: 2}
        operations = b"".join(
            _header.fw_operation.pack(kind, 0, remote._handle, at, *local) for kind, at in kinds.items()
        )
        future = loop.start(c.queue_post_async, q._handle, operations, 2, -1, None)
        while (outcome := poll(future)) == (FW_OK, False):
            assert loop.is_readable(PATIENCE) and loop.take(1) == [future]
        assert (outcome, c.free(future), far.wait(0), far.array.tobytes()) == ((FW_OK, True), FW_OK, 1, b"abab")


def test_bad_arguments_are_named_and_start_nothing(loop):
    with fw.Node() as node:
        far, peer = node.pool.alloc("x", (2, 2), "u1"), node.connect(node.address)
        q, remote, ones, indices = peer.queue(), peer.segment("x"), np.ones(4, np.uint8), np.zeros(2, np.int64)
        local, at = _header.fw_buffer.pack(ones.ctypes.data, 0, 0, 4, _header.FW_UINT8, 0), indices.ctypes.data
        out, future = c_uint64(), c_uint64()

        def blocks(local=local, near=at, count=1, counter=-1):
            return c.queue_write_blocks(q._handle, local, near, count, remote._handle, at, 1, 0, counter, -1, None)

        cases = {
            b"the local memory is a null pointer": lambda: blocks(local=None),
            b"local indices is a null pointer": lambda: blocks(near=None),
            b"not aligned to 8 bytes": lambda: blocks(near=at + 1),
            b"cannot have 4611686018427387904 elements": lambda: blocks(count=1 << 62),
            b"-2 is neither a counter": lambda: blocks(counter=-2),
            b"the notice is a null pointer": lambda: c.queue_send_notice(q._handle, None, 1, -1),
            b"new handle is a null pointer": lambda: c.node_try_read_notice(node._handle, out, None),
            b"is a node, not a loop": lambda: c.node_accept_async(node._handle, -1, out, node._handle, future),
            b"is a peer, not a node": lambda: c.node_accept_async(peer._handle, -1, out, loop.handle, future),
            b"not -2": lambda: c.node_accept_async(node._handle, -2, out, loop.handle, future),
            b"no ticket 9": lambda: c.queue_wait_async(q._handle, 9, -1, loop.handle, future),
            b"is a node, not a future": lambda: poll(node._handle)[0],
            b"is a queue, not a": lambda: c.pending_ready_async(q._handle, -1, loop.handle, future),
            b"futures is a null pointer": lambda: c.event_loop_take_woken(loop.handle, None, 1, c_size_t()),
            b"descriptor is a null pointer": lambda: c.event_loop_new(out, None),
        }
        for message, call in cases.items():
            assert call() == FW_INVALID_ARGUMENT and message in c.last_error(), c.last_error()
            assert not c.last_error_is_released() and out.value == future.value == 0
        node.pool.release("x").wait()
        assert blocks() == FW_INVALID_ARGUMENT and c.last_error_is_released() and not far.array.any()
