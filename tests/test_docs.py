"""The manual's snippets run, and its links lead somewhere."""

import ast
import asyncio
import importlib
import operator
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import shmring
from shmring import vision
from shmring._cli.main import main
from tests.data.writers import write_tables, write_tar
from tests.torch.helpers import python
from tests.vision.pictures import photograph, save

pytestmark = pytest.mark.rest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.M | re.S)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


def make_targets():
    return " ".join(re.findall(r"^([\w -]+):", (ROOT / "Makefile").read_text(), re.M)).split()


class Boxes(torch.nn.Module):
    def forward(self, batch):
        return np.ones((len(batch["image"]), 3, 6))


@pytest.fixture
def readers_things(tmp_path, monkeypatch):
    """The files and objects that snippets take the reader to have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations

    paths = [tmp_path / f"imagenet/train/{n % 2}/{n}.jpg" for n in range(6)]
    for path in paths:
        save(path, photograph(90, 120))
    save(tmp_path / "coco/images/train/0.jpg", photograph(90, 120))
    (tmp_path / "coco/labels/train").mkdir(parents=True)
    (tmp_path / "coco/labels/train/0.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for shard in range(3):
        write_tar(f"train-{shard:03}.tar", [("a.jpg", paths[shard].read_bytes()), ("a.cls", b"1")])
    mask = np.zeros((90, 120), np.uint8)
    save(tmp_path / "VOC2012/JPEGImages/a.jpg", photograph(90, 120))
    mask_file = save(tmp_path / "VOC2012/SegmentationClass/a.png", mask)
    (tmp_path / "VOC2012/ImageSets/Segmentation").mkdir(parents=True)
    (tmp_path / "VOC2012/ImageSets/Segmentation/train.txt").write_text("a\n")
    np.save("depth.npy", mask.astype(np.float32))
    files = {"a.jpg": paths[0], "a.seg.png": mask_file, "a.depth.npy": tmp_path / "depth.npy"}
    texts = [("a.joints.json", b"[[5, 5, 2], [9, 9, 2], [20, 9, 1]]"), ("a.txt", b"A person.")]
    write_tar("people.tar", [*((name, path.read_bytes()) for name, path in files.items()), *texts])
    np.arange(5000, dtype=np.uint16).tofile("web.bin")
    write_tables()
    np.save("code.npy", np.arange(5000))
    letterbox = vision.Letterbox(64)
    with shmring.Pipeline(
        letterbox.preprocess, lambda b: b["image"], spec=letterbox.spec, batch_size=2, num_workers=1
    ) as pipe:
        yield {
            "A": albumentations,
            "asyncio": asyncio,
            "Pipeline": shmring.Pipeline,
            "camera": [photograph(48, 64)] * 3,
            "dataset": vision.ImageFolder("imagenet/train", [vision.RandomResizedCrop(32)]),
            "detector": lambda images: images.new_ones((len(images), 3, 6)),
            "jpeg": paths[0].read_bytes(),
            "loader": shmring.RingLoader(range(4), 2, num_workers=1),
            "model": Boxes(),
            "path": tmp_path / "checkpoint.pt",
            "paths": paths,
            "pipe": pipe,
            "torch": torch,
        }


@pages_with("python")
def test_python_snippets_run(page, readers_things):
    if page.name in ("jax.md", "README.md"):
        pytest.skip("they run as programs, here or in tests/output/jax")
    names = {"__name__": "snippet"}
    for block in blocks(page, "python"):
        if not torch.cuda.is_available():
            block = block.replace('"cuda"', '"cpu"')
        names.update(readers_things)
        code = compile(block, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if awaitable := eval(code, names):
            asyncio.run(awaitable)
    names.clear()


def test_readme_snippets_run_exactly_as_printed(tmp_path):
    for index in range(3):
        save(tmp_path / f"imagenet/train/{index}/0.jpg", photograph(90, 120))
    outputs = []
    for block in blocks(ROOT / "README.md", "python"):
        (tmp_path / "snippet.py").write_text(block)
        result = python("snippet.py", cwd=tmp_path)
        outputs.append(result.stdout + result.stderr)
    assert outputs == ["torch.Size([3, 3, 224, 224]) cpu\n", "[99 99 99]\n"]


def test_contributing_names_every_marker_and_every_target_that_tests():
    page = (ROOT / "CONTRIBUTING.md").read_text()
    markers = re.findall(r'^ +"(\w+): ', (ROOT / "pyproject.toml").read_text(), re.M)
    targets = [f"make {target}" for target in make_targets() if target.startswith("test")]
    assert len(markers) > 5 and len(targets) > 5
    assert [name for name in markers + targets if f"`{name}`" not in page] == []


@pages_with("sh")
def test_commands_run_or_name_what_exists(page, tmp_path):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True) or [""]
        if [program, *arguments[:1]] == ["shmring", "run"]:
            (tmp_path / "train.py").write_text("print('trained')")
            command = [sys.executable, "-m", "shmring", *arguments]
            assert b"trained" in subprocess.check_output(command, cwd=tmp_path)
            continue
        if program == "shmring":
            assert main(arguments) == 0
        if program == "make":
            assert arguments[0] in make_targets()
        assert all((ROOT / word).exists() for word in arguments if word.endswith(".py"))


def test_the_walk_through_the_code_names_what_exists():
    page = (ROOT / "docs/how-it-works.md").read_text()
    named = re.findall(r"`([\w.]+)` \(`([\w/]+)\.py`\)", page)
    assert len(named) > 20
    for name, path in named:
        module = importlib.import_module(f"shmring.{path.replace('/', '.')}")
        assert operator.attrgetter(name)(module)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            if not leads_somewhere(page.parent / path if path else page, anchor):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_pages_that_messages_and_docstrings_name_exist():
    named = {
        link
        for folder in ("shmring", "examples", "bench")
        for source in (ROOT / folder).rglob("*.py")
        for link in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", source.read_text())
    }
    assert len(named) > 5
    assert [link for link in named if not leads_somewhere(ROOT / link[0], link[1])] == []


def test_the_readme_lists_every_page():
    _, _, manual = (ROOT / "README.md").read_text().partition("## Manual")
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in manual
    ] == []
