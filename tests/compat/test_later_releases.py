"""Altered copies of torch and timm stand for later releases. Each loses only what has changed."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest

from tests.torch import helpers

pytestmark = [pytest.mark.programs, pytest.mark.timeout(300)]

SCRIPT = Path(__file__).with_name("altered_torch_script.py")
LOADER, WORKER = "utils/data/dataloader.py", "utils/data/_utils/worker.py"


@pytest.fixture
def alter_package(tmp_path, monkeypatch):
    """Puts a copy of a package on the path of `helpers.python`. Unaltered parts are links."""
    monkeypatch.setitem(helpers.ENVIRONMENT, "PYTHONPATH", f"{tmp_path}:{helpers.ROOT}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def replace_text(package, relative_path, old, new):
        source, target = Path(importlib.util.find_spec(package).origin).parent, tmp_path / package
        for part in Path(relative_path).parts:
            if target.is_symlink():
                target.unlink()
            if not target.exists():
                target.mkdir()
                for child in source.iterdir():
                    if child.name != "__pycache__":
                        (target / child.name).symlink_to(child)
                shutil.copytree(source / "__pycache__", target / "__pycache__")
            source, target = source / part, target / part
        text = target.read_text()
        assert old in text
        target.unlink()
        target.write_text(text.replace(old, new))

    return replace_text


def run_comparison():
    return json.loads(helpers.python(SCRIPT).stdout)


def test_compatible_torch_runs_at_full_speed_unless_a_new_option_is_set(alter_package, tmp_path):
    alter_package("torch", "version.py", "__version__ = '", "__version__ = '9")
    alter_package("torch", WORKER, "_generate_state", "_derive_numpy_seed")
    alter_package("torch", LOADER, "in_order: bool = True,", "in_order=True, seed_offset=0,")
    assignment = "self.in_order = in_order"
    alter_package("torch", LOADER, assignment, f"{assignment}; self.seed_offset = seed_offset")
    alter_package("torch", LOADER, "  self._base_seed,", "  self._base_seed + loader.seed_offset,")
    assert run_comparison() == {
        "carried": [True, True],
        "warnings": [],
        "differences": [],
        "carried with the new option": [False, False],
    }
    (cached,) = (tmp_path / "cache/shmring").glob("torch-*.json")
    assert json.loads(cached.read_text()) == {}


@pytest.mark.parametrize(
    ("capability", "path", "old", "new"),
    [
        ("loader", WORKER, "seed = base_seed + worker_id", "seed = base_seed + 2 * worker_id"),
        ("collation", "utils/data/_utils/collate.py", "dtype=torch.float64", "dtype=torch.float32"),
        (
            "samplers",
            "utils/data/sampler.py",
            "generator.manual_seed(seed)",
            "generator.manual_seed(seed // 2)",
        ),
    ],
    ids=["loader", "collation", "samplers"],
)
def test_changed_torch_loses_only_that_capability(alter_package, capability, path, old, new):
    alter_package("torch", path, old, new)
    report = run_comparison()
    assert report["differences"] == [capability]
    assert report["carried"] == [capability != "loader"] * 2
    assert sum("does not know torch" in message for message in report["warnings"]) == 1


TIMM_SCRIPT = """
import warnings
import numpy as np, timm.data
from shmring import vision

warnings.simplefilter("error", RuntimeWarning)
image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
policy = timm.data.rand_augment_transform("rand-m9", {})
try:
    compose = vision.Compose([policy])
except RuntimeWarning as warning:
    print(warning)
    compose = vision.Compose([policy])
first, second = ([compose(image, np.random.default_rng(seed)) for seed in range(9)] for _ in "ab")
assert np.array_equal(first, second) and len({sample.tobytes() for sample in first}) > 1
"""


def test_compatible_timm_draws_from_the_samples_generator_with_no_warning(alter_package):
    alter_package("timm", "version.py", "__version__ = '", "__version__ = '9")
    alter_package("timm", "data/auto_augment.py", "import random\n", "lazy import random\n")
    assert helpers.python("-c", TIMM_SCRIPT).stdout == ""


def test_timm_with_opaque_policies_still_draws_from_the_samples_generator(alter_package):
    alter_package("timm", "data/auto_augment.py", "self.ops", "self._operations")
    assert "targets rejects its augmentation policies" in helpers.python("-c", TIMM_SCRIPT).stdout
