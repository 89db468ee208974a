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

  wheel:
    name: wheel for ${{ matrix.arch }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-latest }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: ci/wheel --arch ${{ matrix.arch }}
      - name: Install it and run it, where there is no Rust
        run: >
          docker run --rm --shm-size 1g --volume "$PWD:/checkout:ro" --workdir /checkout python:3.10-slim sh -ec
          'pip install dist/*.whl; farwrite run -n 2 -- python examples/python/first_write.py'
