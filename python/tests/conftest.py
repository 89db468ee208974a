"""Fixtures for every test file. A test that uses `transport`, or a fixture built on it, runs once for each transport.

pytest                      shm and TCP, and the tests that need no transport
pytest --transport=verbs    only the tests that use a transport, over verbs; it fails if there is no device
pytest -m torch             the tests that need PyTorch, which are otherwise left out
pytest -m gpu               likewise those that need the stand-in for the CUDA driver, which ci/gpu provides
"""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILT = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
PATIENCE = 120
"""Seconds for anything that must happen. Only a test that fails waits this long."""

os.environ.setdefault("FARWRITE_LIBRARY", str(BUILT / "libfarwrite.so"))
os.environ["FARWRITE_SECRET"] = os.urandom(16).hex()
os.environ["FARWRITE_TIMEOUT"] = os.environ["FARWRITE_LIVENESS"] = str(PATIENCE)
os.environ["PYTHONPATH"] = str(ROOT / "python")
os.environ["OPENBLAS_NUM_THREADS"] = "1"
# A shell's background job ignores SIGINT, and so would the programs that the tests start and interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

import farwrite as fw  # noqa: E402


def comes_true(holds):
    """Polls for something that no call waits for, and says whether it came."""
    deadline = time.monotonic() + PATIENCE
    while not (held := holds()) and time.monotonic() < deadline:
        time.sleep(0.002)
    return held


def stop(process):
    """Stops a child, and waits until all its threads have stopped."""
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def pytest_addoption(parser):
    parser.addoption("--transport", help="run only the tests that use a transport, over these: shm,tcp,verbs")


def pytest_ignore_collect(collection_path, config):
    """These files import torch."""
    return collection_path.name.startswith("test_backend") and "torch" not in config.getoption("markexpr") or None


def pytest_generate_tests(metafunc):
    if "transport" in metafunc.fixturenames:
        metafunc.parametrize("transport", (metafunc.config.getoption("transport") or "shm,tcp").split(","))


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if any(item.get_closest_marker(name) and name not in config.getoption("markexpr") for name in ("torch", "gpu")):
            return False
        return "transport" in item.fixturenames or not config.getoption("transport")

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture
def ranks(transport):
    """`ranks(n, body)` runs `body(job)` for n ranks as threads, and returns their results."""
    return lambda size, body, **settings: fw.Job.local(size, body, transport=transport, **settings)


@pytest.fixture
def new_node(transport):
    """Makes nodes that are closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(fw.Node(transport=transport, **settings))


@pytest.fixture
def link(new_node, transport):
    """A node, and the peer that it is to another node."""
    owner = new_node()
    peer = new_node().connect(owner.address)
    assert peer.transport == transport
    return owner, peer


@pytest.fixture
def command():
    """The path of the `farwrite` command."""
    return str(BUILT / "farwrite")


@pytest.fixture
def spawn():
    """`spawn(code, *arguments, **variables)` starts Python with text pipes.

    The code is a script's path, or text that has `fw`, `np`, `os` and `sys` imported.
    """
    started = []

    def start(code, *arguments, launcher=(), **variables):
        imports = "import os, sys, numpy as np, farwrite as fw\n"
        program = [code] if isinstance(code, Path) else ["-c", imports + textwrap.dedent(code)]
        line = [*launcher, sys.executable, "-u", *program, *map(str, arguments)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(subprocess.Popen(line, env={**os.environ, **variables}, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def stoppable(spawn, new_node, transport):
    """A process with a segment "x" of 64 bytes, and the peer that it is. It is killed before the nodes close."""
    node = new_node()
    code = """
        node = fw.Node(transport=sys.argv[1])
        x = node.pool.register("x", np.zeros(64, np.uint8))
        print(node.address)
        print(x.wait(0), x.array.sum())
        sys.stdin.read()
    """
    process = spawn(code, transport)
    yield process, node.connect(process.stdout.readline().strip())
    process.kill()


@pytest.fixture
def torch_ranks(tmp_path):
    """`torch_ranks(n, body, *arguments)` runs `body(rank, *arguments)` in n processes, and returns their exit codes.

    They have the default group, and are forked from one that has imported torch.
    """
    import multiprocessing

    import torch_rank

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "farwrite.torch"])
    started = []

    def run(size, body, *arguments, transport="shm", backend="farwrite"):
        store = f"file://{tmp_path}/store-{len(started)}"
        common = size, store, transport, backend, body, arguments
        processes = [context.Process(target=torch_rank.main, args=(rank, *common)) for rank in range(size)]
        started.extend(processes)
        for process in processes:
            process.start()
        for process in processes:
            process.join(2 * PATIENCE)
        return [process.exitcode for process in processes]

    yield run
    for process in started:
        process.kill()


@pytest.fixture
def launch(spawn, command, transport):
    """`launch(n, code, *arguments)` runs n processes under `farwrite run`, and returns what they printed."""

    def run(size, code, *arguments):
        process = spawn(code, *arguments, launcher=[command, "run", "-n", str(size), "--transport", transport, "--"])
        out, err = process.communicate(timeout=2 * PATIENCE)
        assert process.returncode == 0, err
        return out

    return run
