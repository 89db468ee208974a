# shellcheck shell=bash
# Shared by benches/compare and benches/sweep: installs the peers in target/peers, and builds farwrite and their drivers.
source "$(dirname "${BASH_SOURCE[0]}")/../ci/tools/lib.sh"
ci/tools/setup base peers
peers=$target/peers

# from_conda_forge NAME PACKAGE...: the two MPIs have programs of the same names, so each gets a prefix of its own.
from_conda_forge() {
  [ ! -x "$peers/$1/bin/mpirun" ] || return 0
  command -v micromamba >/dev/null || die "UCX, Open MPI and MPICH come from conda-forge. Install micromamba first."
  micromamba create --yes --quiet --prefix "$peers/$1" --channel conda-forge "${@:2}" >&2
}

# build_driver PREFIX NAME LIBRARY...: compiles benches/NAME.c against that prefix.
build_driver() {
  local prefix=$peers/$1
  cc -O2 -Wall -Wextra -o "$prefix/bin/$2" "benches/$2.c" -isystem "$prefix/include" -L"$prefix/lib" \
    -Wl,-rpath,"$prefix/lib" -Wl,--allow-shlib-undefined "${@:3}"
}

# on_loopback COMMAND...: some peers listen on every interface, so all run in a network namespace that has no other.
on_loopback() {
  local as_root=()
  [ "$EUID" = 0 ] || as_root=(--map-root-user)
  unshare --net "${as_root[@]}" sh -c 'ip link set lo up && exec "$@"' sh "$@"
}

from_conda_forge openmpi openmpi=5 ucx=1.22
from_conda_forge mpich mpich=5
build_driver openmpi ucx_pair -lucp -lucs
build_driver openmpi mpi_allreduce -lmpi -lm
build_driver mpich mpi_allreduce -lmpi -lm
cargo build --locked --release --bin farwrite
export PYTHONDONTWRITEBYTECODE=1
