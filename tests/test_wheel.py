"""`make wheel` gives a wheel that runs the README in an environment of its own."""

import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.vision.pictures import photograph, save

pytestmark = [pytest.mark.builds, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[1]
README = "".join(
    re.findall(r"^```python\n(.*?)^```$", (ROOT / "README.md").read_text(), re.M | re.S)
)
WITHOUT_TORCH = README.replace("import torch", "").replace(
    '"cuda" if torch.cuda.is_available() else "cpu"', "None"
)
AFTER = "print(open('/proc/self/maps').read())"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    make = ["make", "wheel", f"DIST={folder}", f"PYTHON={sys.executable}"]
    subprocess.run(make, cwd=ROOT, check=True)
    (path,) = folder.iterdir()
    return path


def test_it_suits_many_linuxes_and_pythons_and_has_libjpegs_licence(wheel):
    assert "manylinux" in wheel.name and "-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert len([name for name in names if name.endswith(".so")]) == 2
    assert any(name.endswith("libjpeg-turbo/LICENSE.md") for name in names)


def test_it_runs_the_readme_with_its_own_libjpeg(wheel, tmp_path):
    def run(program, *arguments):
        # There is no compiler on this PATH.
        command, environment = [tmp_path / "venv/bin" / program, *arguments], {"PATH": "/none"}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    install = [sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install"]
    subprocess.run([*install, "--only-binary=:all:", f"{wheel}[opencv]"], cwd=tmp_path, check=True)
    for number in range(3):
        save(tmp_path / f"imagenet/train/{number}/0.jpg", photograph(300, 400))

    printed = run("python", "-c", WITHOUT_TORCH + AFTER)
    assert printed.startswith("(3, 3, 224, 224) cpu\n[99 99 99]\n")
    libjpegs = set(re.findall(r"\S+/libjpeg\S+", printed))
    assert all(path.startswith(str(tmp_path)) for path in libjpegs)
    assert any("shmring/vision" in path for path in libjpegs)

    # torch takes gigabytes, so the environment borrows ours.
    site = next(tmp_path.glob("venv/lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    printed = run("python", "-c", README)
    assert printed.startswith("torch.Size([3, 3, 224, 224]) cpu\n")
    (tmp_path / "train.py").write_text(
        "import torch\nif __name__ == '__main__':\n"
        "    print(*torch.utils.data.DataLoader(range(4), 2, num_workers=1))"
    )
    assert run("shmring", "run", "train.py", "--epochs", "90") == "tensor([0, 1]) tensor([2, 3])\n"
