"""Decode and augment JPEGs straight into ring slots, and compare with torch's DataLoader.

    python examples/demo.py [FOLDER]

The folder may be flat or have a folder per class. By default it is scikit-learn's two photographs.
"""

import argparse
import importlib.util
import itertools
import math
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from tqdm import tqdm

from shmring import RingLoader
from shmring.errors import ShmringError
from shmring.vision import HorizontalFlip, ImageFolder, ImageList, Normalize, RandomResizedCrop
from shmring.vision._decode.extension import describe as describe_decoder

SIZE, BATCH_SIZE = 224, 32
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class PillowRecipe:
    """What torchvision's RandomResizedCrop, flip, ToTensor and Normalize do."""

    mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))

    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as file:
            image = file.convert("RGB")
        width, height = image.size
        for _ in range(10):
            area = image.width * image.height * random.uniform(0.08, 1)
            ratio = (4 / 3) ** random.uniform(-1, 1)
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= image.width and 0 < h <= image.height:
                width, height = w, h
                break
        left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
        image = image.crop((left, top, left + width, top + height))
        image = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
        return pixels.float().sub_(self.mean).div_(self.std), 0


def find_images(folder):
    if folder is None:
        package = Path(importlib.util.find_spec("sklearn").origin).parent
        return sorted(package.glob("datasets/images/*.jpg"))
    # A small pool, so that the cached run can hold it after a short warm-up.
    dataset = ImageFolder(folder, [RandomResizedCrop(SIZE)], labelled=False)
    return [dataset.path(index) for index in range(0, len(dataset), -(-len(dataset) // 512))]


def measure(name, loader, device, seconds, warm_up):
    """Images a second, delivered to the device as normalised float NCHW."""
    batches = iter(loader)
    for images, _ in itertools.islice(batches, warm_up):
        images.to(device, non_blocking=True)
    count, start = 0, time.perf_counter()
    with tqdm(desc=name, unit=" images", leave=False, disable=None) as progress:
        for images, _ in batches:
            count += len(images.to(device, non_blocking=True))
            progress.update(len(images))
            if time.perf_counter() - start > seconds:
                break
    if device == "cuda":
        torch.cuda.synchronize()
    return count / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="a folder of images")
    parser.add_argument("--seconds", type=float, default=4, help="how long each loader is timed")
    parser.add_argument("--workers", type=int, help="default: from the CPUs available")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    paths = find_images(args.folder)
    order = np.resize(np.arange(len(paths)), 1 << 20).tolist()
    warm_up = max(4, math.ceil(len(paths) / BATCH_SIZE))
    print(f"{len(paths)} images, cropped to {SIZE}, flipped and normalised, delivered to {device}")

    rates, workers = {}, args.workers
    for name, cache in (("shmring", False), ("shmring, decoded cache", True)):
        steps = [RandomResizedCrop(SIZE), HorizontalFlip()]
        with RingLoader(
            ImageList([(path, 0) for path in paths], steps, cache=cache),
            BATCH_SIZE,
            sampler=order,
            num_workers=workers,
            device=device,
            device_transform=Normalize(MEAN, STD),
        ) as loader:
            workers = loader.num_workers
            rates[name] = measure(name, loader, device, args.seconds, warm_up)

    name = "torch DataLoader, Pillow"
    loader = DataLoader(
        PillowRecipe(paths),
        BATCH_SIZE,
        sampler=order,
        num_workers=workers,
        pin_memory=device == "cuda",
    )
    baseline = measure(name, loader, device, args.seconds, warm_up)

    for label, rate in {name: baseline, **rates}.items():
        print(f"{label:26} {rate:9,.0f} images/s {rate / baseline:6.1f}x")
    print(f"{workers} workers each. Pillow antialiases; shmring does so with antialias=True.")
    print(f"JPEG decoder: {describe_decoder()}.")


if __name__ == "__main__":
    try:
        main()
    except (ShmringError, OSError) as error:
        sys.exit(f"demo: {error}")
