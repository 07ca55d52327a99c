name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # The oldest and the newest Python that the package admits.
        include:
          - { python: "3.11", torch: "2.13.0" }
          - { python: "3.15", torch: "2.15.0" }
    env:
      TORCH: ${{ matrix.torch }}
      # The CPU build of torch is a small part of the size of PyPI's.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: ~/.cache/kpnn2-pyg
          key: wheels-${{ runner.os }}-${{ matrix.python }}-${{ hashFiles('.ci/run') }}
      - run: bash .ci/run
