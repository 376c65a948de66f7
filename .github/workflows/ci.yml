name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      matrix:
        python: ["3.10", "3.12"]
    env:
      # The CPU build of PyTorch: one CUDA build for each environment would fill the runner's disk.
      PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # The runner has no nvcc, so nox installs the packages' `nvcc` extra. A skipped compile test fails.
      - run: .ci/run
