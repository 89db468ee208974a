"""Checks the crate's imports: they point down, they form no cycle, and only transport/ names a transport's module."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Name = tuple[str, ...]

LAYERS = [
    *("tags", "error", "sys", "address", "config", "memory", "registry", "reactor", "transport", "protocol"),
    *("control", "node", "etcd", "job", "collective", "train", "ffi"),
]
"""From the bottom up. Each may use those before it."""


def code_of(file: Path) -> str:
    """The file without its comments and its unit tests, which may use any layer."""
    text = re.split(r"^#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+ \{", file.read_text(), flags=re.MULTILINE)[0]
    return re.sub(r"^\s*//.*", "", text, flags=re.MULTILINE)


def is_for_tests(file: Path) -> bool:
    """Whether its parent declares it under `cfg(test)`."""
    parent = file.with_name("mod.rs")
    declaration = rf"#\[cfg\((all\()?test\b.*\n(pub\S* )?mod {file.stem};"
    return parent.exists() and re.search(declaration, parent.read_text()) is not None


def expand(tree: str) -> Iterator[str]:
    """The paths in `a::{b, c::{d, e}}`."""
    group = re.search(r"((?:\w+::)*)\{([^{}]*)\}", tree)
    if group is None:
        yield from (path.strip() for path in tree.split(",") if path.strip())
        return
    paths = [group[1] + item.strip() for item in group[2].split(",") if item.strip()]
    yield from expand(tree[: group.start()] + ",".join(paths) + tree[group.end() :])


class Crate:
    def __init__(self, source: Path) -> None:
        self.files: dict[Name, Path] = {}
        for file in sorted(source.rglob("*.rs")):
            parts = file.relative_to(source).with_suffix("").parts
            if parts[0] != "bin" and not is_for_tests(file):
                self.files[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = file
        self.uses = {module: list(self.paths_in(module)) for module in self.files}

    def paths_in(self, module: Name) -> Iterator[tuple[str, Name]]:
        """Each path into this crate that a module has, made absolute, after the name that it binds."""
        code = code_of(self.files[module])
        imported = [path for tree in re.findall(r"\buse ([^;]+);", code) for path in expand(tree)]
        inline = re.findall(r"\b(?:crate|super)(?:::\w+)+", re.sub(r"\buse [^;]+;", "", code))
        for written in imported + inline:
            path, _, alias = written.removesuffix("::self").partition(" as ")
            parts = path.split("::")
            bound = alias or parts[-1] if written in imported else ""
            base = module
            if parts[0] == "crate":
                base = ()
            elif parts[0] not in ("self", "super") and (*module, parts[0]) not in self.files:
                continue
            base = base[: len(base) - parts.count("super")]
            yield bound, (*base, *(part for part in parts if part not in ("crate", "self", "super")))

    def home_of(self, path: Name) -> Name:
        """The module that defines what `path` names, following re-exports."""
        length = max(length for length in range(len(path) + 1) if path[:length] in self.files)
        module, rest = path[:length], path[length:]
        for bound, source in self.uses[module]:
            if rest and bound == rest[0] and source != path[: length + 1]:
                return self.home_of(source + rest[1:])
        return module


def faults(crate: Crate) -> Iterator[str]:
    # Each directory in transport/ is a transport.
    transports = {file.parent.name for file in crate.files.values() if file.parent.parent.name == "transport"}
    among_siblings: dict[Name, set[Name]] = {}
    for module, uses in crate.uses.items():
        file = crate.files[module]
        if len(module) == 1 and module[0] not in LAYERS:
            yield f"{file} is in no layer; add it to LAYERS in {Path(__file__).name}"
        for _, path in uses:
            if path[:1] == ("transport",) != module[:1] and transports.intersection(path[1:2]):
                yield f"{file} names the transport {path[1]}; go through the seam in src/transport/mod.rs"
            home = crate.home_of(path)
            # Where the two part. A module and its own children count as one.
            depth = next((depth for depth, (a, b) in enumerate(zip(module, home)) if a != b), None)
            if depth is None:
                continue
            if depth > 0:
                among_siblings.setdefault(module[: depth + 1], set()).add(home[: depth + 1])
            elif {module[0], home[0]} <= set(LAYERS) and LAYERS.index(home[0]) > LAYERS.index(module[0]):
                yield f"{file} uses {'::'.join(path)}, which is in a higher layer"
    while True:
        try:
            TopologicalSorter(among_siblings).prepare()
            return
        except CycleError as error:
            cycle = error.args[1][::-1]
            yield f"a cycle of imports: {' -> '.join('::'.join(module) for module in cycle)}"
            among_siblings[cycle[0]].remove(cycle[1])


def main() -> None:
    crate = Crate(Path(sys.argv[1]))
    found = sorted(set(faults(crate)))
    if found:
        sys.exit("\n".join(found))
    print(f"the imports of {len(crate.files)} modules are in order")


if __name__ == "__main__":
    main()
