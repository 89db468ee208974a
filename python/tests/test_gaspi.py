"""The library as Comprex's libPyGPI.so, called through ctypes as gpi.py and GaspiEx.py call it."""

import os
import socket
import textwrap

import pytest

import farwrite as fw
from conftest import PATIENCE

PRELUDE = """
import ctypes
library = ctypes.CDLL(sys.argv[1])
TYPES = {"P": ctypes.c_void_p, "i": ctypes.c_int, "s": ctypes.c_char_p, "F": np.ctypeslib.ndpointer("f4"), "": None}
SYMBOLS = '''
    Gaspi_initGaspiCxx:: Gaspi_Printf:s: Gaspi_Runtime_new::P Gaspi_Runtime_del:P: Gaspi_Runtime_barrier:P:
    Gaspi_Runtime_flush:P: Gaspi_Runtime_getGlobalRank:P:i Gaspi_Runtime_getGlobalSize:P:i Gaspi_Segment_new:i:P
    Gaspi_Segment_del:P: GaspiEnvironment_new:i:P GaspiEnvironment_del:P: GaspiEnvironment_barrier:P:
    GaspiEnvironment_flush:P: GaspiEnvironment_get_rank:P:i GaspiEnvironment_get_ranks:P:i GaspiEx_new:Pi:P
    GaspiEx_del:P: GaspiEx_writeRemote:PFi: GaspiEx_readRemote:PFi: GaspiEx_connectTo:Piii: GaspiEx_connectTx:Pii:
    GaspiEx_connectRx:Pii:
'''.split()
assert len(SYMBOLS) == 23
for name, arguments, result in (symbol.split(":") for symbol in SYMBOLS):
    function = globals()[name] = library[name]
    function.argtypes, function.restype = [TYPES[letter] for letter in arguments], TYPES[result]

def join():
    environment = GaspiEnvironment_new(1 << 20)
    return environment, GaspiEnvironment_get_rank(environment), GaspiEnvironment_get_ranks(environment)

def write(exchanger, *values):
    GaspiEx_writeRemote(exchanger, np.array(values, "f4"), len(values))

def read(exchanger, size):
    vector = np.full(size, -1, "f4")
    GaspiEx_readRemote(exchanger, vector, size)
    return vector.tolist()
"""

RING = """
    Gaspi_Printf(b"100%s %n\\n")
    Gaspi_initGaspiCxx()
    runtime, segment = Gaspi_Runtime_new(), Gaspi_Segment_new(0)
    environment, rank, size = join()
    assert (rank, size) == (Gaspi_Runtime_getGlobalRank(runtime), Gaspi_Runtime_getGlobalSize(runtime))
    ring, previous = GaspiEx_new(environment, 3), (rank - 1) % size
    GaspiEx_connectTo(ring, previous, (rank + 1) % size, 5)
    write(ring, rank, 1, 2), write(ring, rank + 10)
    GaspiEnvironment_flush(environment), Gaspi_Runtime_flush(runtime)
    GaspiEnvironment_barrier(environment), Gaspi_Runtime_barrier(runtime)
    Gaspi_Runtime_del(runtime), GaspiEnvironment_del(environment), Gaspi_Segment_del(segment)
    assert [read(ring, 3), read(ring, 3)] == [[previous, 1, 2], [previous + 10, 0, 0]]
    GaspiEx_connectTo(ring, rank, rank, 6)
    write(ring, 7, 8, 9)
    assert read(ring, 3) == [7, 8, 9]
    GaspiEx_del(ring), GaspiEx_del(ring), GaspiEx_del(None), GaspiEnvironment_del(None)
    Gaspi_Printf(b"done")
"""


def program(code):
    return PRELUDE + textwrap.dedent(code)


@pytest.fixture
def library(tmp_path):
    os.symlink(fw.library_path(), tmp_path / "libPyGPI.so")
    return tmp_path / "libPyGPI.so"


def test_a_ring_exchanges_vectors_whatever_is_deleted_first(launch, library):
    lines = launch(2, program(RING), library).splitlines()
    assert sorted(lines) == [f"[rank {rank}] {text}" for rank in (0, 1) for text in ("100%s %n", "done")]


def launcher_variables(launcher, rank, port):
    return {
        "gaspi_run": {"GASPI_RANK": rank, "GASPI_NRANKS": 2, "GASPI_MASTER": "127.0.0.1", "FARWRITE_JOB_ID": port},
        "torchrun": {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port},
        "mpirun": {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": 2, "PMIX_NAMESPACE": port},
    }[launcher]


@pytest.mark.parametrize("launcher", ["gaspi_run", "torchrun", "mpirun"])
def test_it_starts_under_other_launchers(spawn, library, launcher):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        each = (launcher_variables(launcher, rank, taken.getsockname()[1]) for rank in (0, 1))
        each = [{"FARWRITE_INTERFACE": "lo"} | {name: str(value) for name, value in own.items()} for own in each]
        for rank, process in enumerate([spawn(program(RING), library, **variables) for variables in each]):
            out, err = process.communicate(timeout=PATIENCE)
            assert out == f"[rank {rank}] 100%s %n\n[rank {rank}] done\n", err


def test_what_was_written_arrives_after_a_new_connection_and_after_exit(launch, library):
    code = """
        import select
        environment, rank, size = join()
        exchanger, pids = GaspiEx_new(environment, 1), GaspiEx_new(environment, 1)
        (GaspiEx_connectRx if rank else GaspiEx_connectTx)(pids, 1 - rank, 9)
        GaspiEnvironment_barrier(environment)
        if rank == 0:
            write(pids, os.getpid())
            GaspiEx_connectTx(exchanger, 1, 1), write(exchanger, 1)
            GaspiEx_connectTx(exchanger, 1, 1), write(exchanger, 2)
            GaspiEx_connectTx(exchanger, 1, 2), GaspiEx_connectTx(exchanger, 1, 1), write(exchanger, 3)
        else:
            GaspiEx_connectRx(exchanger, 0, 1)
            try:
                select.select([os.pidfd_open(int(read(pids, 1)[0]))], [], [])
            except ProcessLookupError:
                pass
            first = read(exchanger, 1)
            GaspiEx_connectRx(exchanger, 0, 1)
            print(first + read(exchanger, 1) + read(exchanger, 1))
    """
    assert launch(2, program(code), library) == "[1.0, 2.0, 3.0]\n"


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("write(it, 1)", "GaspiEx_writeRemote: it is not connected"),
        ("GaspiEx_connectTo(it, 0, 0, 1), write(it, 1, 2, 3)", "3 elements does not fit a capacity of 2"),
        ("GaspiEx_connectTx(it, 1, 1)", "no rank 1 in a job of 1"),
        ("GaspiEx_new(environment, -1)", "the size cannot be negative"),
        ("GaspiEx_del(it), read(it, 1)", "this GaspiEx is closed"),
    ],
)
def test_a_mistake_prints_its_cause_and_ends_the_process(spawn, library, mistake, cause):
    code = f"environment = join()[0]\nit = GaspiEx_new(environment, 2)\n{mistake}\nprint('went on')"
    process = spawn(program(code), library)
    out, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, out) == (1, "") and cause in err


def test_an_exit_keeps_its_status_while_another_thread_waits(launch, library):
    code = """
        import threading
        environment, rank, size = join()
        ring = GaspiEx_new(environment, 1)
        GaspiEx_connectTo(ring, rank, rank, 1)
        read_one = threading.Event()
        threading.Thread(target=lambda: (read(ring, 1), read_one.set(), read(ring, 1)), daemon=True).start()
        write(ring, 1), read_one.wait(), GaspiEnvironment_barrier(environment)
        print("done")
    """
    assert launch(2, program(code), library).count("done") == 2


@pytest.mark.parametrize("call", ["read(ring, 1)", "[write(ring, 0) for _ in range(999)]"])
def test_ctrl_c_ends_a_wait_with_keyboard_interrupt(spawn, library, call):
    code = f"""
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        ring = GaspiEx_new(join()[0], 1)
        GaspiEx_connectTo(ring, 0, 0, 1)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            {call}
        except KeyboardInterrupt:
            GaspiEx_connectTo(ring, 0, 0, 2), write(ring, 5)
            print(read(ring, 1))
    """
    # Comprex's programs do not import the package.
    line = "os.execv(sys.executable, [sys.executable, '-c', 'import sys, numpy as np' + sys.argv[1], sys.argv[2]])"
    process = spawn(line, program(code), library, FARWRITE_TIMEOUT=str(10 * PATIENCE))
    assert process.communicate(timeout=PATIENCE) == ("[5.0]\n", "")
