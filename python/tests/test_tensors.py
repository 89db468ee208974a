"""CPU torch tensors are used in place."""

import gc

import pytest

import farwrite as fw

pytestmark = pytest.mark.torch


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "int64", "bool"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_a_tensor_is_registered_written_and_viewed_without_a_copy(torch, link, dtype, shape):
    (owner, peer), dtype = link, getattr(torch, dtype)
    tensor, ones = torch.zeros(shape, dtype=dtype), torch.ones(shape).to(dtype)
    registered, allocated = owner.pool.register("r", tensor), owner.pool.alloc("a", shape, dtype)
    peer.push({"r": ones})
    peer.queue().write(ones, peer.segment("a"), notify=0)
    allocated.wait(0)
    for view in (tensor, registered.tensor, allocated.tensor):
        assert (view.dtype, view.shape) == (dtype, shape) and view.float().eq(1).all()
    assert tensor.numel() == 0 or registered.tensor.data_ptr() == tensor.data_ptr()


def test_a_models_parameters_are_pushed_and_pulled_in_place(torch, link):
    owner, peer = link
    source, target, copy = (torch.nn.Linear(3, 2).to(torch.bfloat16) for _ in range(3))
    for name, parameter in target.named_parameters():
        owner.pool.register(name, parameter)
    peer.push(dict(source.named_parameters()))
    peer.pull(dict(copy.named_parameters()))
    assert torch.equal(source.weight, target.weight) and torch.equal(source.bias, copy.bias)
    assert target.weight.requires_grad and copy.weight.requires_grad


def test_strided_tensors_are_pushed_as_blocks(torch, link):
    owner, peer = link
    whole, source = owner.pool.alloc("w", (4, 6), torch.float32), torch.arange(40.0).reshape(5, 8)
    peer.push({("w", (0, 3)): source[1:4, ::2].T})
    back = torch.zeros(6, 4).T
    peer.pull({"w": back})
    assert torch.equal(whole.tensor[:, 3:], source[1:4, ::2].T) and torch.equal(back, whole.tensor)


def test_a_channel_of_a_torch_dtype_gives_tensors(torch, link):
    node = link[0]
    itself, values = node.connect(node.address), torch.tensor([1.5, -2], dtype=torch.bfloat16)
    tx, rx = itself.connect_tx(1, 4, torch.bfloat16), itself.connect_rx(1, 4, torch.bfloat16)
    tx.write_remote(values), tx.write_remote(values)
    assert torch.equal(rx.read_remote(), values)
    assert torch.equal(rx.read_remote(out=torch.zeros(2, 2, dtype=torch.bfloat16)), values)


def test_registered_memory_stays_when_its_tensor_moves_on(torch):
    with fw.Node() as node:
        parameter = torch.nn.Parameter(torch.ones(1 << 20))
        view = node.pool.register("p", parameter).tensor
        with pytest.raises(RuntimeError, match="not resizable"):
            parameter.untyped_storage().resize_(0)
        parameter.data = torch.zeros(1)
    del parameter, node
    gc.collect()
    assert view.eq(1).all()


def test_tensors_that_cannot_be_used_in_place_are_refused(torch):
    with torch._subclasses.FakeTensorMode():
        on_the_gpu = torch.empty(2, device="cuda")
    with fw.Node() as node:
        for tensor, cause in [
            (on_the_gpu, "on cuda"),
            (torch.ones(2, device="meta"), "on meta"),
            (torch.ones(2).to_sparse(), "sparse"),
            (torch.ones(2, dtype=torch.complex64), "complex64 is not supported"),
            (torch.ones(1, dtype=torch.complex64).conj().imag, "negated"),
            (torch.ones(2, 2).T, "strided"),
        ]:
            with pytest.raises(fw.InvalidArgument, match=cause):
                node.pool.register("x", tensor)
        with pytest.raises(fw.InvalidArgument, match="numpy has no bfloat16"):
            _ = node.pool.alloc("b", 1, torch.bfloat16).array
