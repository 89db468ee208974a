"""Collectives on tensors, and the DistributedDataParallel hook."""

import pytest

import farwrite as fw

pytestmark = pytest.mark.torch


def test_bfloat16_tensors_are_reduced_and_gathered_as_tensors():
    import torch

    def body(job):
        values = torch.full((2, 5000), 256.0 if job.rank == 0 else 1.0, dtype=torch.bfloat16)
        assert job.allgather(values[0, :1]).tolist() == [[256], [1], [1]]
        job.allreduce(values)
        assert (values == 258).all()

    fw.Job.local(3, body)


def test_a_lost_rank_fails_the_backward_pass_with_its_name(tmp_path, monkeypatch):
    import torch

    from farwrite.torch import Overlapped, allreduce_hook

    def body(job):
        job.barrier()
        if job.rank == 1:
            return job.close()
        for state, kind in ((job, fw.PeerLost), (Overlapped(job), RuntimeError)):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            model.register_comm_hook(state, allreduce_hook)
            with pytest.raises(kind, match="lost rank 1"):
                model(torch.ones(2)).sum().backward()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        fw.Job.local(2, body)
    finally:
        torch.distributed.destroy_process_group()
