"""Each kind of parallel training gives the weights of one process. Each function without `test_` is a rank's."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import farwrite as fw

pytestmark = pytest.mark.torch
WIDTH, HIDDEN, BATCH = 7, 1200, 24


def new_model(seed=0):
    """Its larger layers take the ring, and its width divides by no number of ranks."""
    torch.manual_seed(seed)
    blocks = (nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.Tanh(), nn.Linear(HIDDEN, WIDTH)) for _ in range(4))
    return nn.Sequential(*blocks).double()


def train(model, backward=None, part=0, parts=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(3):
        batch = torch.randn(2, BATCH, WIDTH, dtype=torch.double, generator=torch.Generator().manual_seed(step))
        inputs, targets = batch.chunk(parts, 1)[part]
        optimizer.zero_grad()
        if backward:
            backward(inputs, targets)
        else:
            nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model


def assert_equal(model, expected):
    for (name, found), wanted in zip(model.named_parameters(), expected.parameters(), strict=True):
        whole = found.full_tensor() if isinstance(found, DTensor) else found
        assert torch.allclose(whole, wanted, rtol=1e-9, atol=1e-12), name


def with_fsdp(model, mesh):
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def with_tensor_parallelism(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def pipeline(rank, size, expected):
    blocks = slice(rank * 4 // size, (rank + 1) * 4 // size)
    part = new_model()[blocks]
    schedule = Schedule1F1B(PipelineStage(part, rank, size, torch.device("cpu")), 4, nn.functional.mse_loss)

    def backward(inputs, targets):
        schedule.step(*[inputs][: rank == 0], target=targets if rank == size - 1 else None)

    assert_equal(train(part, backward), expected[blocks])


def every_kind(rank, directory):
    size, expected = dist.get_world_size(), train(new_model())
    line = init_device_mesh("cpu", (size,))
    for hook in (None, default_hooks.allreduce_hook):
        replicated = nn.parallel.DistributedDataParallel(new_model(seed=rank), bucket_cap_mb=0.1)
        if hook:
            replicated.register_comm_hook(None, hook)
        assert_equal(train(replicated, part=rank, parts=size), expected)
    sharded = train(with_fsdp(new_model(), line), part=rank, parts=size)
    assert_equal(sharded, expected)
    for shape in [(2, 2)] if size == 4 else [(size, 1), (1, size)]:
        grid = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
        assert_equal(train(with_fsdp(new_model(), grid), part=rank, parts=size), expected)
    assert_equal(train(with_tensor_parallelism(new_model(), line)), expected)
    pipeline(rank, size, expected)

    checkpoint.save(sharded.state_dict(), checkpoint_id=directory)
    loaded = with_tensor_parallelism(new_model(seed=9), line)
    checkpoint.load(loaded.state_dict(), checkpoint_id=directory)
    assert_equal(loaded, expected)


@pytest.mark.parametrize(("size", "over"), [(2, "shm"), (3, "shm"), (3, "tcp"), (4, "shm")])
def test_ddp_fsdp_hsdp_tensor_parallelism_a_pipeline_and_checkpoints(torch_ranks, tmp_path, size, over):
    assert torch_ranks(size, every_kind, str(tmp_path / "checkpoint"), transport=over) == [0] * size


def sparse_embedding(rank):
    model = nn.parallel.DistributedDataParallel(nn.Embedding(5, 2, sparse=True))
    model(torch.tensor([0, rank + 1])).sum().backward()
    assert model.module.weight.grad.to_dense()[:, 0].tolist() == [1, 0.5, 0.5, 0, 0]


def test_ddp_averages_sparse_gradients(torch_ranks):
    assert torch_ranks(2, sparse_embedding) == [0] * 2


def resharded(rank):
    grid, node, addresses = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor")), fw.Node(), [None] * 4
    dist.all_gather_object(addresses, node.address)
    publisher, subscriber = fw.Publisher(node, "policy"), fw.Subscriber(node, "policy", addresses)
    publisher.publish(1, with_fsdp(with_tensor_parallelism(new_model(), grid["tensor"]), grid["data"]).state_dict())
    line = init_device_mesh("cpu", (4,))
    for model in (new_model(1), with_fsdp(new_model(2), line), with_tensor_parallelism(new_model(3), line)):
        subscriber.fetch(model.state_dict(), version=1)
        assert_equal(model, new_model())

    whole = torch.arange(40.0).reshape(8, 5)
    layouts = [[Shard(1), Shard(1)], [Replicate(), Shard(0)], [_StridedShard(0, split_factor=2), Replicate()]]
    parts = {str(layout): distribute_tensor(whole, grid, layout) for layout in layouts}
    # Its last rank has nothing.
    parts["short"] = distribute_tensor(whole.t().contiguous(), line, [Shard(0)])
    publisher.publish(2, parts)
    found = {name: torch.zeros(part.shape) for name, part in parts.items()}
    subscriber.fetch(found, version=2)
    assert all(torch.equal(found[name], whole.t() if name == "short" else whole) for name in parts)
    with pytest.raises(fw.InvalidArgument, match="'sum' is a DTensor that is Partial"):
        publisher.publish(3, {"sum": DTensor.from_local(whole, line, [Partial()])})
    dist.barrier()


def test_weights_go_from_dtensors_to_dtensors_of_any_other_placement(torch_ranks):
    assert torch_ranks(4, resharded) == [0] * 4
