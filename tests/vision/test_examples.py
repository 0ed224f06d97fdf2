import os
import re
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from shmring.vision import read_image
from tests.vision.pictures import save

pytestmark = pytest.mark.programs

EXAMPLES = Path(__file__).parents[2] / "examples"
WHITE = (255, 255, 255)


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=110)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_demo_prints_rates_beside_torchs():
    output = run("demo.py", "--seconds", 0.1, "--workers", 1)
    rows = re.findall(r"^(\w+).* ([\d,]+) images/s", output, re.MULTILINE)
    assert [name for name, rate in rows if rate != "0"] == ["torch", "shmring", "shmring"]


def paint_classes(folder):
    for index in range(24):
        image = np.full((40, 50, 3), 60 + index, np.uint8)
        image[..., index % 3] = 220
        save(folder / str(index % 3) / f"{index}.png", image)


def test_the_classifier_learns(tmp_path):
    paint_classes(tmp_path)
    options = ("--epochs", 12, "--size", 32, "--batch-size", 8)
    assert "validation accuracy 100.0%" in run("train_classifier.py", tmp_path, tmp_path, *options)


def test_the_detector_learns(painted, tmp_path):
    options = ("--epochs", 12, "--sizes", 64, 96, "--preview", tmp_path / "sheet.jpg")
    output = run("train_detector.py", painted, painted, "--batch-size", 4, *options)
    losses = [float(loss) for loss in re.findall(r"validation loss ([\d.]+)", output)]
    assert len(losses) == 12 and min(losses[6:]) < losses[0]
    assert read_image(tmp_path / "sheet.jpg").any()


def test_the_segmenter_learns(tmp_path):
    """It can only do so if each mask moves with its image, since the patches lie anywhere."""
    rng, colors = np.random.default_rng(0), np.uint8([[90, 90, 90], [220, 60, 60], [60, 60, 220]])
    (tmp_path / "masks").mkdir()
    for index in range(20):
        classes = rng.integers(0, 3, (3, 4), np.uint8).repeat(20, 0).repeat(20, 1)
        save(tmp_path / "images" / f"{index}.jpg", colors[classes])
        classes[:4] = 255
        mask = Image.fromarray(classes)
        mask.putpalette(rng.bytes(256 * 3))
        mask.save(tmp_path / "masks" / f"{index}.png")
    folders, sheet = (tmp_path / "images", tmp_path / "masks"), tmp_path / "sheet.jpg"
    options = ("--classes", 3, "--epochs", 8, "--size", 32, "--batch-size", 4, "--preview", sheet)
    output = run("train_segmenter.py", *folders, *options)
    losses, scores = np.array(re.findall(r"loss ([\d.]+),.* ([\d.]+)%", output), float).T
    assert len(losses) == 8 and losses[-1] < losses[0] / 2 and scores[-1] > 75
    assert read_image(sheet).any()


def test_a_slow_model_gets_the_newest_frames_and_the_last(tmp_path):
    clip = cv2.VideoWriter(str(tmp_path / "a.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 60, (640, 360))
    for number in range(60):
        clip.write(cv2.circle(np.zeros((360, 640, 3), np.uint8), (20 + 10 * number, 99), 4, WHITE))
    clip.release()
    output = run("newest_frame.py", tmp_path / "a.avi", "--model-seconds", 0.2)
    found = np.array(re.findall(r"frame (\d+),.* at \((\d+),", output), int)
    assert (np.abs(found[:, 1] - 20 - 10 * found[:, 0]) < 7).all() and found[-1, 0] == 59
    assert len(found) < 60 and f"{60 - len(found)} frames were skipped" in output


def test_each_job_of_a_sweep_gets_every_batch(tmp_path):
    paint_classes(tmp_path)
    options = ("--epochs", 12, "--size", 32, "--batch-size", 8, "--rates", 0.01, 0.01, 0)
    rows = sorted(run("sweep.py", tmp_path, *options).splitlines())
    losses = [float(row.split("36 steps, loss ")[1]) for row in rows]
    assert losses[0] == losses[1] < losses[2] / 2
