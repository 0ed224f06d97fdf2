"""shmring on Linux with the calls that macOS lacks removed."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.data.writers import write_shards, write_tables
from tests.os import scenarios
from tests.vision.pictures import paint_detection_set, photograph, save

pytestmark = [pytest.mark.rest, pytest.mark.timeout(400)]

ROOT = Path(__file__).parents[2]
# A slash sorts before the B, and a backslash after it.
FOLDERS = ("a", "aB", "a/c")


def as_macos(*arguments):
    paths = [Path(__file__).with_name("as_macos"), ROOT]
    return [sys.executable, *arguments], {"PYTHONPATH": ":".join(map(str, paths))}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs the other system's Python, which must succeed."""

    def run(*arguments):
        command, variables = as_macos(*map(str, arguments))
        variables["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
        done = subprocess.run(
            command,
            cwd=ROOT,
            env=os.environ | variables,
            input=b"",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=360,
        )
        assert done.returncode == 0, done.stdout.decode(errors="replace")

    return run


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("données")
    for name in ("shards", "yolo"):
        (root / name).mkdir()
    write_shards(root / "shards")
    paint_detection_set(root / "yolo", count=10)
    for number, folder in enumerate(FOLDERS):
        for label in range(2):
            for suffix in ("jpg", "png"):
                path = root / f"classes/{label}/{folder}/picture.{suffix}"
                save(path, photograph(50, 70, seed=2 * number + label))
        (root / "tokens" / folder).mkdir(parents=True)
        # They hold the bytes that Windows' text mode would drop, or stop at.
        tokens = np.random.default_rng(number).choice([0x0A0D, 0x1A, 5, 300], 400)
        tokens.astype("<u2").tofile(root / "tokens" / folder / "part.bin")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        with pytest.MonkeyPatch.context() as folder_patch:
            folder_patch.chdir(root)
            write_tables()
        yield root


@pytest.fixture(scope="module")
def linux(files):
    return {name: scenarios.run(name, files) for name in scenarios.SCENARIOS}


@pytest.fixture(scope="module")
def other(python, files, linux, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seen")
    (folder / "states").write_bytes(pickle.dumps({n: seen["state"] for n, seen in linux.items()}))
    python("-m", "tests.os.scenarios", files, folder / "states", folder / "seen")
    return pickle.loads((folder / "seen").read_bytes())


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_batches_draws_and_states_equal_those_of_linux(linux, other, name):
    assert linux[name]["rest"]
    for part in ("before", "state", "rest"):
        assert scenarios.plain(other[name][part]) == scenarios.plain(linux[name][part])


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_a_checkpoint_moves_both_ways(linux, other, files, name):
    assert other[name]["resumed"] == linux[name]["rest"]
    assert scenarios.resume(name, files, other[name]["state"]) == linux[name]["rest"]


def test_each_imitated_worker_draws_what_a_real_one_does(other):
    assert other["stateful draws"] == scenarios.stateful_draws()


def test_what_differs_off_linux(python):
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/os/off_linux.py")
