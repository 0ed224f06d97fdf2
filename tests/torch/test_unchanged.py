"""Real training scripts give the same results under `shmring run`, with every batch on the ring."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import timm.data
import torch
import webdataset

from shmring.torch import adopt
from tests.data.writers import write_tar
from tests.torch.helpers import ENVIRONMENT, frozen, seed_all
from tests.vision.pictures import photograph, save

pytestmark = [pytest.mark.programs, pytest.mark.timeout(400)]

SCRIPTS = Path(__file__).with_name("unchanged")
OFFLINE = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "NO_ALBUMENTATIONS_UPDATE": "1"}
OFFLINE |= {"MASTER_ADDR": "127.0.0.1"}
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.fixture
def folder(tmp_path):
    """Twelve images, in each layout that a script reads."""
    samples = []
    (tmp_path / "boxes/labels").mkdir(parents=True)
    for number in range(12):
        image = photograph(96, 96) // (1 + number)
        path = save(tmp_path / f"classes/{number % 2}/{number}.jpg", image)
        samples += [(f"{number}.jpg", path.read_bytes()), (f"{number}.cls", b"%d" % (number % 2))]
        save(tmp_path / f"boxes/images/{number}.jpg", image)
        (tmp_path / f"boxes/labels/{number}.txt").write_text(f"{number % 2} 0.5 0.5 0.6 0.5\n")
    write_tar(tmp_path / "shard-0.tar", samples[:12])
    write_tar(tmp_path / "shard-1.tar", samples[12:])
    description = f"path: {tmp_path / 'boxes'}\ntrain: images\nval: images\nnames: [a, b]\n"
    (tmp_path / "boxes/data.yaml").write_text(description)
    return tmp_path


def run(command, out):
    """What each rank saved, and standard error. It returns once no process has that open."""
    out.mkdir()
    places = {"RESULTS": str(out), "YOLO_CONFIG_DIR": str(out), "MPLCONFIGDIR": str(out.parent)}
    environment = {**os.environ, **ENVIRONMENT, **OFFLINE, **places}
    done = subprocess.run(command, cwd=out, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-5000:]
    return [json.loads(path.read_text()) for path in sorted(out.glob("*.json"))], done.stderr


@pytest.mark.parametrize(
    ("launcher", "script", "batches"),
    [
        ([], "hf_trainer", [[12, 2, 6]]),
        ([], "timm_prefetcher", [[6]]),
        ([], "web_loader", [[8]]),
        ([], "ultralytics_yolo", [[9, 4]]),
        ([], "lightning_ddp", [[6], [6]]),
        (TORCHRUN, "accelerated", [[3], [3]]),
        (["accelerate", "launch", "--cpu", "--num_processes=1"], "accelerated", [[6]]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_script_is_carried_whole_with_the_same_results(folder, launcher, script, batches):
    words = [*launcher, SCRIPTS / f"{script}.py"]
    is_command = launcher[:1] == ["accelerate"]
    plain = [Path(sys.executable).with_name(words[0]), *words[1:]] if is_command else None
    theirs, _ = run(plain or [sys.executable, *words], folder / "torch")
    ours, verdicts = run([sys.executable, "-m", "shmring", "run", *words], folder / "ring")
    assert ours == theirs and [rank["workers left"] for rank in ours] == [0] * len(batches)
    assert "does not carry" not in verdicts and "not through the ring" not in verdicts
    by_process = {}
    for process, count in re.findall(r"process (\d+).*\n  (\d+) batches carried", verdicts):
        by_process.setdefault(process, []).append(int(count))
    assert list(by_process.values()) == batches, verdicts


@pytest.mark.parametrize("library", ["timm", "webdataset"])
def test_adopt_takes_a_wrapper(folder, library):
    def make():
        seed_all(0)
        if library == "timm":
            images, cpu = timm.data.ImageDataset(str(folder / "classes")), torch.device("cpu")
            return timm.data.create_loader(images, 64, 4, True, num_workers=2, device=cpu)
        shards = webdataset.WebDataset(f"{folder}/shard-{{0..1}}.tar", shardshuffle=False)
        shards = shards.decode("torchrgb").to_tuple("jpg", "cls")
        return webdataset.WebLoader(shards, batch_size=2, num_workers=2).map(tuple).slice(99)

    wanted, wrapper = frozen(list(make())), make()
    assert adopt(wrapper) is wrapper and frozen(list(wrapper)) == wanted
    inner = wrapper.loader if library == "timm" else wrapper.pipeline[0]
    assert inner.stats().samples == 12
