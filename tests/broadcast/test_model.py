"""spin visits every state of ring.pml, with a death possible at every step."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.protocol,
    pytest.mark.skipif(not shutil.which("spin"), reason="spin is not installed"),
]

MODEL = Path(__file__).with_name("ring.pml")
DEFAULTS = {"WRITERS": 1, "ITEMS": 3, "READERS": 1, "CAPACITY": 1, "DEATHS": 1, "SLEEPS": 1}
DEFAULTS |= {"OVERWRITE": 0, "LATEST": 0, "EARLY_END": 0, "MUTANT": "NONE"}
TWO_WRITERS, TWO_READERS = {"WRITERS": 2, "ITEMS": 1}, {"READERS": 2, "ITEMS": 2}


def check(folder, **settings):
    """What spin's verifier prints."""
    settings = DEFAULTS | settings
    for command in (
        ["spin", *(f"-D{name}={value}" for name, value in settings.items()), "-a", MODEL],
        ["cc", "-O1", "-w", "-DSAFETY", "-DCOLLAPSE", "-DMEMLIM=3000", "-o", "pan", "pan.c"],
    ):
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    verifier = ["./pan", "-E", "-n", "-m100000"]  # -E: the model's clock judges who may wait.
    return subprocess.run(verifier, cwd=folder, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    "settings",
    [
        {"CAPACITY": 2, "DEATHS": 3, "EARLY_END": 1},
        {"CAPACITY": 2, "LATEST": 1},
        {"OVERWRITE": 1, "DEATHS": 3, "EARLY_END": 1},
        TWO_WRITERS,
        {**TWO_WRITERS, "EARLY_END": 1, "SLEEPS": 0},
        {**TWO_WRITERS, "OVERWRITE": 1, "LATEST": 1, "SLEEPS": 0},
        {**TWO_READERS, "SLEEPS": 0},
        {**TWO_READERS, "DEATHS": 0},
        {**TWO_READERS, "ITEMS": 1, "EARLY_END": 1},
    ],
    ids=str,
)
def test_no_state_breaks_a_guarantee(tmp_path, settings):
    report = check(tmp_path, **settings)
    assert "errors: 0" in report, report
    assert not re.search("not completed|too small|out of memory|MEMLIM", report), report
    assert float(re.search(r"(\S+) states, stored", report)[1]) > 10_000


@pytest.mark.parametrize(
    ("mutant", "settings"),
    [
        ("RECHECK_CLAIM", TWO_WRITERS),
        ("CLEAR_TAG", {"OVERWRITE": 1}),
        ("CHECK_TAG", {"OVERWRITE": 1}),
        ("SEE_MUTEX_AT_END", {"EARLY_END": 1}),
        ("KEEP_TAIL", TWO_WRITERS),
        ("VACATE", TWO_READERS),
        ("WAKE_READERS", {}),
        ("LEASE", {"OVERWRITE": 1}),
    ],
)
def test_the_model_notices_a_missing_step(tmp_path, mutant, settings):
    assert "assertion violated" in check(tmp_path, MUTANT=mutant, **settings)
