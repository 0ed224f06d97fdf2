"""The examples and the benchmark, on tiny models made here."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from shmring.vision import read_image
from tests.vision.pictures import save

pytestmark = pytest.mark.programs

ROOT = Path(__file__).parents[2]
TINY = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]}


@pytest.fixture
def photos(tmp_path):
    for index in range(6):
        image = np.zeros((100, 200, 3), np.uint8)
        image[..., index % 3] = 100 + 20 * index
        save(tmp_path / "photos" / str(index % 3) / f"{index}.png", image)
    (tmp_path / "photos" / "broken.jpg").write_bytes(b"no image")
    return tmp_path / "photos"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        try:
            runpy.run_path(str(ROOT / "examples" / name))["main"]()
        except SystemExit as stop:
            assert not stop.code
        printed = capsys.readouterr()
        assert "skipped" in printed.err and "broken.jpg" in printed.err
        return printed.out

    return run


def test_the_classifier_equals_a_serial_loop_and_scores_the_labels(run, photos, tmp_path):
    from transformers import ResNetConfig, ResNetForImageClassification

    # Every layer passes the three colours through, so the class is the strongest colour.
    network = ResNetForImageClassification(ResNetConfig(**TINY, num_labels=3))
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.dirac_(module.weight)
    torch.nn.init.eye_(network.classifier[1].weight)
    torch.nn.init.zeros_(network.classifier[1].bias)
    network.save_pretrained(tmp_path / "model")
    labels = tmp_path / "labels.txt"
    labels.write_text("".join(f"photos/{n % 3}/{n}.png {n % 3 if n else 2}\n" for n in range(6)))
    options = ("--model", tmp_path / "model", "--labels", labels, "--check", "--batch-size", 4)
    printed = run("classify_folder.py", photos, *options)
    assert "top-1: 5 of 6" in printed and "equal to the serial loop: 6 of 6" in printed


def test_the_detector_draws_its_box_on_the_original(run, photos, tmp_path):
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    sizes = {"d_model": 16, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "num_queries": 1}
    backbone = ResNetConfig(**TINY, out_features=["stage2"])
    config = DetrConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=1, **sizes)
    network = DetrForObjectDetection(config)
    # Its box is always centred, half as wide and a quarter as high as the letterbox.
    last = network.bbox_predictor.layers[-1]
    last.weight.data.zero_()
    last.bias.data = torch.tensor([0.5, 0.5, 0.5, 0.25]).logit()
    network.save_pretrained(tmp_path / "model")
    options = ("--model", tmp_path / "model", "--size", 64, "--threshold", 0)
    assert run("detect_folder.py", photos, tmp_path / "out", *options).count("1 objects") == 6
    changed = (read_image(tmp_path / "out/0/0.png") != read_image(photos / "0/0.png")).any(2)
    spots = np.argwhere(changed)
    assert np.allclose([*spots.min(0), *spots.max(0)], [25, 50, 75, 150], atol=1)


def test_the_benchmark_measures_every_contender(tmp_path):
    options = ["--seconds", "0.02", "--repeats", "1", "--only", "waiting-model,lone"]
    command = [sys.executable, ROOT / "bench/pipeline.py", *options, "--json", tmp_path / "r.json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr
    record = json.loads((tmp_path / "r.json").read_text())
    rates = record["throughput"]["waiting-model"]["items_per_s"]
    assert all(rates[name]["median"] > 0 for name in ("serial", "three threads", "Pipeline"))
    assert record["latency"] and "target" in result.stdout
