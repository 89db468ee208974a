#!/usr/bin/env bash
# Prints the instructions that an 8-byte write over verbs costs, and fails if a count is over its limit.
# The profiles stay in target/tmp, for callgrind_annotate.
source "$(dirname "$0")/../ci/tools/lib.sh"
ci/tools/setup base callgrind
# A write runs no compiled code of any dependency, and optimising those of the tests would take a minute.
cargo bench --locked --no-default-features --features testing --bench instructions \
  --config 'profile.bench.package."*".opt-level=0'
