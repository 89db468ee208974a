"""Collectives on tensors, and the DistributedDataParallel hook."""

import pytest

import farwrite as fw
from conftest import PATIENCE

pytestmark = pytest.mark.torch


def test_bfloat16_tensors_are_reduced_and_gathered_as_tensors():
    import torch

    def body(job):
        values = torch.full((2, 5000), 256.0 if job.rank == 0 else 1.0, dtype=torch.bfloat16)
        assert job.allgather(values[0, :1]).tolist() == [[256], [1], [1]]
        job.allreduce(values)
        assert (values == 258).all()

    fw.Job.local(3, body)


@pytest.fixture
def torch_alone(tmp_path, monkeypatch):
    """torch, with a process group of one."""
    import torch

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield torch
    torch.distributed.destroy_process_group()


def test_a_lost_rank_fails_the_backward_pass_with_its_name(torch_alone):
    from farwrite.torch import Overlapped, allreduce_hook

    def body(job):
        job.barrier()
        if job.rank == 1:
            return job.close()
        for state, kind in ((job, fw.PeerLost), (Overlapped(job), RuntimeError)):
            model = torch_alone.nn.parallel.DistributedDataParallel(torch_alone.nn.Linear(2, 2))
            model.register_comm_hook(state, allreduce_hook)
            with pytest.raises(kind, match="lost rank 1") as raised:
                model(torch_alone.ones(2)).sum().backward()
            assert isinstance(raised.value, fw.PeerLost) and raised.value.rank == 1

    fw.Job.local(2, body)


def test_a_wrapper_tensor_is_refused_with_its_key_its_kind_and_the_remedy(torch_alone, link):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    (owner, peer), whole = link, torch_alone.arange(24.0).reshape(6, 4)
    sharded = distribute_tensor(whole, init_device_mesh("cpu", (1,)), [Shard(1)])
    slot = owner.pool.alloc("w", (2, 4), "float32")
    for tensor in (sharded[:2], sharded.chunk(3)[1]):
        for use in (peer.push, peer.pull):
            with pytest.raises(fw.InvalidArgument, match=r"'w'.*DTensor.*to_local"):
                use({"w": tensor})
        with pytest.raises(fw.InvalidArgument, match="DTensor"):
            owner.pool.register("r", tensor)
    peer.push({"w": sharded.to_local()[2:4]})
    assert slot.tensor.equal(whole[2:4])


def test_channels_last_tensors_are_broadcast_and_reduced_by_their_indices():
    import torch

    def body(job):
        plain = torch.arange(120.0).reshape(2, 3, 4, 5)
        layout = torch.channels_last if job.rank else torch.contiguous_format
        values = (plain * (job.rank == 1)).contiguous(memory_format=layout)
        job.broadcast(values, 1)
        assert values.equal(plain) and values.is_contiguous(memory_format=layout)
        job.allreduce(values)
        assert values.equal(3 * plain)

    fw.Job.local(3, body)


TWO_RANKS = """
    import copy, torch, torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel
    from farwrite.torch import Overlapped, allreduce_hook
    rank, folder = int(sys.argv[1]), sys.argv[2]
    torch.set_num_threads(1), torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))

    def train(state, steps=3, join=None, **options):
        model = DistributedDataParallel(copy.deepcopy(layers), **options)
        if state is not None:
            model.register_comm_hook(state, allreduce_hook)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.125)
        with model.join(enable=join is not None, divide_by_initial_world_size=bool(join)):
            for step in range(steps):
                optimiser.zero_grad()
                model(torch.full((1, 4), 1.0 + rank + step)).sum().backward()
                optimiser.step()
        return torch.nn.utils.parameters_to_vector(model.parameters())
"""


def run_two_ranks(spawn, folder, code):
    processes = [spawn(TWO_RANKS + code, rank, folder, GLOO_SOCKET_IFNAME="lo") for rank in (0, 1)]
    outputs = [process.communicate(timeout=2 * PATIENCE) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], outputs
    return [out for out, _ in outputs]


def test_the_hook_refuses_a_job_that_is_not_the_models_process_group(spawn, tmp_path):
    code = """
    job = fw.Job.from_env()
    for state in (job, Overlapped(job)):
        try:
            train(state)
        except (fw.InvalidArgument, RuntimeError) as error:
            print(error)
    dist.barrier()
    """
    for rank, out in enumerate(run_two_ranks(spawn, tmp_path, code)):
        assert out.count(f"over torch's ranks [{rank}], but the model's process group has [0, 1]") == 2


def test_the_hook_gives_gloos_weights_under_join_and_the_models_options(spawn, tmp_path):
    code = """
    job = fw.Job.from_env(rank=rank, size=2, rendezvous=f"file:{folder}/meet", interface="lo")
    uneven = [{"steps": 2 + 2 * rank, "join": join} for join in (True, False)]
    options = [{name: True} for name in ("static_graph", "find_unused_parameters", "gradient_as_bucket_view")]
    for state in (job, Overlapped(job)):
        print([torch.equal(train(state, **case), train(None, **case)) for case in uneven + options])
    job.barrier()
    """
    assert run_two_ranks(spawn, tmp_path, code) == [f"{[True] * 5}\n" * 2] * 2
