"""The symbols of ComprEx.py, called through ctypes as that module calls them."""

import textwrap

import pytest

PRELUDE = """
import ctypes, types
P, I, F, V = ctypes.c_void_p, ctypes.c_int, ctypes.c_float, np.ctypeslib.ndpointer(np.float32)
signatures = {
    "Comprex_new": (P, P, I, F),
    "Comprex_del Comprex_resetRests Comprex_flushRests": (None, P),
    "Comprex_setThreshold Comprex_setCompressor": (None, P, P),
    "Comprex_getRests Comprex_writeRemote Comprex_readRemote Comprex_readRemote_add": (None, P, V, I),
    "Comprex_connectTo": (None, P, I, I, I),
    "Comprex_connectTx Comprex_connectRx": (None, P, I, I),
    "ThresholdNone_new CompressorNone_new CompressorRLE_new CompressorIndexPairs_new": (P,),
    "ThresholdConst_new ThresholdTopK_new": (P, F),
    "ThresholdNone_del ThresholdConst_del ThresholdTopK_del": (None, P),
    "CompressorNone_del CompressorRLE_del CompressorIndexPairs_del": (None, P),
    "ThresholdConst_getThreshold ThresholdTopK_getThreshold": (F, P),
}
assert len(" ".join(signatures).split()) == 27
signatures |= {"GaspiEnvironment_new": (P, I), "GaspiEnvironment_get_rank": (I, P)}
c = ctypes.CDLL(fw.library_path())
for names, (result, *arguments) in signatures.items():
    for name in names.split():
        getattr(c, name).restype, getattr(c, name).argtypes = result, arguments
environment = c.GaspiEnvironment_new(1 << 20)
rank, comprex = c.GaspiEnvironment_get_rank(environment), c.Comprex_new(environment, 4, 0.1)

def write(*values):
    c.Comprex_writeRemote(comprex, np.array(values, np.float32), len(values))

def get(function):
    vector = np.full(4, 100, np.float32)
    function(comprex, vector, 4)
    return vector.tolist()
"""


def program(code):
    return PRELUDE + textwrap.dedent(code)


def test_thresholds_rests_and_flushes_between_two_ranks(launch):
    code = """
        c.Comprex_connectTo(comprex, 1 - rank, 1 - rank, 3)
        threshold = c.ThresholdConst_new(2.5)
        assert c.ThresholdConst_getThreshold(threshold) == 2.5
        c.Comprex_setThreshold(comprex, threshold)
        c.ThresholdConst_del(threshold)
        for compressor in (c.CompressorRLE_new(), c.CompressorIndexPairs_new()):
            c.Comprex_setCompressor(comprex, compressor)
            write(1, -2, 3 + rank, 0)
            write(1, -2)
            assert get(c.Comprex_getRests) == [2, 0, 0, 0]
            c.Comprex_flushRests(comprex)
            assert get(c.Comprex_readRemote) == [0, 0, 4 - rank, 0]
            assert get(c.Comprex_readRemote_add) == [100, 96, 100, 100]
            assert get(c.Comprex_readRemote) == [2, 0, 0, 0]

        c.Comprex_setThreshold(comprex, c.ThresholdTopK_new(0.25))
        write(1, -9, 3, 0)
        assert get(c.Comprex_readRemote) == [0, -9, 0, 0]
        c.Comprex_setCompressor(comprex, c.CompressorNone_new())
        write(0, 0, 0, 5)
        assert get(c.Comprex_readRemote) == [1, 0, 3, 5]
        print("done")
    """
    assert launch(2, program(code)).count("done") == 2


def test_rests_outlast_a_connection_and_finalisers_come_in_any_order(spawn):
    code = """
        c.Comprex_setThreshold(comprex, c.ThresholdConst_new(9))
        c.Comprex_connectTx(comprex, 0, 1)
        write(1, 2, 3, 4)
        c.Comprex_connectTx(comprex, 0, 2)
        c.Comprex_connectRx(comprex, 0, 2)
        write(9, 0, 0, 0)
        assert get(c.Comprex_readRemote) == [10, 0, 0, 0] and get(c.Comprex_getRests) == [0, 2, 3, 4]
        c.Comprex_resetRests(comprex)
        c.Comprex_setThreshold(comprex, c.ThresholdNone_new())
        write(0.5)
        assert get(c.Comprex_readRemote) == [0.5, 0, 0, 0]
        for pointer in (None, comprex, comprex):
            c.Comprex_del(pointer)
    """
    process = spawn(program(code))
    assert (process.stderr.read(), process.wait()) == ("", 0)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("write(1)", "not connected"),
        ("c.Comprex_connectTx(comprex, 0, 0); write(1, 2, 3, 4, 5)", "5 elements does not fit a capacity of 4"),
        ("c.ThresholdTopK_new(50)", "fraction from 0 to 1"),
        ("c.Comprex_setThreshold(comprex, c.CompressorRLE_new())", "not a threshold"),
    ],
)
def test_an_error_prints_its_cause_and_ends_the_process(spawn, code, cause):
    process = spawn(program(code))
    assert cause in process.stderr.read() and process.wait() == 1
