"""Telling who was lost, and going on in a new job."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farwrite as fw
from conftest import PATIENCE


def test_peers_compare_by_id_and_a_loss_names_its_peer(new_node):
    node, other = new_node(), new_node()
    peer, identity = node.connect(other.address), other.id
    assert {peer: 1}[node.peers()[0]] == 1 and peer != node.connect(node.address) and peer != identity
    other.abort()
    with pytest.raises(fw.PeerLost) as caught:
        peer.segment("never")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.peer_id, error.rank) == (identity, None)


def test_survivors_leave_and_go_on_with_their_pools_in_a_new_job(new_node):
    nodes = [new_node() for _ in range(3)]
    addresses, identities = [node.address for node in nodes], [node.id for node in nodes]
    ready = threading.Barrier(3)

    def run(rank):
        node = nodes[rank]
        with fw.Job.from_addresses(node, rank, addresses) as job:
            weights = job.pool.alloc("w", 1, np.float64)
            table = job.array_table("t", 3, mode="sync")
            weights.array[0] = rank
            ready.wait(PATIENCE)
            if rank == 1:
                return job.abort()
            for call in (
                lambda: job.allreduce(np.full(1, 1000.0)),
                lambda: (table.add([1] * 3), table.get_async().wait()),
            ):
                with pytest.raises(fw.PeerLost) as caught:
                    call()
                assert (caught.value.rank, caught.value.peer_id) == (1, identities[1])
            job.leave()
            for call in (job.barrier, table.get):
                with pytest.raises(fw.Closed):
                    call()
        with fw.Job.from_addresses(node, rank // 2, addresses[::2]) as job:
            job.allreduce(weights)
            job.barrier()
            return weights.array[0]

    with ThreadPoolExecutor(3) as threads:
        ranks = [threads.submit(run, rank) for rank in range(3)]
    assert [rank.exception() or rank.result() for rank in ranks] == [2, None, 2]
