# shellcheck shell=bash
# Source it after ci/tools/lib.sh.

# use_torch: puts a Python with PyTorch for CPUs, transformers and pytest on PATH, and installs them if need be.
# The list of PyTorch's own tests that must pass is for this release.
# They take about 2 GB, so they are kept outside the checkout.
use_torch() {
  local cache=${XDG_CACHE_HOME:-$HOME/.cache}/farwrite
  local environment=$cache/torch-2.14
  mkdir -p "$cache"
  (
    flock 9
    if [ ! -e "$environment/complete" ]; then
      rm -rf "$environment"
      if command -v micromamba >/dev/null; then
        micromamba create --quiet --yes --prefix "$environment" --channel conda-forge \
          python=3.13 pytorch-cpu=2.14 transformers numpy pytest pip
        "$environment/bin/python" -m pip install --quiet expecttest
        # The package installs this program with no permission to run it.
        chmod +x "$environment/bin/torch_shm_manager"
      else
        python3 -m venv "$environment"
        "$environment/bin/python" -m pip install --quiet 'torch==2.14.*' transformers numpy pytest expecttest
      fi >&2
      touch "$environment/complete"
    fi
  ) 9>"$cache/torch.lock"
  export PATH=$environment/bin:$PATH
}
