name: checks
on: [push, pull_request]
permissions:
  contents: read
jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the CPU build of torch, which the stand-in devices need
        run: |
          python -m venv .venv
          .venv/bin/pip install uv
          .venv/bin/uv pip install --torch-backend cpu torch==2.13.0
      # as root, so that it can start the one-node Slurm
      - run: sudo env "PATH=$PATH" bash .ci/run
