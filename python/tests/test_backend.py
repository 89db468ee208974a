"""The back end of torch.distributed, beyond PyTorch's own tests. Each function without `test_` is a rank's."""

import gc
import os
import signal
import subprocess
import sys
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import farwrite as fw
from conftest import PATIENCE, ROOT, comes_true
from farwrite._backend import collectives

pytestmark = pytest.mark.torch
LONG = 300_001


def any_tensors(rank, most_in_pairs):
    collectives.MOST_IN_PAIRS = most_in_pairs
    base = torch.zeros(4, 6)
    base[:, ::2] = rank
    dist.all_reduce(base[:, ::2])
    assert base.tolist() == [[3, 0] * 3] * 4
    with torch.inference_mode():
        turned = torch.full((2, 3), rank + 1, dtype=torch.int8).t()
    dist.all_reduce(turned, dist.ReduceOp.PRODUCT, async_op=True).wait()
    flags = torch.tensor([True, rank == 1])
    dist.all_reduce(flags, dist.ReduceOp.BAND)
    assert (turned == 6).all() and flags.tolist() == [True, False]

    uneven = [torch.zeros(place, 2, dtype=torch.cfloat) for place in range(3)]
    dist.all_gather(uneven, torch.full((rank, 2), 1j * rank))
    assert all((part == 1j * place).all() for place, part in enumerate(uneven))
    parts = [torch.full((place + 1,), 1.0 + rank + place) for place in range(3)]
    own = torch.zeros(rank + 1)
    dist.reduce_scatter(own, parts, dist.ReduceOp.AVG)
    assert (own == 2 + rank).all()
    parts = [torch.full((LONG,), float(10 * rank + place)) for place in range(3)]
    dist.all_to_all(parts, parts)
    assert [part[-1].item() for part in parts] == [rank, 10 + rank, 20 + rank]
    flat = torch.arange(15.0) + rank
    dist.reduce_scatter(flat[4:8], [flat[:4], flat[5:9], flat[6:10]])
    assert flat[4:8].tolist() == [3 * (start + 1) for start in range([0, 5, 6][rank], [4, 9, 10][rank])]
    halves, values = dist._make_nccl_premul_sum(0.5 * rank), torch.ones(3)
    dist.reduce_scatter_single(values[:1], untouched := torch.ones(3), halves)
    dist.all_reduce(values[1:], halves)
    assert values.tolist() == [1.5] * 3 and (untouched == 1).all()
    dist.all_to_all_single(values, untouched, torch.ones(3, dtype=torch.long), torch.ones(3, dtype=torch.long))
    assert functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD).tolist() == [3, 3]

    sparse = torch.sparse_coo_tensor([[0, rank, rank][:rank]], torch.ones(rank, 2), (4, 2), check_invariants=True)
    dist.all_reduce(sparse)
    assert sparse.to_dense()[:, 0].tolist() == [2, 0, 1, 0]


@pytest.mark.parametrize("most_in_pairs", [8, 0])
def test_strided_uneven_complex_and_sparse_tensors(torch_ranks, transport, most_in_pairs):
    assert torch_ranks(3, any_tensors, most_in_pairs, transport=transport) == [0] * 3


def in_background(rank, store):
    store, values = dist.FileStore(store, 2), torch.ones(LONG)
    if rank == 1:
        store.wait(["started"])
    work = dist.all_reduce(values, async_op=True)
    again = work.get_future().then(lambda _: dist.all_reduce(values, async_op=True).get_future().wait())
    if rank == 0:
        with pytest.raises(RuntimeError, match="goes on"):
            work.wait(timedelta(milliseconds=10))
        assert not work.is_completed()
        store.set("started", "")
    assert comes_true(work.is_completed) and (again.wait()[0] == 4).all()
    assert comes_true(dist.group.WORLD.allreduce(values).is_completed) and (values == 8).all()


def late_callback(rank):
    first, second, third = torch.ones(1), torch.full((1,), 10.0), torch.full((1,), 100.0)
    flag = torch.zeros(1)
    if rank == 1:
        dist.recv(flag, 0)
    earlier, work = dist.all_reduce(first, async_op=True), dist.all_reduce(second, async_op=True)
    if rank == 1:
        earlier.wait()
    chained = earlier.get_future().then(lambda _: dist.all_reduce(third))
    if rank == 0:
        dist.send(flag, 1)
    assert work.wait() and chained.wait() is None and (second, third) == (20, 200)


def test_a_callbacks_collective_has_its_place_whether_or_not_the_future_was_done(torch_ranks):
    assert torch_ranks(2, late_callback) == [0] * 2


def nothing_is_kept(rank):
    gc.disable()
    tensors = [torch.ones(length) for length in (1, LONG, 1)]
    alive = [weakref.ref(tensor) for tensor in tensors]
    for index in (0, 1):
        (dist.recv if rank else dist.send)(tensors[index], 1 - rank)
    dist.all_reduce(tensors[2], async_op=True).get_future().then(lambda done: None).wait()
    del tensors
    assert comes_true(lambda: not any(tensor() is not None for tensor in alive))


def test_a_tensor_is_freed_with_no_collection_once_its_call_has_ended(torch_ranks):
    assert torch_ranks(2, nothing_is_kept) == [0] * 2


def destroyed_in_the_middle(rank):
    for _ in range(10):
        group, found = dist.new_group(), torch.zeros(LONG)
        dist.isend(torch.ones(LONG), 1 - rank, group)
        work = dist.irecv(found, 1 - rank, group)
        dist.barrier()
        dist.destroy_process_group(group)
        assert work.is_completed() and (not work.is_success() or (found == 1).all())
    group = dist.new_group()
    if rank == 0:
        dist.destroy_process_group(group)
    else:
        with pytest.raises(fw.Closed, match="that rank destroyed the group"):
            dist.send(torch.ones(LONG), 0, group)
    chained = dist.irecv(torch.zeros(1), 1 - rank).get_future().then(lambda _: dist.recv(torch.zeros(1), tag=1))
    dist.barrier()
    for tag in (0, 1):
        dist.send(torch.ones(1), 1 - rank, tag=tag)
    assert chained.wait() == 1 - rank


def test_destroying_a_group_ends_its_messages_at_both_ends(torch_ranks, transport):
    assert torch_ranks(2, destroyed_in_the_middle, transport=transport) == [0] * 2


def test_work_goes_on_with_no_wait_and_a_callback_may_wait_for_more(torch_ranks, transport, tmp_path):
    assert torch_ranks(2, in_background, str(tmp_path / "flags"), transport=transport) == [0] * 2


def messages(rank):
    pair = dist.new_group([0, 2])
    if rank != 0:
        # Nothing receives these until after the barrier.
        sends = [dist.isend(torch.full((length,), rank + tag), 0, tag=tag) for tag, length in enumerate([LONG, 3, 0])]
        sends += [dist.isend(torch.full((LONG if step % 2 else 1,), step), 0, tag=9) for step in range(4)]
        sends += [dist.isend(torch.tensor([77]), 0, group=pair)] if rank == 2 else []
        dist.barrier()
        return [send.wait() for send in sends]
    dist.barrier()
    long, short, one = torch.zeros(LONG, 2, dtype=torch.long)[:, 1], torch.zeros(3, dtype=torch.long), torch.tensor([0])
    assert dist.recv(one, group=pair) == 2 and one == 77
    with pytest.raises(fw.InvalidArgument, match="tag 1 from rank 2 has 24 bytes, and the tensor only 8"):
        dist.recv(one, 2, tag=1)
    for source in (2, 1):
        dist.recv(short[:0], source, tag=2)
        dist.recv(short, source, tag=1)
        assert (short == source + 1).all()
        steps = [torch.zeros(LONG if step % 2 else 1, dtype=torch.long) for step in range(4)]
        for work in [dist.irecv(step, source, tag=9) for step in steps]:
            work.wait()
        assert [step[-1] for step in steps] == [0, 1, 2, 3]
    assert {(dist.recv(long), long.min().item(), long.max().item()) for _ in range(2)} == {(1, 1, 1), (2, 2, 2)}


def test_messages_are_matched_by_group_source_and_tag_in_order(torch_ranks, transport):
    assert torch_ranks(3, messages, transport=transport) == [0] * 3


def death(rank):
    group = dist.new_group([1, 2, 3])
    dist.barrier()
    if rank == 3:
        dist.recv(torch.zeros(1), 0)
        os.kill(os.getpid(), signal.SIGKILL)
    works = [dist.irecv(torch.zeros(1), 3), dist.irecv(torch.zeros(1), tag=5), dist.isend(torch.zeros(LONG), 3, tag=1)]
    works.append(dist.all_to_all_single(torch.zeros(400), torch.zeros(400), async_op=True))
    works += [dist.all_reduce(torch.zeros(LONG), group=group, async_op=True)] if rank else []
    if rank == 0:
        dist.send(torch.zeros(1), 3)
    for wait in [*(work.wait for work in works), dist.barrier, lambda: dist.recv(torch.zeros(1), 3)]:
        with pytest.raises(dist.DistBackendError, match="lost rank 3") as raised:
            wait()
        assert isinstance(raised.value, fw.PeerLost) and raised.value.rank == 3
    with pytest.raises(RuntimeError, match="lost rank 3"):
        works[3].get_future().wait()


def death_under_ddp(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(fw.PeerLost) as raised:
        loss.backward()
    assert raised.value.rank == 1


def test_a_backward_pass_raises_the_loss_with_its_type(torch_ranks):
    assert torch_ranks(2, death_under_ddp) == [0, -signal.SIGKILL]


def test_a_dead_rank_is_named_by_every_call_that_needs_it(torch_ranks, transport):
    assert torch_ranks(4, death, transport=transport) == [0, 0, 0, -signal.SIGKILL]


def workers_that_finish(rank):
    if rank == 0:
        assert dist.recv(torch.zeros(1)) == 1
        with pytest.raises(fw.PeerLost, match="rank 1: it has left"):
            dist.recv(torch.zeros(1), 1)
        last = dist.irecv(torch.zeros(1))
        dist.send(torch.zeros(1), 2)
        assert last.wait() and last._source_rank() == 2
        return
    if rank == 2:
        dist.recv(torch.zeros(1), 0)
    dist.isend(torch.zeros(1), 0)
    sys.exit(0)


def one_that_never_spoke(rank):
    """Ranks 0 and 3 are no neighbours in a group of eight."""
    if rank == 3:
        with pytest.raises(fw.PeerLost, match="rank 0: it has left"):
            dist.recv(torch.zeros(1), 0)
        work = dist.irecv(torch.zeros(1))
        dist.send(torch.zeros(1), 2)
        work.wait()
    elif rank == 2:
        dist.recv(torch.zeros(1), 3)
        dist.send(torch.zeros(1), 3)


def test_a_rank_that_ends_in_good_order_delivers_and_fails_no_receive_from_the_others(torch_ranks):
    assert torch_ranks(3, workers_that_finish) == [0] * 3
    assert torch_ranks(8, one_that_never_spoke) == [0] * 8


def mistakes(rank):
    brief = dist.new_group(timeout=timedelta(milliseconds=200))
    cases = {
        "disagree": lambda: dist.all_reduce(torch.ones(1 + rank)),
        "meta|bad argument": lambda: dist.group.WORLD.allreduce(
            [torch.ones(1, device="meta" if rank else "cpu")]
        ).wait(),
        "sends 3 elements to rank 0, which expects 2": lambda: dist.all_to_all_single(
            torch.ones(4), torch.ones(4), None, [3, 1] if rank else None
        ),
        "stride of 0": lambda: dist.recv(torch.zeros(1).expand(4), 1 - rank),
        r"split sizes \[2, 2\]": lambda: dist.all_to_all_single(torch.ones(5, 8), torch.ones(5, 8), [2, 2], [2, 2]),
        "allocate|bad argument": lambda: dist.broadcast(torch.ones(1).expand(1 << 58 * rank), 1),
        "float32 has no bor": lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BOR),
    }
    for clue, call in cases.items():
        with pytest.raises(RuntimeError, match=clue):
            call()
    freed = torch.ones(10)[4:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(fw.InvalidArgument, match="has been freed"):
        dist.broadcast(freed, 0)
    dist.monitored_barrier()
    if rank == 0:
        with pytest.raises(TimeoutError, match="tag 4 from rank 1"):
            dist.recv(torch.zeros(1), 1, brief, tag=4)
        with pytest.raises(TimeoutError, match=r"ranks \[1\] did not come"):
            dist.monitored_barrier(brief, timedelta(milliseconds=50))
        with pytest.raises(TimeoutError, match="rank 1"):
            dist.barrier(brief)
    dist.barrier()


def test_mistakes_and_time_outs_are_named_and_the_default_group_goes_on(torch_ranks):
    assert torch_ranks(2, mistakes) == [0] * 2


def beside_gloo(rank):
    group = dist.new_group([1, 2], backend="farwrite")
    if rank == 2:
        dist.all_reduce(torch.ones(1), group=group)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 1:
        with pytest.raises(fw.PeerLost, match="global rank 2 is lost") as raised:
            while True:
                dist.all_reduce(torch.ones(1), group=group)
        assert raised.value.rank == 2


def sum_of_ones(rank):
    values = torch.ones(3)
    dist.all_reduce(values, async_op=True).wait()
    assert (values == 2).all() and dist.group.WORLD._get_backend(values.device).name() == "farwrite"


def test_it_serves_a_subgroup_or_one_device_beside_another_back_end(torch_ranks):
    assert torch_ranks(3, beside_gloo, backend="gloo") == [0, 0, -signal.SIGKILL]
    assert torch_ranks(2, sum_of_ones, backend="cpu:farwrite,cuda:gloo") == [0] * 2


def again_and_again(rank, path):
    def holdings():
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]

    store, before = dist.FileStore(path, 2), None
    for _ in range(6):
        dist.destroy_process_group()
        before = before or holdings()
        assert comes_true(lambda before=before: all(now <= then for now, then in zip(holdings(), before)))
        dist.init_process_group("farwrite", store=store, rank=rank, world_size=2)
        send = dist.isend(torch.ones(LONG), 1 - rank, dist.new_group())
        dist.barrier(async_op=True).wait()
    dist.destroy_process_group()
    with pytest.raises(RuntimeError, match="destroyed|has left"):
        send.wait()
    if rank == 0:
        with pytest.raises(TimeoutError, match=r"ranks \[1\] to join"):
            dist.init_process_group("farwrite", store=store, rank=0, world_size=2, timeout=timedelta(seconds=0.2))


def test_groups_are_made_again_on_one_store_and_leave_nothing_behind(torch_ranks, tmp_path):
    assert torch_ranks(2, again_and_again, str(tmp_path / "again")) == [0] * 2


def test_torch_finds_it_by_its_entry_point_and_never_imports_it_unasked(tmp_path):
    import tomllib

    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    listing = "".join(f"[{group}]\n{name} = {value}\n" for group in groups for name, value in groups[group].items())
    (installed := tmp_path / "farwrite-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: farwrite\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(listing)
    code = """if True:
        import sys, torch, torch.distributed as dist
        assert "farwrite" not in sys.modules
        dist.init_process_group("farwrite", store=dist.HashStore(), rank=0, world_size=1)
        dist.irecv(torch.ones(1), 0)
        dist.all_reduce(torch.ones(1), async_op=True)
        print(dist.get_backend())
    """
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert (ran.returncode, ran.stdout) == (0, "farwrite\n"), ran.stderr


TWO_HOSTS = """
    ip link set lo up
    unshare --net sleep "$PATIENCE" >/dev/null 2>&1 &
    other=$!
    trap 'kill $other' EXIT
    while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.01; done
    ip link add near type veth peer name far netns $other
    there="nsenter --target $other --net"
    ip address add 10.9.0.1/24 dev near && ip link set near up
    $there sh -c 'ip link set lo up && ip address add 10.9.0.2/24 dev far && ip link set far up'
    run="timeout $PATIENCE $0 -m torch.distributed.run --nnodes 2 --master-addr 10.9.0.1"
    HOME=$PWD/far $there $run --node-rank 1 rank.py &
    HOME=$PWD/near $run --node-rank 0 --nproc-per-node 2 rank.py
    wait $!
"""


def test_torchrun_starts_it_on_two_hosts_that_share_no_secret(tmp_path):
    code = """if True:
        import torch, torch.distributed as dist, farwrite.torch
        dist.init_process_group("farwrite")
        dist.all_reduce(values := torch.ones(100_000))
        job = dist.group.WORLD.ranks._shared.job
        open(f"{job.rank}.out", "w").write(f"{values.mean()} {job.local_rank} {job.peer(0).transport}")
    """
    (tmp_path / "rank.py").write_text(code)
    variables = {**os.environ, "PATIENCE": str(PATIENCE), "FARWRITE_SECRET": ""}
    line = ["unshare", *["--map-root-user"] * bool(os.geteuid()), "--net", "sh", "-ec", TWO_HOSTS, sys.executable]
    ran = subprocess.run(line, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert [(tmp_path / f"{rank}.out").read_text() for rank in range(3)] == ["3.0 0 shm", "3.0 1 shm", "3.0 0 tcp"]
