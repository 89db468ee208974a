#!/usr/bin/env bash
# Prints the instructions that an 8-byte write over verbs costs, and fails if a count is over its limit.
# The profiles stay in target/tmp, for callgrind_annotate.
source "$(dirname "$0")/../ci/tools/lib.sh"
ci/tools/setup base callgrind
cargo bench --locked --no-default-features --features testing --bench instructions
