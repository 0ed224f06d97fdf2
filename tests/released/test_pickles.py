"""Objects do what they did in each release, and so do those that the release itself pickled."""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bench.file_server import serving
from shmring import RingLoader, vision
from tests.released import objects

pytestmark = pytest.mark.rest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", params=objects.RELEASES)
def release(request, tmp_path_factory):
    """What that release, taken from git's history, has saved."""
    commit, folder = request.param, tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", commit, "shmring"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this copy of the project lacks its git history")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    objects.write_files(folder)
    with serving(folder) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder / "indexes"))
        code = "import sys, tests.released.objects as objects; objects.save_all(*sys.argv[1:])"
        subprocess.run(
            [sys.executable, "-c", code, commit, folder, url],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"},
            check=True,
        )
        saved, names = pickle.loads((folder / "saved.pickle").read_bytes())
        yield SimpleNamespace(commit=commit, folder=folder, url=url, saved=saved, names=names)


def test_objects_made_today_do_what_they_did(release):
    for name, thing in objects.objects(release.commit, release.folder, release.url).items():
        if "stats" not in name:  # They hold timings.
            found = objects.results(thing, release.folder)
            np.testing.assert_equal(found, release.saved[name][2], name)


@pytest.mark.parametrize("way", ["pickle", "torch.save", "pickled again"])
def test_pickled_objects_do_what_they_did(release, way):
    for name, (pickled, checkpoint, wanted) in release.saved.items():
        if way == "torch.save":
            thing = torch.load(io.BytesIO(checkpoint), weights_only=False)["thing"]
        else:
            thing = pickle.loads(pickled)
        if way == "pickled again":
            thing = pickle.loads(pickle.dumps(thing))
        np.testing.assert_equal(objects.results(thing, release.folder), wanted, name)


def test_a_pickled_dataset_goes_to_a_spawned_worker(release):
    pickled, _, (first_epoch, _) = release.saved["cached folder"]
    dataset, options = pickle.loads(pickled), {"num_workers": 1, "start_method": "spawn"}
    with RingLoader(dataset, 3, shuffle=True, seed=3, **options) as loader:
        np.testing.assert_equal(list(loader), first_epoch)
    assert dataset.cached == len(dataset)


def test_every_public_class_function_and_error_is_found_under_its_old_module(release):
    assert len(release.names) > 30
    for name, pickled in release.names.items():
        assert pickle.loads(pickled).__qualname__ == name


def test_a_strict_torch_load_admits_a_step_by_its_old_name(release):
    _, checkpoint, _ = release.saved["letterbox"]
    module = "_steps.letterbox" if release.commit == objects.THIRD else "_letterbox"
    old_name = f"shmring.vision.{module}.Letterbox"
    with pytest.raises(pickle.UnpicklingError, match=old_name):
        torch.load(io.BytesIO(checkpoint), weights_only=True)
    with torch.serialization.safe_globals([(vision.Letterbox, old_name)]):
        assert torch.load(io.BytesIO(checkpoint), weights_only=True)["thing"].size == (64, 64)
