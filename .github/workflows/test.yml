name: test

on: [push, pull_request]

permissions:
  contents: read

env:
  # PyTorch's CPU build. PyPI's brings several GB of CUDA into each environment.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

# The real data is not part of the project, so its checks are skipped here.
jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: settings.ini
      - run: make test

  install:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # pip clones this checkout
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: settings.ini
      - uses: quarto-dev/quarto-actions/setup@v2
        with:
          version: 1.9.38
      - run: make test-install
