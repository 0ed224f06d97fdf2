"""Small JPEGs of every kind, written by cjpeg and Pillow."""

import itertools
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from tests.vision.pictures import encode, photograph

SAMPLINGS = ["1x1", "2x1", "2x2", "1x2", "4x1", "4x2", "2x4", "3x2", "2x2,2x1,1x2", "1x1,2x2,1x4"]
CODINGS = [[], ["-optimize"], ["-restart", "1"], ["-restart", "3B", "-optimize"]]


def picture(rng):
    """Part smooth and part noise, so that blocks end early, late and on their last coefficient."""
    height, width = rng.integers(9, 70, 2)
    pixels = photograph(height, width).copy()
    pixels[: height // 2, : width // 2] = rng.integers(0, 256, (height // 2, width // 2, 3))
    return pixels


def require_cjpeg():
    if not shutil.which("cjpeg"):
        pytest.skip("cjpeg is not installed (Debian: libjpeg-turbo-progs)")


def every_kind():
    require_cjpeg()
    rng = np.random.default_rng(0)
    kinds = [["-sample", factors, *coding] for factors in SAMPLINGS for coding in CODINGS]
    kinds += [["-grayscale"], ["-grayscale", "-sample", "2x2", "-restart", "2B"], ["-rgb"]]
    kinds += [["-progressive"], ["-arithmetic"]]
    for options, quality in zip(kinds, itertools.cycle([100, 90, 30]), strict=False):
        command = ["cjpeg", "-baseline", "-quality", str(quality), *options]
        yield subprocess.check_output(command, input=encode(picture(rng), "PPM"))
    yield encode(Image.fromarray(picture(rng)).convert("CMYK"), "JPEG", quality=95)


def write_every_kind(folder):
    folder.mkdir(exist_ok=True)
    for number, data in enumerate(every_kind()):
        (folder / f"{number:02}.jpg").write_bytes(data)
    return sorted(folder.glob("*.jpg"))
