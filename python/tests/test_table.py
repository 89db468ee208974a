"""Parameter tables."""

import json
import signal

import numpy as np
import pytest

import farwrite as fw


@pytest.fixture
def job():
    with fw.Job.from_env() as alone:
        yield alone


def test_ranks_train_store_and_leave_with_no_barrier(launch, tmp_path):
    code = """
        with fw.Job.from_env() as job:
            t = job.array_table("dense", 1000, solver="adam", mode="sync", init="gaussian", sigma=0.01, seed=0)
            start = t.get()
            t.add(np.ones(1000, np.float32), lr=1e-3); values = t.get(); t.store(sys.argv[1]); t.load(sys.argv[1])
            assert np.allclose(values, start - 1e-3, atol=1e-7) and (t.get() == values).all()
            e = job.kv_table("embedding", capacity=10**6, value_len=16, key_type=np.uint64, solver="sgd")
            keys = np.arange(50, dtype=np.uint64) + 100 * job.rank
            # Rank 0 comes to its end long before rank 1.
            for step in range(1 + 20 * job.rank):
                rows = e.get(keys); e.add(keys, np.ones((50, 16), np.float32), lr=0.5)
                assert rows.shape == (50, 16) and (rows == -0.5 * step).all()
            os.write(1, b"done\\n")
    """
    assert launch(2, code, tmp_path / "dense").count("done") == 2


def test_handles_give_each_step_in_order(ranks):
    def body(job):
        dense = job.array_table("dense", 5, np.float64, "avg", "sync", assigned_value=1, servers=[1])
        sparse = job.kv_table("sparse", 3, 2, np.uint32, np.int64, mode="sync")
        gradient, gets = np.zeros(5), []
        for step in range(3):
            gradient[:] = 2 * job.rank
            adds = dense.add_async(gradient), sparse.add_async([7, job.rank, 7], [[1, 2]] * 3)
            gradient[:] = np.nan
            gets.append((step + 1, dense.get_async(), sparse.get_async([[7], [0]])))
        assert [add.wait() for add in adds] == [None, None]
        for steps, values, rows in reversed(gets):
            assert values.wait().tolist() == [1 + steps] * 5
            assert rows.wait().tolist() == [[[4 * steps, 8 * steps]], [[steps, 2 * steps]]]
            assert rows.is_done() and rows.wait() is rows.wait()
        assert sparse.rows() == 3
        return dense, sparse

    ranks(2, body)


def test_a_checkpoint_is_safetensors_and_loads_on_other_shards(tmp_path):
    path, keys = tmp_path / "größe $x.safetensors", [1, 2**64 - 1, 2**63 + 1]

    def train(job):
        table = job.kv_table("e", 9, 2, solver="adagrad", init="uniform", min=-1, max=1, seed=job.size, workers=[0])
        if job.rank == 0:
            if job.size == 3:
                table.add(keys, np.ones((3, 2)), lr=0.5)
                table.store(path)
            else:
                table.load(str(path))
            table.add(keys, np.ones((3, 2)), lr=0.5)
            return table.get([*keys, 5]).tolist()

    assert fw.Job.local(3, train)[0] == fw.Job.local(2, train)[0]
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    assert header["__metadata__"]["version"] == "1"
    assert sorted(np.frombuffer(data[end:][slice(*header["keys"]["data_offsets"])], "<u8").tolist()) == sorted(keys)
    path.write_bytes(data[:-1])
    with pytest.raises(fw.Corrupt, match="cut off"):
        fw.Job.local(1, train)


def test_arrays_of_any_layout_are_taken(job):
    table, out = job.kv_table("e", 9, 2), np.empty((2, 2), np.float32)
    table.add(np.arange(4, dtype=np.int16)[::2], np.array([[1, 3], [2, 4]], ">f8").T)
    assert table.get(range(0, 4, 2), out=out) is out and out.tolist() == [[1, 2], [3, 4]]
    assert table.get(2).tolist() == [3, 4] and table.get([]).shape == (0, 2)
    table.add([], [])
    dense, segment = job.array_table("d", 4), job.pool.alloc("w", (2, 2), np.float32)
    dense.add(out)
    dense.add(dense.get(out=segment))
    assert dense.get().tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"solver": "rmsprop"}, "rmsprop.*adam"),
        ({"mode": "eager"}, "eager"),
        ({"init": "xavier"}, "xavier"),
        ({"sigma": 0.1}, "sigma.*assign"),
        ({"slover": "sgd"}, "slover"),
        ({"init": "gaussian", "sigma": "wide"}, "sigma.*wide"),
        ({"seed": -1}, "seed"),
        ({"servers": [3]}, "rank 3"),
        ({"dtype": np.float16}, "float16"),
    ],
)
def test_a_bad_option_is_named(job, options, words):
    with pytest.raises(fw.InvalidArgument, match=words):
        job.array_table("t", 3, **options)
    with pytest.raises(fw.InvalidArgument, match=words):
        job.kv_table("t", 3, 1, **options)


def test_a_bad_call_is_named_and_changes_nothing(job):
    dense, sparse = job.array_table("d", 3, solver="sgd"), job.kv_table("e", 2, 3, np.uint32)
    for call, words in [
        (lambda: dense.add(np.ones(4)), "length.* 4 .* 3"),
        (lambda: dense.add(np.ones(3), learning_rate=1), "learning_rate"),
        (lambda: dense.add(np.ones(3), betas=(0.1, 0.2)), "beta1"),
        (lambda: dense.add_async(np.ones(3), lr=-1), "lr"),
        (lambda: dense.add(["a"] * 3), "<U1"),
        (lambda: dense.get(out=np.ones(3)), "float64"),
        (lambda: dense.store(None), "path"),
        (lambda: dense.load("a\0b"), "NUL"),
        (lambda: sparse.add([1, 2], np.ones((3, 2))), r"\(3, 2\)"),
        (lambda: sparse.add([1, 2], np.ones(2)), "length"),
        (lambda: sparse.get([2**32]), "4294967296.*uint32"),
        (lambda: sparse.get([-1]), "negative"),
        (lambda: sparse.get([1.5]), "integer"),
        (lambda: sparse.get(np.ones(1)), "float64"),
    ]:
        with pytest.raises(fw.InvalidArgument, match=words):
            call()
    with pytest.raises(fw.Exhausted, match='"e" is full'):
        sparse.get([1, 2, 3])
    assert not dense.get().any() and sparse.rows() == 0
    dense.close()
    dense.close()
    with pytest.raises(fw.Closed):
        dense.get()


STUCK = """
    import threading
    nodes = [fw.Node(), fw.Node()]
    jobs = [fw.Job.from_addresses(node, rank, [node.address for node in nodes]) for rank, node in enumerate(nodes)]
    kept, make = [], lambda job: job.array_table("t", 2, mode="sync")
    other = threading.Thread(target=lambda: kept.append(make(jobs[1])))
    other.start(); table = make(jobs[0]); other.join()
    table.add([1, 1])
    try:
        print("waiting")
        {}
    except KeyboardInterrupt:
        kept[0].add([1, 1])
        print(kept[0].get())
"""


@pytest.mark.parametrize("call", ["table.get()", "table.get_async().wait()", "table.close()", "make(jobs[0])"])
def test_ctrl_c_ends_a_wait(spawn, call):
    process = spawn(STUCK.format(call))
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == "[2. 2.]\n"


@pytest.mark.torch
@pytest.mark.parametrize(
    ("solver", "optimizer", "options"),
    [
        ("sgd", "SGD", {}),
        ("sgd", "SGD", {"lr": 0.1, "weight_decay": 0.1}),
        ("momentum", "SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
        ("momentum", "SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("adagrad", "Adagrad", {}),
        ("adagrad", "Adagrad", {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "eps": 0.01}),
        ("adam", "Adam", {}),
        ("adam", "Adam", {"lr": 0.1, "betas": (0.7, 0.9), "weight_decay": 0.1, "eps": 0.01}),
    ],
)
def test_solvers_follow_torch_optim(solver, optimizer, options):
    import torch

    torch.manual_seed(0)
    gradients, keys = torch.randn(20, 2, 3, 4), torch.randint(8, (20, 2, 3))

    def train(job):
        common = {"solver": solver, "mode": "sync", "init": "gaussian"}
        dense, sparse = job.array_table("d", 12, **common), job.kv_table("e", 8, 4, **common)
        start = dense.get(), sparse.get(range(8))
        for step in range(20):
            dense.add(gradients[step, job.rank], **options)
            sparse.add(keys[step, job.rank], gradients[step, job.rank], **options)
        return start, (dense.get(out=torch.empty(12)), torch.from_numpy(sparse.get(range(8))))

    start, end = fw.Job.local(2, train)[1]
    # Each row is a parameter of its own, which takes no step when it has no gradient.
    dense, *rows = [torch.tensor(values, requires_grad=True) for values in (start[0], *start[1])]
    reference = getattr(torch.optim, optimizer)([dense, *rows], **options)
    for step in range(20):
        dense.grad = gradients[step].sum(0).flatten()
        for key, row in enumerate(rows):
            chosen = gradients[step][keys[step] == key]
            row.grad = chosen.sum(0) if len(chosen) else None
        reference.step()
    torch.testing.assert_close(end, (dense.detach(), torch.stack(rows).detach()))


@pytest.mark.parametrize(
    "dtype, gradient",
    [("int32", [2**32 + 1]), ("int32", [-(2**31) - 1]), ("int64", np.array([2**63], np.uint64)), ("float32", [1e40])],
)
def test_a_gradient_that_does_not_fit_is_refused(dtype, gradient):
    with fw.Job.from_env(job_id="alone") as job:
        table = job.array_table("dense", 1, dtype)
        with pytest.raises(fw.InvalidArgument, match="do not fit"):
            table.add(gradient)
        table.add([2**31 - 128])
        assert table.get().tolist() == [2**31 - 128]


def test_a_jobs_block_finishes_the_adds_of_a_table_that_is_gone(launch):
    code = """
        with fw.Job.from_env() as job:
            table = job.array_table("dense", 100_000, servers=[0])
            if job.rank == 1:
                for _ in range(40):
                    table.add_async(np.ones(100_000, np.float32))
                del table
            else:
                try:
                    job.connect_rx(1, 0, 1, "uint8").read_remote()
                except fw.PeerLost:
                    print(table.get()[-1])
    """
    assert launch(2, code) == "40.0\n"
