"""Versioned weights."""

import numpy as np
import pytest

import farwrite as fw
from conftest import comes_true

WHOLE = np.arange(48, dtype=np.float32).reshape(6, 8)


@pytest.fixture
def trainer(new_node):
    """Two publishers that have published version 7, and a subscriber."""
    nodes = [new_node(), new_node()]
    publishers = [fw.Publisher(node, "policy") for node in nodes]
    for publisher, rows in zip(publishers, (slice(0, 4), slice(4, 6))):
        shared = {"steps": np.array(3), "none": np.zeros((0, 2)), 'odd/"name"': WHOLE.T[::-1]}
        publisher.publish(7, {"w": fw.Shard(WHOLE[rows], (rows.start, 0), WHOLE.shape), **shared})
    return publishers, fw.Subscriber(new_node(), "policy", [node.address for node in nodes])


def test_arrays_segments_views_and_lists_of_shards_are_filled_in_place(trainer, new_node):
    _, subscriber = trainer
    fused, segment = np.zeros((6, 4), np.float32), new_node().pool.alloc("odd", (8, 6), np.float32)
    state = {
        "w": [fw.Shard(fused[:, :2], (0, 1), (6, 8)), fw.Shard(fused[:, 2:], (0, 5), (6, 8))],
        **{"steps": np.array(0), "none": np.zeros((0, 2)), 'odd/"name"': segment},
    }
    assert (subscriber.version, subscriber.newest()) == (None, 7)
    assert subscriber.fetch(state, newer_than=6, timeout=60) == subscriber.version == 7
    assert (fused == WHOLE[:, [1, 2, 5, 6]]).all() and state["steps"] == 3 and (segment.array == WHOLE.T[::-1]).all()


@pytest.mark.parametrize(
    ("state", "options", "kind", "clue"),
    [
        ({"v": np.zeros(1)}, {}, fw.InvalidArgument, '"v".*no publisher has that name'),
        ({"w": np.zeros((6, 8))}, {}, fw.InvalidArgument, '"w".*float64 here, and float32'),
        ({"w": "text"}, {}, fw.InvalidArgument, "'w'.*not str"),
        ({"w": np.broadcast_to(np.float32(0), (6, 8))}, {}, fw.InvalidArgument, "'w' is read-only"),
        ({"w": fw.Shard(np.zeros(3, np.float32), (0, 0), (6, 8))}, {}, fw.InvalidArgument, "'w'.*cannot start at"),
        ({5: np.zeros(1)}, {}, fw.InvalidArgument, "a name must be a str"),
        ([], {}, fw.InvalidArgument, "must map names"),
        ({}, {"version": 7, "newer_than": 1}, fw.InvalidArgument, "not both"),
        ({}, {"version": 6}, fw.Unavailable, r"version 6 .* is not kept.*\[7\]"),
        ({}, {"newer_than": 7, "timeout": 0.1}, fw.Timeout, r"has versions \[7\]"),
    ],
)
def test_a_fetch_that_fails_says_why_and_keeps_the_version(trainer, state, options, kind, clue):
    _, subscriber = trainer
    subscriber.fetch({})
    with pytest.raises(kind, match=clue):
        subscriber.fetch(state, **options)
    assert subscriber.version == 7


def test_a_closed_publisher_has_no_versions(trainer):
    publishers, subscriber = trainer
    assert subscriber.newest() == 7
    publishers[1].close()
    with pytest.raises(fw.Closed):
        publishers[1].publish(8, {})
    assert comes_true(lambda: subscriber.newest() is None)
    with pytest.raises(fw.Timeout, match="has no weights of that name"):
        subscriber.fetch({}, newer_than=7, timeout=0.05)


def test_a_fetch_waits_through_the_death_and_restart_of_a_publisher(spawn, new_node, transport):
    code = """
        node = fw.Node(sys.argv[2], transport=sys.argv[1])
        publisher = fw.Publisher(node, "policy")
        publisher.publish(int(sys.argv[3]), {"w": np.full(100_000, int(sys.argv[3]))})
        print(node.address)
        sys.stdin.read()
    """
    first, found = spawn(code, transport, "127.0.0.1:0", 1), np.zeros(100_000, int)
    address = first.stdout.readline().strip()
    subscriber = fw.Subscriber(new_node(), "policy", [address])
    assert subscriber.fetch({"w": found}) == 1
    first.kill()
    first.wait()
    spawn(code, transport, address, 2)
    assert subscriber.fetch({"w": found}, newer_than=1) == 2 and (found == 2).all()


def test_importing_the_package_leaves_torch_alone(spawn):
    assert spawn("print(sorted({'torch', 'farwrite._backend'} & set(sys.modules)))").stdout.read() == "[]\n"
