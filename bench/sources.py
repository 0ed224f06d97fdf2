"""The datasets of the workloads. Their samples are `(array, index)`, fixed by the index alone."""

import hashlib
import math
import os
import random
import time
from pathlib import Path

import numpy as np

from shmring._cli.benchmark.model import Unavailable
from shmring._cli.benchmark.synthetic import InMemory

ENDLESS = 1 << 17  # samples: more than a trial of a slow dataset reads


class Remote(InMemory):
    """Every sample takes `latency` seconds to arrive, as from an object store."""

    latency = 0.005

    def __getitem__(self, index):
        time.sleep(self.latency)
        return super().__getitem__(index)


class Erratic(InMemory):
    """Each sample's latency is exponential with a mean of 10 ms, and fixed by its index."""

    # Evenly spaced quantiles, so that every 1,024 samples take the same time in all.
    latencies = np.random.default_rng(0).permutation(-0.01 * np.log((np.arange(1024) + 0.5) / 1024))

    def __getitem__(self, index):
        time.sleep(self.latencies[index % 1024])
        return super().__getitem__(index)


def as_subset(dataset):
    """torch's `Subset` of all of `dataset`. It has a `__getitems__`, which only loops."""
    from torch.utils.data import Subset

    subset = Subset(dataset, range(len(dataset)))
    subset.expected = dataset.expected
    return subset


class Stragglers(InMemory):
    """Samples cost a hash, which like a decoder frees the GIL, and a few also stall."""

    every, stall = 33 * 32, 0.1

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        hashlib.blake2b(sample[0])
        if index % self.every == self.every // 2:
            time.sleep(self.stall)
        return sample


class Filled(InMemory):
    def __init__(self, *args):
        from shmring import Field

        super().__init__(*args)
        self.spec = (Field(self.shape, self.dtype), Field((), "int64"))

    def fill(self, index, out, rng):
        out[0], out[1] = self[index]


class FilledErratic(Filled, Erratic):
    pass


class FilledStragglers(Filled, Stragglers):
    pass


class PillowRecipe:
    """The usual ImageNet recipe: decode, random resized crop, flip, and normalise to float CHW."""

    mean = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1) * 255
    scale = 1 / (np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1) * 255)

    def __init__(self):
        folder = Path(os.environ.get("SHMRING_SAMPLES", ""), "imagenet")
        self.paths = sorted(p for p in folder.glob("*/*") if p.suffix.lower() in (".jpeg", ".jpg"))
        if not self.paths:
            raise Unavailable("SHMRING_SAMPLES does not name a folder holding imagenet/")

    def __len__(self):
        return ENDLESS

    def __getitem__(self, index):
        return self.expected(index), index

    def expected(self, index):
        from PIL import Image

        draw = random.Random(index)
        with Image.open(self.paths[index % len(self.paths)]) as file:
            image = file.convert("RGB")
        area = image.width * image.height * draw.uniform(0.08, 1)
        aspect = math.exp(draw.uniform(math.log(3 / 4), math.log(4 / 3)))
        width = min(image.width, round(math.sqrt(area * aspect)))
        height = min(image.height, round(math.sqrt(area / aspect)))
        left, top = draw.randint(0, image.width - width), draw.randint(0, image.height - height)
        image = image.crop((left, top, left + width, top + height))
        image = image.resize((224, 224), Image.Resampling.BILINEAR)
        if draw.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        array = np.asarray(image).transpose(2, 0, 1).astype(np.float32, order="C")
        array -= self.mean
        array *= self.scale
        return array
