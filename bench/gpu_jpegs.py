"""The JPEGs of the training benchmark: where they come from, and how Pillow's users read them."""

import itertools
import math
import os
import random
from pathlib import Path

import numpy as np
from PIL import Image

GENERATED = 128
# Listing all of a large dataset would take longer than the benchmark.
MOST_FILES = 20_000


def jpegs_under(folder):
    found = (
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in (".jpg", ".jpeg") and not path.name.startswith(".")
    )
    return sorted(itertools.islice(found, MOST_FILES))


def generate(folder):
    """Files of about ImageNet's usual size, 500x375 and 100 kB, with detail at every scale."""
    rng = np.random.default_rng(0)
    for index in range(GENERATED):
        width, height = (375, 500) if index % 4 == 0 else (500, 375)
        pixels = 128 + rng.normal(0, 10, (height, width, 1))
        for cells, contrast in ((4, 0.6), (20, 0.3), (100, 0.15)):
            coarse = Image.fromarray(rng.integers(0, 256, (cells, cells, 3), np.uint8))
            smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
            pixels = pixels + contrast * (smooth - 128.0)
        path = folder / f"class{index % 8}" / f"{index}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=92)
    return jpegs_under(folder)


def choose(folder, scratch):
    """The files of `folder`, else of $SHMRING_SAMPLES/imagenet, else new ones in `scratch`.

    Returns their paths, and words that say which they are.
    """
    samples = os.environ.get("SHMRING_SAMPLES")
    if folder is not None:
        paths, origin = jpegs_under(folder), f"JPEGs from {folder}"
        if not paths:
            raise SystemExit(f"There is no .jpg or .jpeg file under {folder}. Check --folder.")
    elif samples and (paths := jpegs_under(Path(samples, "imagenet"))):
        origin = "JPEGs from SHMRING_SAMPLES/imagenet"
    else:
        paths, origin = generate(scratch), "generated JPEGs (not photographs)"
    mean_bytes = sum(path.stat().st_size for path in paths) / len(paths)
    return paths, f"{len(paths):,} {origin}, {mean_bytes / 1e3:.0f} kB on average"


def epoch_of(paths, length, classes):
    """`length` pairs of path and label in a fixed, shuffled order. A file's folder is its class."""
    folders = sorted({path.parent for path in paths})
    labels = {folder: place % classes for place, folder in enumerate(folders)}
    pairs = [(str(path), labels[path.parent]) for path in paths]
    return random.Random(0).choices(pairs, k=length)


class PillowCrops:
    """Decode, random resized crop and flip. Images stay uint8, to be normalised on the device."""

    def __init__(self, pairs, side):
        # Forked workers would each copy a list of Python objects as they read it.
        self.paths, self.labels = (np.array(column) for column in zip(*pairs, strict=True))
        self.side = side

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(str(self.paths[index])) as file:
            image = file if file.mode == "RGB" else file.convert("RGB")
            box = random_box(image.width, image.height)
            image = image.resize((self.side, self.side), Image.Resampling.BILINEAR, box)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.array(image), int(self.labels[index])


def random_box(full_width, full_height):
    """From 8% of the image to all of it, with an aspect ratio from 3/4 to 4/3."""
    for _ in range(10):
        area = full_width * full_height * random.uniform(0.08, 1)
        aspect = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= full_width and 0 < height <= full_height:
            left = random.randint(0, full_width - width)
            top = random.randint(0, full_height - height)
            return left, top, left + width, top + height
    return 0, 0, full_width, full_height
