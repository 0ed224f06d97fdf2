import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from shmring.vision._decode import extension
from tests.vision.pictures import encode, photograph

pytestmark = pytest.mark.rest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("compiler", ["cc", "false"])
def test_wheel_is_whole_and_works_outside_the_checkout(tmp_path, compiler):
    native = compiler == "cc"
    if native and extension.native is None:
        pytest.skip(extension.describe())
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    # musl's ldd fails on any extension, since Python's symbols are not among its libraries.
    (tmp_path / "ldd").symlink_to(shutil.which("false"))
    environment = {**os.environ, "CC": compiler, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(build, cwd=ROOT, env=environment, check=True, capture_output=True, timeout=60)
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    sources = {str(path.relative_to(ROOT)) for path in ROOT.glob("shmring/**/*.py")}
    assert all((site / name).exists() for name in {*sources, "shmring/py.typed"})
    metadata = next(site.glob("*.dist-info/METADATA")).read_text().splitlines()
    assert "License-Expression: MIT" in metadata and list(site.glob("*/licenses/LICENSE"))
    notices = {path.name for path in site.glob("*.dist-info/extra_metadata/libjpeg-turbo/*")}
    assert notices == ({"LICENSE.md", "README.ijg"} if native else set())
    required = [line for line in metadata if "Requires-Dist" in line and "extra ==" not in line]
    assert required and not [line for line in required if "opencv" in line or "torch" in line]
    code = f"""
import shmring._cli.main, shmring.vision
print(shmring.__file__, *shmring.RingLoader(range(3), 2))
print(shmring.vision.read_image({encode(photograph(4, 6), "JPEG")!r}).shape)
print(shmring.vision._decode.extension.describe(), open("/proc/self/maps").read())
import ctypes.util
if name := ctypes.util.find_library("jpeg"):  # Another library that needs the system's libjpeg.
    ctypes.CDLL(name)
    mapped = [line for line in open("/proc/self/maps") if "/libjpeg.so" in line]
    assert mapped and not [line for line in mapped if "shmring/vision" in line], mapped
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(site)},
        text=True,
        timeout=60,
    )
    assert printed.startswith(f"{site}/shmring/__init__.py [0 1] [2]\n(4, 6, 3)\n")
    assert (
        (f"{site}/shmring/vision/_decode/libjpeg" in printed)
        == native
        == ("libjpeg-dev" not in printed)
    )


def test_libraries_that_are_blocked_in_sys_modules_count_as_missing():
    code = """
import sys
blocked = "accelerate cupy cv2 jax lightning PIL pytorch_lightning torch torchdata torchvision"
sys.modules.update(dict.fromkeys([*blocked.split(), "torch.distributed", "torch.utils.data"]))
import numpy as np, shmring
for workers in (0, 1):
    print(*shmring.RingLoader(range(3), 2, num_workers=workers, start_method="fork"))
with shmring.Ring() as ring:
    ring.put(np.arange(2))
    print(ring.reader().read())
spec = [shmring.Field((), "int64")]
with shmring.Pipeline(lambda n, out: out.__setitem__(0, n), sum, spec=spec, num_workers=0) as pipe:
    print(*pipe.map(range(2)))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True, timeout=60)
    assert printed.splitlines() == ["[0 1] [2]", "[0 1] [2]", "[0 1]", "0 1"]


def test_make_replaces_an_environment_that_was_left_half_made(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to(sys.executable)
    make = ["make", ".venv/made.stamp", f"PYTHON={sys.executable}"]
    subprocess.run(make, cwd=tmp_path, check=True, capture_output=True, timeout=100)
    assert (tmp_path / ".venv/bin/pip").exists()
