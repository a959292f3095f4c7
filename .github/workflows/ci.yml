name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        target: [test, lint, docs, test-resolve, test-wheel, test-sparse]
    env:
      OMP_NUM_THREADS: 1
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: '3.11'
      - if: matrix.target == 'test' || matrix.target == 'test-sparse'
        uses: mamba-org/setup-micromamba@v2
      - run: ${{ matrix.target == 'test' && '.ci/with-postgres' || '' }} make ${{ matrix.target }} TEST_ARGS='-n auto'
