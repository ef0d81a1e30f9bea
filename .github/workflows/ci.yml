name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  checks:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          # The files that ignored_tests reads are not in the repository.
          - {name: checks, arguments: --without ignored_tests}
          - {name: upgrade, arguments: upgrade}
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    # tests/tools.sh installs Debian's packages.
    container:
      image: rust:1-bookworm
      options: --init --shm-size 1g
    steps:
      - uses: actions/checkout@v5
        with:
          # The upgrade test builds the previous release from the history.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: rustup component add clippy rustfmt
      - run: .ci/run ${{ matrix.arguments }}
