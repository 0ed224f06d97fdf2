"""The row for semantic segmentation: JPEGs with palette PNG masks, laid out as Pascal VOC's."""

import itertools
import os
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from data_files import written_once
from jpeg_peers import require
from sources import ENDLESS
from targets import Target, Workload
from vision import REQUIRES, Repeated, first_epoch, seeded, single_threaded_opencv

from shmring._cli.benchmark.contenders import TORCH
from shmring._cli.benchmark.model import Unavailable

SIDE, VOID = 512, 255


def coco_samples():
    folder = Path(os.environ.get("SHMRING_SAMPLES", ""), "coco")
    if not (folder / "polygons").is_dir():
        raise Unavailable("SHMRING_SAMPLES does not name a folder holding coco/polygons/")
    return folder


@written_once
def voc_folder(folder):
    """As in VOC, 0 is background, and each object has a void band around it."""
    from PIL import Image, ImageDraw

    (folder / "JPEGImages").mkdir()
    (folder / "SegmentationClass").mkdir()
    palette = np.random.default_rng(0).bytes(256 * 3)
    for labels in (coco_samples() / "polygons").glob("*.txt"):
        photo = shutil.copy(coco_samples() / f"images/{labels.stem}.jpg", folder / "JPEGImages")
        with Image.open(photo) as image:
            mask = Image.new("P", image.size)
        mask.putpalette(palette)
        pen = ImageDraw.Draw(mask)
        for line in labels.read_text().splitlines():
            label, *shares = line.split()
            corners = (np.array(shares, float).reshape(-1, 2) * mask.size).ravel().tolist()
            pen.polygon(corners, fill=int(label) + 1)
            pen.line(corners + corners[:2], fill=VOID, width=5)
        mask.save(folder / f"SegmentationClass/{labels.stem}.png")


def folders():
    """The folder of the images, and that of the masks."""
    coco_samples()  # The process that writes the files cannot say why it is unable to.
    return voc_folder() / "JPEGImages", voc_folder() / "SegmentationClass"


def file_pairs():
    return list(zip(*(sorted(folder.iterdir()) for folder in folders()), strict=True))


def read_mask(path):
    """OpenCV would give the palette's colours, and not its indices."""
    from PIL import Image

    with Image.open(path) as mask:
        return np.asarray(mask)


def crops_with_masks():
    from shmring.vision import HorizontalFlip, RandomResizedCrop, SegmentationFolder

    return Repeated(SegmentationFolder(*folders(), [RandomResizedCrop(SIDE), HorizontalFlip()]))


class AlbumentationsRecipe:
    """It keeps the channels last, as ours does, so that collation need not transpose."""

    def __init__(self):
        # Otherwise importing it asks a server for its newest version.
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = os.environ["ALBUMENTATIONS_NO_TELEMETRY"] = "1"
        try:
            import albumentations
        except ImportError:
            raise Unavailable("albumentations is not installed") from None

        steps = [albumentations.RandomResizedCrop((SIDE, SIDE)), albumentations.HorizontalFlip()]
        self.pairs, self.transform = file_pairs(), albumentations.Compose(steps)

    def __len__(self):
        return ENDLESS

    def __getitem__(self, index):
        import cv2

        image, mask = self.pairs[index % len(self.pairs)]
        image = cv2.imread(str(image), cv2.IMREAD_COLOR_RGB)
        result = self.transform(image=image, mask=read_mask(mask))
        return result["image"], result["mask"]


class TorchvisionRecipe:
    """As torchvision's docs advise: its own decoder, and uint8 tensors all the way."""

    def __init__(self):
        from torchvision.transforms import v2

        steps = [v2.RandomResizedCrop(SIDE, antialias=False), v2.RandomHorizontalFlip()]
        self.pairs, self.transform = file_pairs(), v2.Compose(steps)

    def __len__(self):
        return ENDLESS

    def __getitem__(self, index):
        from torchvision import tv_tensors
        from torchvision.io import decode_image

        image, mask = self.pairs[index % len(self.pairs)]
        return self.transform(decode_image(image, "RGB"), tv_tensors.Mask(decode_image(mask)))


def check_own_draws(job, batch, number):
    """Whatever the crop, a mask has only classes of its own file, and some have several."""
    images, masks = map(np.asarray, batch)
    require(images.dtype == np.uint8 and images[0].size == SIDE * SIDE * 3, "images", number)
    require(all(image.std() > 0 for image in images), "images", number)
    require(masks.dtype == np.uint8 and masks[0].size == SIDE * SIDE, "masks", number)
    require(any(mask.std() > 0 for mask in masks), "masks", number)
    pairs = file_pairs()
    for index, mask in zip(job.indices(number), masks, strict=True):
        whole = read_mask(pairs[index % len(pairs)][1])
        require(np.isin(np.unique(mask), whole).all(), "classes", number)


def check_ours(job, batch, number):
    """Also make the batch again from the same seed, in this process."""
    from shmring import RingLoader

    check_own_draws(job, batch, number)
    dataset = Repeated(crops_with_masks().dataset, only=job.indices(number))
    with RingLoader(dataset, job.batch_size, num_workers=0, seed=0) as loader:
        images, masks = next(itertools.islice(loader.forever(), number, None))
    require(np.array_equal(batch[0], images), "images", number)
    require(np.array_equal(batch[1], masks), "masks", number)


OURS = seeded("vision", "`SegmentationFolder`, not antialiased.", crops_with_masks)
ALBUMENTATIONS = replace(
    TORCH,
    name="albumentations",
    batches=partial(TORCH.batches, worker_init_fn=single_threaded_opencv),
    dataset=AlbumentationsRecipe,
    check=check_own_draws,
    setup="torch's `DataLoader` with Albumentations. OpenCV, on one thread, decodes the images "
    "straight to RGB, and Pillow the masks. uint8.",
)
TORCHVISION = replace(
    TORCH,
    name="torchvision",
    dataset=TorchvisionRecipe,
    check=check_own_draws,
    requires=("torch", "torchvision"),
    setup="torch's `DataLoader` with `decode_image` and v2 transforms on uint8 tensors and masks.",
)

WORKLOADS = [
    Workload(
        "vision-masks",
        "shmring.vision: 512-pixel crops with masks",
        crops_with_masks,
        16,
        (OURS, first_epoch(OURS), ALBUMENTATIONS, TORCHVISION),
        check_ours,
        targets=tuple(
            Target(ours, 2, peer)
            for ours in ("vision", "vision-first")
            for peer in ("albumentations", "torchvision")
        ),
        duration=2,
        requires=(*REQUIRES, "PIL"),
        chart=False,
        note="COCO photographs, with their polygons drawn into palette PNGs as VOC has them. "
        "Random crops and flips in batches of 16. All give uint8, and none antialiases.",
    ),
]
