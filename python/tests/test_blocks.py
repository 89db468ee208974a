"""Lists of blocks."""

import array
import asyncio
import re

import numpy as np
import pytest

import farwrite as fw


def numbered(blocks, *shape, dtype=np.int32):
    return np.arange(1, 1 + blocks * np.prod(shape, dtype=int), dtype=dtype).reshape(blocks, *shape)


@pytest.mark.parametrize("far_kind", ["alloc", "register"])
def test_blocks_go_to_and_from_a_segment_a_slice_and_an_array(new_node, far_kind):
    owner, node = new_node(), new_node()
    zeros, values = np.zeros((8, 2, 3), np.int32), numbered(10, 2, 3)
    far = owner.pool.alloc("kv", zeros.shape, np.int32) if far_kind == "alloc" else owner.pool.register("kv", zeros)
    peer = node.connect(owner.address)
    q, remote, near = peer.queue(), peer.segment("kv"), node.pool.alloc("near", values.shape, np.int32)
    for count, (local, first) in enumerate([(near, 0), (near.slice(6, 60).slice(6, 54), 2), (near.array, 0)], 1):
        near.array[:], far.array[:] = values, 0
        q.wait(q.write_blocks(local, [5, 7, 2], remote, [0, 1, 7], notify=3))
        assert far.wait(3, count) == count
        assert (far.array[[0, 1, 7]] == values[first:][[5, 7, 2]]).all() and not far.array[2:7].any()
        near.array[:] = 0
        q.read_blocks(remote, [0, 1, 7], local, [5, 7, 2])
        expected = np.zeros_like(values)
        expected[first:][[5, 7, 2]] = values[first:][[5, 7, 2]]
        assert (near.array == expected).all()
    near.array[:] = 0
    q.wait(q.read_blocks(remote, [15, 0], near, [0, 1], block=3, wait=False))
    assert near.array[0].tolist() == [far.array[7, 1].tolist(), far.array[0, 0].tolist()]


def test_indices_are_any_integer_array_or_list(link):
    owner, peer = link
    far, values = owner.pool.alloc("kv", (6, 2), np.int32), numbered(6, 2)
    q, remote = peer.queue(), peer.segment("kv")
    kinds = [np.array([4, 2, 0], kind) for kind in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i8")]
    kinds += [[4, 2, 0], (4, np.uint64(2), 0), range(4, -1, -2), np.arange(5)[::-2], array.array("h", [4, 2, 0])]
    kinds += [np.frombuffer(b"\0" + np.array([4, 2, 0]).tobytes(), np.int64, offset=1)]
    for indices in kinds:
        far.array[:] = 0
        q.write_blocks(values, indices, remote, indices)
        q.flush()
        assert (far.array[::2] == values[::2]).all() and not far.array[1::2].any(), indices
    q.write_blocks(values, [], remote, np.array([]), notify=0)
    assert far.wait(0) == 1


@pytest.mark.torch
def test_indices_and_blocks_may_be_tensors(link):
    import torch

    owner, peer = link
    far, values = owner.pool.alloc("kv", (4, 2), torch.bfloat16), torch.arange(8).reshape(4, 2).bfloat16()
    q, remote = peer.queue(), peer.segment("kv")
    q.write_blocks(values, torch.tensor([3, 9, 1])[::2], remote, torch.tensor([0, 2], dtype=torch.int32), notify=0)
    far.wait(0)
    assert far.tensor.tolist() == [[6, 7], [0, 0], [2, 3], [0, 0]]
    for wrong in (torch.tensor([True]), torch.tensor([1.0]), torch.tensor([1.0]).bfloat16()):
        with pytest.raises(fw.InvalidArgument, match="must be integers"):
            q.write_blocks(values, wrong, remote, [0])


def test_a_million_blocks_go_in_one_call(new_node, transport):
    count = 2_000 if transport == "verbs" else 1_000_000
    owner, node = new_node(), new_node()
    far, near = owner.pool.alloc("kv", count, np.int32), node.pool.register("near", numbered(count))
    peer, order = node.connect(owner.address), np.random.default_rng(0).permutation(count)
    q, remote, back = peer.queue(), peer.segment("kv"), np.zeros(count, np.int32)
    q.write_blocks(near, np.arange(count), remote, order, notify=0)
    far.wait(0)
    assert (far.array[order] == near.array).all()
    q.read_blocks(remote, order, back, np.arange(count))
    assert (back == near.array).all()


def test_a_bad_list_gives_its_values_and_moves_no_byte(link):
    owner, peer = link
    far, values = owner.pool.alloc("kv", (8, 4), np.int32), numbered(6, 4)
    q, remote = peer.queue(), peer.segment("kv")
    cases = [
        ("index 6, at position 1, is out of range for the 6 blocks", dict(near=[0, 6])),
        ("index 8, at position 1, is out of range for the 8 blocks", dict(far=[0, 8])),
        ("index -1, at position 1", dict(far=np.array([0, -1], np.int8))),
        ("2 local indices and 3 remote ones", dict(far=[0, 1, 2])),
        ("1.0, at position 1 of the local indices, must be an integer", dict(near=[0, 1.0])),
        ("True, at position 1 of the remote indices, must be an integer", dict(far=[0, True])),
        ("[1], at position 1", dict(far=[0, [1]])),
        (f"not {2**70}", dict(far=[0, 2**70])),
        (f"not {2**64 - 1}", dict(far=np.array([0, 2**64 - 1], np.uint64))),
        ("are float64: [0.0, 1.5]", dict(far=np.array([0, 1.5]))),
        ("are bool: [True, False]", dict(far=np.array([True, False]))),
        ("have shape (2, 1)", dict(far=np.zeros((2, 1), int))),
        ("not int", dict(far=1)),
        ("not str", dict(far="01")),
        ("a list, an array or a tensor, not set", dict(far={0, 1})),
        ("a block of 5 elements does not divide the 24 elements", dict(block=5)),
        ("a block of 3 elements does not divide the 32 elements", dict(block=3)),
        ("at least 1 element, not 0", dict(block=0)),
        ("at least 1 element, not -1", dict(block=-1)),
        ("does not divide", dict(block=2**63)),
        ("has length 2 in the local array and 4 at the peer", dict(local=values.reshape(12, 2))),
        ("float32", dict(local=values.view(np.float32))),
        ("float64", dict(local=values.view(np.float64))),
        ("strided", dict(local=values[::2])),
    ]
    for message, wrong in cases:
        local, near, far_indices = wrong.get("local", values), wrong.get("near", [0, 1]), wrong.get("far", [0, 1])
        block, refused = wrong.get("block"), lambda: pytest.raises(fw.InvalidArgument, match=re.escape(message))  # noqa: B023
        with refused():
            q.write_blocks(local, near, remote, far_indices, notify=0, block=block)
        with refused():
            q.read_blocks(remote, far_indices, local, near, block=block)
        with refused():
            asyncio.run(q.write_blocks_async(local, near, remote, far_indices, notify=0, block=block))
    with pytest.raises(fw.InvalidArgument, match="16"):
        q.write_blocks(values, [0], remote, [0], notify=16)
    q.flush()
    assert not far.array.any() and far.count(0) == 0 and (values == numbered(6, 4)).all()


def test_a_slice_of_a_slice_stays_inside_it():
    with fw.Node() as node:
        part = node.pool.register("x", np.arange(10)).slice(2, 8)
        assert part.slice(1, 3).array.tolist() == [3, 4]
        with pytest.raises(fw.InvalidArgument, match=r"1\.\.7 is out of bounds for a slice of 6"):
            part.slice(1, 7)
