import runpy
import subprocess
import sys

import numpy as np
import pytest

from tests.engine.support import ROOT

pytestmark = pytest.mark.survival

SOAK = str(ROOT / "bench" / "soak.py")


def test_short_soak_passes():
    command = [sys.executable, SOAK, "--batches", "4000", "--kills", "6", "--cycles", "2"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert {"batches: 4,000", "restarts: 6", "wrong rows: 0", "passed"} <= set(lines)
    assert {"ring items: 2,000", "ring kills: 6"} <= set(lines)


def test_soak_notices_one_wrong_byte_and_one_leaked_descriptor(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    soak = runpy.run_path(SOAK)
    rows = np.stack([soak["row"](index, 3) for index in (5, 9)])
    rows[1, -1] ^= 1
    assert soak["wrong_rows"]((rows, np.array([5, 9])), 3) == 1
    assert not soak["flat"]("", [{"descriptors": count} for count in (7, 7, 7, 8)])
