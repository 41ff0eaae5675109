name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # Without the browser tests, which `.ci/run` runs in Debian's Chromium.
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --editable ".[test]"
      - run: python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

  # The same tests, packages and Python that `.ci/run` tries under Wine.
  core:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    continue-on-error: ${{ matrix.os == 'macos-latest' }} # nothing in `.ci/run` stands in for macOS
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --editable ".[test-core]"
      - run: python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile -m "core and not slow"
