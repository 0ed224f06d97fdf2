"""Imports point down the list in docs/how-it-works.md, and the public surface is what we say."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import shmring

pytestmark = pytest.mark.core

PACKAGE = Path(shmring.__file__).parent
# The parts of a package, from the top down. Its `__init__` is above them all, and "*" stands for
# its other files.
LAYERS = {
    "shmring": [
        *("__main__", "_cli", "torch", "vision", "data"),
        *("_loader", "_pipeline", "_broadcast"),
        *("_output", "_engine", "_batch", "_slots", "_arguments", "_compat", "_os"),
        *("_progress", "_warnings", "_moved", "errors"),
    ],
    "shmring.vision": [
        *("_preview", "_datasets", "_labels", "_fields", "_steps", "_device", "_canvas", "_decode"),
        *("_arguments", "_errors"),
    ],
    "shmring.data": ["*", "_formats", "_storage"],
}


@pytest.fixture(scope="module")
def imports():
    """Our modules that each one imports, also inside a function or only for annotations."""
    paths = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in sorted(PACKAGE.rglob("*.py"))
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}

    def imported_by(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    yield name if name in paths else node.module

    return {name: paths.keys() & imported_by(path) for name, path in paths.items()}


@pytest.mark.parametrize("package", LAYERS)
def test_imports_point_down(imports, package):
    def depth(module):
        if module == package:
            return -1
        part, layers = module.removeprefix(f"{package}.").split(".")[0], LAYERS[package]
        assert part in layers or "*" in layers, f"Give {module} a place in LAYERS."
        return layers.index(part if part in layers else "*")

    inside = {module for module in imports if f"{module}.".startswith(f"{package}.")}
    assert [
        f"{module} imports {other}"
        for module in sorted(inside)
        for other in imports[module] & inside
        if depth(other) < depth(module)
    ] == []


def test_no_import_is_circular(imports):
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is imported by ".join(error.args[1]))


def test_each_test_file_belongs_to_one_make_target():
    markers = "light|core|rest|survival|frameworks|servers|builds|protocol|programs"
    target = re.compile(rf"pytest\.mark\.({markers})\b")
    files = Path(__file__).parent.rglob("test_*.py")
    assert [path for path in files if len(target.findall(path.read_text())) != 1] == []


def test_linux_calls_stay_in_the_os_package():
    modules = "ctypes|fcntl|resource|select|_thread"
    calls = "memfd_create|eventfd|pidfd_open|posix_fallocate|sched_getaffinity|kill|pipe"
    linux = re.compile(rf"(import|from) ({modules})\b|\bos\.({calls})\b|[\"']/(proc|sys)/")
    assert [
        f"{path.relative_to(PACKAGE)}: {found[0]}"
        for path in sorted(PACKAGE.rglob("*.py"))
        if path.parent.name != "_os" and (found := linux.search(path.read_text()))
    ] == []


def test_nothing_outside_reaches_into_the_engine():
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_engine"]
    reach = re.compile(r"(?<!shmring\._)engine\._\w")
    assert [path.name for path in outside if reach.search(path.read_text())] == []


def test_only_the_documented_modules_are_public():
    paths = (path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))
    names = {"/".join(path.with_suffix("").parts).removesuffix("/__init__") for path in paths}
    public = {name for name in names if "/_" not in f"/{name}"}
    assert public == {"data", "errors", "torch", "vision"}


@pytest.mark.parametrize("module", ["shmring", "shmring.data", "shmring.torch", "shmring.vision"])
def test_every_public_name_is_documented(module):
    manual = "".join(path.read_text() for path in Path(__file__).parents[1].glob("docs/*.md"))
    assert [name for name in __import__(module, fromlist="_").__all__ if name not in manual] == []


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


def test_import_and_a_plain_loop_load_no_framework():
    code = (
        "import shmring, sys; list(shmring.RingLoader(range(3)));"
        "print({'torch', 'cv2', 'cupy', 'matplotlib'} & {*sys.modules})"
    )
    assert python(code).stdout == "set()\n"
