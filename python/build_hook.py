"""Builds the shared library and the `farwrite` command with cargo, and puts them in the wheel.

FARWRITE_BUILD_FEATURES replaces the optional feature `verbs`, and FARWRITE_BUILD_PROFILE the profile `release`.
"""

import json
import os
import shutil
import subprocess
import sysconfig
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def _variable(name: str, default: str) -> str:
    return os.environ.get(name, "").strip().lower() or default


def _cargo(root: str, suffix: str, *arguments: str) -> str:
    """Runs cargo, and returns the path that ends in `suffix` among what it built."""
    home = os.environ.get("CARGO_HOME", os.path.expanduser("~/.cargo"))
    cargo = shutil.which(os.environ.get("CARGO", "cargo")) or shutil.which("cargo", path=os.path.join(home, "bin"))
    if cargo is None:
        raise RuntimeError("building farwrite needs Rust's cargo, which is not on PATH; install it with rustup")
    features = "ffi,cli," + _variable("FARWRITE_BUILD_FEATURES", "verbs")
    options = [
        "--no-default-features",
        "--features",
        features,
        "--profile",
        _variable("FARWRITE_BUILD_PROFILE", "release"),
    ]
    command = [cargo, *arguments, "--locked", *options, "--message-format=json-render-diagnostics"]
    built = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True)
    if built.returncode != 0:
        raise RuntimeError(
            "cargo failed; see its messages above. The verbs transport needs cmake and libclang to build "
            "(Debian: cmake libclang-dev), and FARWRITE_BUILD_FEATURES=cli leaves it out."
        )
    messages = (json.loads(line) for line in built.stdout.splitlines() if line.startswith("{"))
    paths: list[str] = [path for message in messages for path in message.get("filenames", [])]
    return next(path for path in paths if path.endswith(suffix))


class CargoHook(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library = _cargo(self.root, "/libfarwrite.so", "rustc", "--lib", "--crate-type", "cdylib")
        build_data["shared_scripts"][_cargo(self.root, "/farwrite", "build", "--bin", "farwrite")] = "farwrite"
        if version == "editable":
            shutil.copy(library, os.path.join(self.root, "python", "farwrite"))
        else:
            build_data["force_include"][library] = "farwrite/libfarwrite.so"
            build_data["force_include"][os.path.join(self.root, "include", "farwrite.h")] = "farwrite/farwrite.h"
        # The library does not link to Python, so one wheel serves every version.
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
