"""Prints the public names of the Python package with their signatures, one a line."""

import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any
from unittest.mock import MagicMock

CONSTRUCTED = """Client Feeder Master MasterClient Node Overlapped Publisher RecordReader RecordWriter SampleWriter
    Shard Subscriber Worker""".split()
SPECIAL = [f"__{name}__" for name in "aenter aexit await contains enter exit getitem init iter len next".split()]


def signature(function: Any) -> str:
    """Without annotations, whose spelling differs between versions of Python and numpy."""
    whole = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in whole.parameters.values()]
    text = str(whole.replace(parameters=bare, return_annotation=whole.empty))
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def members(path: str, kind: type) -> Iterator[str]:
    ours = [base for base in kind.__mro__ if base.__module__.startswith("farwrite")]
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    for name in sorted(names):
        value = getattr(kind, name, None)
        if inspect.isfunction(value) or inspect.ismethod(value):
            # Only the package makes the objects whose constructors take its handles, or their parts.
            is_internal = name == "__init__" and kind.__name__ not in CONSTRUCTED
            if not name.startswith("_") or (name in SPECIAL and not is_internal):
                yield f"{path}.{name}{signature(value)}"
        elif not name.startswith("_"):
            yield f"{path}.{name}"


# Listing farwrite.torch needs only that its imports succeed.
for imported in ("torch", "torch.distributed", "torch.distributed.algorithms.join", "torch.nn.parallel"):
    sys.modules[imported] = MagicMock()
for module in map(importlib.import_module, ("farwrite", "farwrite.torch")):
    for name in sorted(module.__all__):
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        if not inspect.getdoc(value):
            raise SystemExit(f"{path} has no docstring")
        if isinstance(value, type):
            bases = [base.__name__ for base in value.__bases__ if issubclass(base, BaseException)]
            print(f"class {path}({', '.join(bases)})", *members(path, value), sep="\n")
        else:
            print(f"{path}{signature(value)}")
