"""compare.c under the fuzzer, with another libjpeg-turbo, on an old x86-64 and on ARM.

FUZZ_SECONDS and FUZZ_SEED in the environment give a longer run, or another one.
"""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

import hatch_build
from tests.vision.decode.jpegs import write_every_kind

FUZZ_SECONDS = int(os.environ.get("FUZZ_SECONDS", 60))
pytestmark = [pytest.mark.builds, pytest.mark.timeout(FUZZ_SECONDS + 300)]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it compares with x86-64")

ROUNDS = 40
SOURCES = [
    Path(__file__).with_name("compare.c"),
    *(path for path in hatch_build.DECODE.glob("c/*.c") if path.name != "module.c"),
]


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def build(folder, compiler, *flags):
    command = [program(compiler), "-O3", "-ffp-contract=off", f"-I{hatch_build.DECODE / 'c'}"]
    command += ["-Wall", "-Werror", *SOURCES, *flags, "-ljpeg", "-lm", "-o", folder / "compare"]
    subprocess.run(command, check=True)
    return folder / "compare"


def libjpeg_3(folder, system):
    """The compiler's flags for conda-forge's build of it."""
    command = [program("micromamba"), "create", "--quiet", "--yes", "--prefix", folder, "--no-deps"]
    command += ["--override-channels", "-c", "conda-forge", "--platform", system]
    subprocess.run([*command, "libjpeg-turbo=3.2"], check=True)
    return [f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib"]


def run(files, *command):
    return subprocess.check_output([*command, str(ROUNDS), *files], text=True)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_every_kind(tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return build(tmp_path_factory.mktemp("native"), "cc")


@pytest.fixture(scope="module")
def expected(files, native):
    printed = run(files, native)
    # A round decodes six windows of each whole file. Ours must have read most of them.
    assert int(printed.split()[0]) > 5 * ROUNDS * len(files)
    return printed


def test_the_fuzzer_finds_no_fault_and_no_difference_from_libjpeg(files, tmp_path):
    sanitizers = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    fuzzer = build(tmp_path, "clang", "-O2", "-g", "-DFUZZER", *sanitizers)
    (tmp_path / "found").mkdir()
    options = [f"-seed={os.environ.get('FUZZ_SEED', 1)}", f"-max_total_time={FUZZ_SECONDS}"]
    command = [fuzzer, *options, "found", files[0].parent]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-4000:]
    assert len(list((tmp_path / "found").iterdir())) > 20  # It got somewhere.


@on_x86
def test_libjpeg_turbo_3_gives_the_same(files, expected, tmp_path):
    assert run(files, build(tmp_path, "cc", *libjpeg_3(tmp_path / "jpeg", "linux-64"))) == expected


@on_x86
def test_an_x86_64_without_avx2_or_bmi2_gives_the_same(files, expected, native):
    assert run(files, program("qemu-x86_64"), "-cpu", "qemu64", native) == expected


@on_x86
def test_arm_gives_the_same(files, expected, tmp_path):
    flags = libjpeg_3(tmp_path / "jpeg", "linux-aarch64")
    built = build(tmp_path, "aarch64-linux-gnu-gcc", *flags)
    assert run(files, program("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", built) == expected
