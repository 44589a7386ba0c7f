name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        # ONNX Runtime needs macOS 14 or newer on Apple silicon, which macos-latest has.
        os: [ubuntu-latest, windows-latest, macos-latest]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: pyproject.toml
      - run: python -m pip install -e ".[dev]"
      # These are the commands of `make lint` and `make test`, since Windows has no make. Each has a step of its own,
      # because PowerShell goes on after a command that fails.
      - run: ruff check .
      - run: ruff format --check .
      # mypy checks the branches of the system that it runs on. Newer Pythons bring libraries with other stubs.
      - run: mypy
        if: matrix.python == '3.11'
      - run: lint-imports
      - run: pytest -n auto
