name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    name: ${{ matrix.script }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # Together these are .ci/run.
        script: [ci/test, ci/heavy]
    container:
      # The scripts install Debian 12's packages, and ci/api reads this toolchain's rustdoc.
      image: rust:1.95-bookworm
      # The tests make network, mount and process namespaces.
      options: --privileged --init --shm-size 2g
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup component add clippy rustfmt
      - run: ${{ matrix.script }}
