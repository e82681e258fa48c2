name: Weekly

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: slow
            python: "3.11"
            make: test-slow test-cuda PINS=torch==2.14.1
          - name: oldest
            python: "3.12"
            make: test-oldest
          - name: newest
            python: "3.13"
            make: test-newest
          - name: vLLM
            python: "3.12"
            make: test-vllm
    env:
      PIP_NO_CACHE_DIR: "1" # a second copy of torch's CUDA wheels would crowd the runner's disk
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make --keep-going ${{ matrix.make }}
