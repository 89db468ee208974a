"""Runs PyTorch's own tests of torch.distributed on two CPU ranks.

torch_suite.py                  those in torch_suite.txt, on farwrite. It fails unless each of them passes.
torch_suite.py --all BACKEND    every test that Gloo may run, printing what became of each
"""

import argparse
import importlib
import multiprocessing
import os
import sys
import tempfile
import unittest
from pathlib import Path

LISTED = Path(__file__).with_suffix(".txt")


def load(backend, gate):
    """The tests for `backend`, of which those run that would for the back end called `gate`.

    The module decides what to skip when it is imported, from a variable, and knows only torch's own back ends.
    """
    os.environ["BACKEND"] = gate
    module = importlib.reload(importlib.import_module("torch.testing._internal.distributed.distributed_test"))
    os.environ["BACKEND"] = module.BACKEND = backend

    class Suite(module.TestDistBackend, module.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            # A spawned rank would spend most of its time importing torch.
            self._start_processes(multiprocessing.get_context("fork").Process)

        def run_test(self, name, pipe):
            # These choose by the back end's name whether to make their model.
            if name.startswith("test_accumulate_gradients"):
                module.BACKEND = gate
            super().run_test(name, pipe)

    return Suite


def outcome(suite, name):
    result = unittest.TestResult()
    unittest.TestSuite([suite(name)]).run(result)
    for _, trace in result.errors + result.failures:
        print(trace, file=sys.stderr)
    return "failed" if not result.wasSuccessful() else "skipped" if result.skipped else "passed"


def prepare(directory):
    os.environ.update(WORLD_SIZE="2", TEMP_DIR=directory, INIT_METHOD=f"file://{directory}/init")
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    import torch._dynamo  # noqa: F401  # Each rank's optimizer would import it anew.
    from torch.testing._internal import common_utils

    import farwrite.torch  # noqa: F401

    common_utils.SEED = 1234


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--all", metavar="BACKEND")
    backend = parser.parse_args().all
    listed = [line.split() for line in LISTED.read_text().splitlines() if not line.startswith("#")]
    outcomes = []
    with tempfile.TemporaryDirectory() as directory:
        prepare(directory)
        for gate in ["gloo"] if backend else ["gloo", "mpi"]:
            suite = load(backend or "farwrite", gate)
            every = unittest.TestLoader().getTestCaseNames(suite)
            for name in every if backend else [name for own, name in listed if own == gate]:
                outcomes.append(outcome(suite, name))
                print(outcomes[-1], name, flush=True)
    passed = outcomes.count("passed")
    print(f"{passed} of {len(outcomes)} passed")
    return int(not backend and not 0 < passed == len(listed))


if __name__ == "__main__":
    sys.exit(main())
