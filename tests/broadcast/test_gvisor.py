"""A loader and a ring in the gVisor sandbox."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.protocol


def test_under_gvisor_a_loader_works_and_a_ring_works_or_says_why_not():
    sandbox = ["runsc", "--network=none", "--ignore-cgroups", "do"]
    if not shutil.which("runsc") or subprocess.run([*sandbox, "true"], timeout=30).returncode:
        pytest.skip("gVisor's runsc is missing, or cannot run here")
    code = """
import shmring
print(*shmring.RingLoader(range(4), 2, num_workers=1))
try:
    with shmring.Ring("sandboxed") as ring:
        shmring.Ring.attach("sandboxed").put(5)
        reader = ring.reader()
    print(list(reader))
except shmring.RingError as error:
    print(error)
"""
    command = [*sandbox, sys.executable, "-c", code]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=80)
    batches, outcome = printed.splitlines()
    assert batches == "[0 1] [2 3]" and (outcome == "[5]" or "a newer gVisor" in outcome)
