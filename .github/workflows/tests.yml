name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tox:
    name: ${{ matrix.tox }}, Python ${{ matrix.python }}, ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.11", tox: "lint,types" }
          - { os: ubuntu-latest, python: "3.11", tox: py311 }
          - { os: ubuntu-latest, python: "3.14", tox: py314 }
          - { os: ubuntu-latest, python: "3.11", tox: lowest }
          - { os: ubuntu-latest, python: "3.13", tox: portable }
          - { os: macos-latest, python: "3.13", tox: conformance }
          - { os: macos-latest, python: "3.13", tox: py313 }
          # The rest of the suite runs POSIX shells and tools.
          - os: windows-latest
            python: "3.13"
            tox: conformance
            tests: cuprum/unittests/system/on_windows.py cuprum/unittests/standard/on_windows.py
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install the programs that some tests use
        if: runner.os == 'Linux' && matrix.tox != 'lint,types'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq curl jq openssh-client postgresql sqlite3 time
      - run: python -m pip install tox
      - run: python -m tox run -e "${{ matrix.tox }}" -- ${{ matrix.tests }}
