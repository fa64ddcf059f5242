"""The test beds, for tests and benchmarks. `with-beds.sh` starts them."""

import os
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
REPOSITORY = HERE.parents[1]
BASE = Path(os.environ.get("TRAINFLOW_BEDS", "/var/tmp/trainflow-beds"))
TOOLS = BASE / "tools"
OLDEST_PYTHON = TOOLS / "oldest-python/bin/python"
"""Python 3.8, the oldest that the agent supports. `install.sh` installs it."""
FRAMEWORKS = REPOSITORY / ".tools/frameworks/bin"
WITH_THIS_PYTHON = f'export PATH="{Path(sys.executable).parent}:$PATH" OMP_NUM_THREADS=1'
"""A line of `setup` that gives a node or pod this environment's PyTorch."""


def eventually(condition, seconds=90, what=None):
    """The first true value of `condition`."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"gave up waiting for {what or condition}"
        time.sleep(min(0.1 + waited / 10, 1))
    return value


def output_of(*argv, check=True, **options):
    done = subprocess.run([str(word) for word in argv], capture_output=True, text=True, **options)
    assert not (check and done.returncode), f"{argv} failed: {done.stdout}{done.stderr}"
    return done.stdout.strip()
