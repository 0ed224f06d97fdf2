"""Lightning, accelerate, JAX and `shmring run`. Beside the stand-in, JAX has only the CPU."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests import stand_in
from tests.gpu.frameworks import BATCH_SIZE, EPOCHS, LENGTH

ROOT = Path(__file__).parents[2]
FRAMEWORKS = ("lightning", "accelerate")
INSTALLED = [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
# For each loader in frameworks.py.
PINNINGS = {"pin_memory": ["pin_memory"], "cpu": [None], "cuda": ["register", "stage"]}

pytestmark = [pytest.mark.rest, pytest.mark.timeout(240)]


@functools.cache
def train_with_all():
    """One process serves all the tests."""
    with tempfile.NamedTemporaryFile("r") as out:
        run(*stand_in.python(), "-m", "tests.gpu.frameworks", out.name, *INSTALLED)
        return json.load(out)


@pytest.mark.parametrize("option", PINNINGS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_training_matches_that_with_torchs_loader(framework, option):
    if framework not in INSTALLED:
        pytest.skip(f"{framework} is not installed")
    records = train_with_all()
    ours, theirs = records[f"{framework}, {option}"], records[f"{framework}, torch"]
    for record in (theirs, ours):
        assert "error" not in record, record["error"]
        assert record["indices"] == list(range(LENGTH)) * EPOCHS
        assert record["right"] and record["device"] == "cuda"
    assert theirs["weight"] > 0 and ours["weight"] == pytest.approx(theirs["weight"], rel=1e-5)
    assert ours["batches"] >= EPOCHS * LENGTH // BATCH_SIZE, "The batches did not use the ring."
    assert ours["pinning"] in PINNINGS[option]


def run(*arguments):
    # JAX would take most of the GPU's memory at once.
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    settings["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", ".")])
    command, environment = list(map(str, arguments)), os.environ | settings
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")
def test_jax_arrays_are_right_while_steps_run_late(real, width):
    done = run(sys.executable, "tests/gpu/with_jax.py", "cuda" if real else "cpu", width)
    assert done.stdout == "passed\n"


def test_an_unchanged_script_may_drop_a_pinned_batch_before_its_copy(width):
    script = [*stand_in.python(), "tests/gpu/unchanged.py", width]
    done = run(sys.executable, "-m", "shmring", "run", *script)
    assert json.loads(done.stdout) == [[index, index] for index in range(80)] * 2
    assert "40 batches carried by the ring" in done.stderr
