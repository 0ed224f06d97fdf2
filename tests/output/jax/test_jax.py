"""JAX and Keras on the CPU, with two devices. Each runs in a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_docs import ROOT, blocks
from tests.vision.test_examples import paint_classes

pytestmark = pytest.mark.programs

ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": str(ROOT)}


def run(*arguments, cwd=ROOT, **environment):
    environment = {**os.environ, **ENVIRONMENT, **environment}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr[-5000:]
    return done.stdout


def test_arrays_are_right_and_workers_neither_warn_nor_run_the_script_again():
    assert run(Path(__file__).with_name("checks.py")) == "imported\npassed\n"


def test_the_example_learns(tmp_path):
    paint_classes(tmp_path)
    output = run(ROOT / "examples/train_jax.py", tmp_path, "--batch-size", 8)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]
    assert len(losses) == 10 and losses[-1] < losses[0] / 4


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_the_manuals_snippets_run_and_its_keras_model_learns(tmp_path, backend):
    paint_classes(tmp_path / "imagenet/train")
    code = "\n".join(blocks(ROOT / "docs/jax.md", "python"))
    code += "print(loader.stats().batches, *history.history['loss'])"
    (tmp_path / "a.py").write_text(code)
    environment = {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}
    environment["PYTHONWARNINGS"] = "ignore:Explicitly requested dtype int64"  # By Keras, of JAX.
    output = run("a.py", cwd=tmp_path, **environment)
    batches, *losses = list(map(float, output.splitlines()[-1].split()))
    assert len(losses) == 5 and losses[-1] < losses[0]
    assert 15 <= batches < 20  # Keras has repeated none.
