"""The rows of `shmring.vision`. Most have a uint8 contender and a `-float` one beside it.

The first is what a GPU user's host does, since `Normalize` then runs on the device. The second
adds that conversion on the consumer, for users without a GPU.
"""

import itertools
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import photo_files
from jpeg_peers import (
    DALI_CROPS,
    SPDL_CROPS,
    TORCH_PILLOW,
    TORCHVISION,
    TorchvisionRecipe,
    ffcv,
    require,
)
from sources import ENDLESS, PillowRecipe
from targets import BEST_PEER, Target, Workload

from shmring._cli.benchmark.contenders import SHMRING, TORCH, queue_batches, ring_batches
from shmring._cli.benchmark.model import Contender, Unavailable

SIZES, YOLO_BATCH = [320, 416, 512, 608], 8


def floats(job, **options):
    from shmring.vision import Normalize

    return ring_batches(job, device_transform=Normalize(), **options)


def normalised(images):
    return (np.moveaxis(images, -1, -3) - PillowRecipe.mean) * PillowRecipe.scale


def same_images(got, expected):
    got = np.asarray(got)
    if got.dtype == np.uint8:
        return np.array_equal(got, expected)
    return np.allclose(got, normalised(expected), atol=1e-4)


class Repeated:
    """A small dataset as a long one. With `only`, the other samples are left blank."""

    def __init__(self, dataset, only=None):
        self.dataset, self.spec, self.count, self.only = dataset, dataset.spec, len(dataset), only

    def __len__(self):
        return ENDLESS

    def fill(self, index, out, rng):
        if self.only is None or index in self.only:
            self.dataset.fill(index % self.count, out, rng)
        else:
            out[0], out[1] = np.zeros_like(out[0]), np.zeros_like(out[1])


class FirstEpoch(Repeated):
    """Each round through the files forgets their checkpoints, as if they were all new."""

    round = None

    def fill(self, index, out, rng):
        from shmring.vision._decode.checkpoints import new_store

        if index // self.count != self.round:
            self.round = index // self.count
            self.dataset._reader._checkpoints = new_store()
        super().fill(index, out, rng)


def first_epoch(contender, dataset=None):
    make = contender.dataset or dataset
    return replace(
        contender,
        name=f"{contender.name}-first",
        dataset=lambda: FirstEpoch(make().dataset),
        setup=f"As `{contender.name}`, but no file has checkpoints yet, as in a first epoch.",
    )


def with_first_epoch(contender, dataset=None):
    return contender, first_epoch(contender, dataset)


def listed(paths, steps, **options):
    from shmring.vision import ImageList

    return ImageList([(path, label) for label, path in enumerate(paths)], steps, **options)


def crop_steps(**options):
    from shmring.vision import HorizontalFlip, RandomResizedCrop

    return [RandomResizedCrop(224, **options), HorizontalFlip()]


def crops(antialias=False, cache=False):
    dataset = listed(PillowRecipe().paths, crop_steps(antialias=antialias), cache=cache)
    for index in range(len(dataset) if cache else 0):
        dataset[index]
    return Repeated(dataset)


def crops_from_a_cache_file():
    return crops(cache=photo_files.cache_folder())


def crops_from_tars():
    from shmring.data import TarShards
    from shmring.vision import Images

    return Repeated(Images(TarShards(photo_files.photo_tars()), crop_steps(), "jpg", "cls"))


def check_crops(job, batch, number, plain=crops):
    """Make the batch again from the same seed, in this process and from the `plain` dataset."""
    from shmring import RingLoader

    dataset = Repeated(plain().dataset, only=job.indices(number))
    with RingLoader(dataset, job.batch_size, num_workers=0, seed=0) as loader:
        images, _ = next(itertools.islice(loader.forever(), number, None))
    require(same_images(batch[0], images), "images", number)
    require(list(batch[1]) == [i % dataset.count for i in dataset.only], "labels", number)


def centre_crops():
    from shmring.vision import CenterCrop, Resize

    return Repeated(listed(PillowRecipe().paths, [Resize(256), CenterCrop(224)]))


def full_recipe():
    from shmring.vision import RandomErasing, TrivialAugment

    steps = crop_steps(interpolation="bicubic", antialias=True)
    return Repeated(listed(PillowRecipe().paths, [*steps, TrivialAugment(), RandomErasing()]))


class LargePillowRecipe(PillowRecipe):
    def __init__(self, photos):
        self.paths = sorted(photos().iterdir())


def large_crops(photos, reduce):
    paths = LargePillowRecipe(photos).paths
    return Repeated(listed(paths, crop_steps(antialias=True), reduce=reduce))


def png_files():
    """The photographs as 512 px PNGs, in files that vanish with this process."""
    import cv2

    paths = []
    for source in PillowRecipe().paths[:16]:
        image = cv2.resize(cv2.imread(str(source)), (512, 512))
        paths.append(Path(f"/proc/{os.getpid()}/fd/{os.memfd_create('png')}"))
        paths[-1].write_bytes(cv2.imencode(".png", image)[1].tobytes())
    return paths


def pngs():
    from shmring.vision import Resize

    return Repeated(listed(png_files(), [Resize((480, 480))]))


def resized_png(path):
    import cv2

    return cv2.resize(cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB), (480, 480))


class OpenCvPngs:
    def __init__(self, as_float=True):
        self.paths, self.as_float = png_files(), as_float

    def __len__(self):
        return ENDLESS

    def path(self, index):
        return self.paths[index]

    def __getitem__(self, index):
        label = index % len(self.paths)
        image = resized_png(self.paths[label])
        if self.as_float:
            image = image.transpose(2, 0, 1).astype(np.float32, order="C")
            image -= PillowRecipe.mean
            image *= PillowRecipe.scale
        return image, label


def single_threaded_opencv(worker_id):
    import cv2

    cv2.setNumThreads(0)


def check_pngs(job, batch, number):
    files = getattr(job.dataset, "dataset", job.dataset)
    labels = [index % 16 for index in job.indices(number)]
    require(np.asarray(batch[1]).tolist() == labels, "labels", number)
    expected = np.stack([resized_png(files.path(label)) for label in labels])
    require(same_images(batch[0], expected), "images", number)


class MultiScale:
    """Sizes in turn and draws fixed by the index, so that every contender does the same work."""

    def __init__(self):
        from shmring import vision

        folder = Path(os.environ.get("SHMRING_SAMPLES", ""), "coco")
        if not folder.is_dir():
            raise Unavailable("SHMRING_SAMPLES does not name a folder holding coco/")
        steps = [vision.CropJitter(), vision.HorizontalFlip()]
        options = {"classes": 80, "targets": vision.YoloTargets(label_smoothing=0.01)}
        self.dataset = vision.YoloDataset(folder, SIZES, steps, **options)
        self.specs = [vision.YoloDataset(folder, size, **options).spec for size in SIZES]
        self.batches = 0

    def __len__(self):
        return ENDLESS

    def spec(self, rng):
        self.batches += 1
        return self.specs[(self.batches - 1) % len(SIZES)]

    def fill(self, index, out, rng):
        self.dataset.fill(index % len(self.dataset), out, np.random.default_rng(index))

    def batch(self, indices):
        """Written in place, as in a slot, so the queue's users pay for no stacking."""
        spec = self.specs[indices[0] // YOLO_BATCH % len(SIZES)]
        batch = {name: np.zeros((len(indices), *f.shape), f.dtype) for name, f in spec.items()}
        batch["classes"].fill(-1)
        for row, index in enumerate(indices):
            out = {name: array[row] for name, array in batch.items()}
            self.fill(index, out, None)
            batch["count"][row] = out["count"]
        return batch


def queued_yolo(job, as_float=False):
    from shmring.vision import Normalize

    workload = replace(job.workload, collate_fn=job.dataset.batch)
    batches = queue_batches(replace(job, workload=workload, dataset=range(ENDLESS)))
    normalize = Normalize()
    try:
        yield from map(normalize, batches) if as_float else batches
    finally:
        batches.close()


def check_yolo(job, batch, number):
    expected = job.dataset.batch(job.indices(number))
    require(same_images(batch["image"], expected.pop("image")), "images", number)
    for name, array in expected.items():
        require(np.array_equal(batch[name], array), name, number)


def ours(name, setup, stream_options=(), **options):
    """A uint8 contender, and its float twin."""
    plain, converted = (
        partial(batches, **dict(stream_options)) for batches in (ring_batches, floats)
    )
    first = replace(SHMRING, name=name, batches=plain, setup=f"{setup} uint8.", **options)
    float_setup = f"{setup} `Normalize` to float32 on the consumer."
    return first, replace(first, name=f"{name}-float", batches=converted, setup=float_setup)


def seeded(name, setup, dataset, **options):
    return ours(name, setup, SEEDED, dataset=dataset, **options)[0]


SEEDED = {"seed": 0}
TORCH_OPENCV = replace(
    TORCH,
    name="torch-opencv",
    batches=partial(TORCH.batches, worker_init_fn=single_threaded_opencv),
    dataset=OpenCvPngs,
    setup="torch's `DataLoader` with `cv2.imread` and `cv2.resize`, normalising in the workers.",
)
REQUIRES = ("cv2", "shmring.vision")
PLAIN = ours("vision", "`shmring.vision`, not antialiased.")
CROPS = ours("vision", "`shmring.vision`, not antialiased.", SEEDED)
CACHED = ours(
    "vision-cached",
    "`shmring.vision` with a warm decoded cache, not antialiased.",
    SEEDED,
    dataset=partial(crops, cache=True),
)
TARS = seeded("vision-tars", "As `vision`, from `Images(TarShards(...))`.", crops_from_tars)


def large(name, kind, photos):
    reduced, full = (partial(large_crops, photos, reduce) for reduce in (True, False))
    at_full_size = seeded(
        "vision", "The same at full size.", full, check=partial(check_crops, plain=full)
    )
    return Workload(
        name,
        f"shmring.vision: crops of 12-megapixel JPEGs{kind}",
        reduced,
        4,
        (
            *with_first_epoch(
                seeded("vision-reduce", "`shmring.vision`, antialiased, `reduce=True`.", reduced)
            ),
            *with_first_epoch(at_full_size),
            replace(TORCH_PILLOW, dataset=partial(LargePillowRecipe, photos)),
        ),
        partial(check_crops, plain=reduced),
        targets=(Target("vision-reduce", 3.5, "torch"),),
        period=4,
        duration=3,
        requires=REQUIRES,
        chart=False,
        note="Each file is 64 ImageNet photographs tiled to 4,000 x 3,000, at quality 90. Random "
        "crops to 224 in batches of 4. `torch` runs the Pillow recipe.",
    )


WORKLOADS = [
    Workload(
        "vision-crops",
        "shmring.vision: ImageNet crop and flip",
        crops,
        32,
        (
            *CROPS,
            first_epoch(CROPS[0], crops),
            *ours(
                "vision-antialias",
                "`shmring.vision` with `antialias=True`.",
                SEEDED,
                dataset=partial(crops, antialias=True),
                check=partial(check_crops, plain=partial(crops, antialias=True)),
            ),
            replace(
                seeded("vision-antialias-cached", "Antialiased, from a warm cache.", crops),
                dataset=partial(crops, antialias=True, cache=True),
                check=partial(check_crops, plain=partial(crops, antialias=True)),
            ),
            *CACHED,
            seeded("vision-file-cache", "The same from a cache folder.", crops_from_a_cache_file),
            TARS,
            TORCH_PILLOW,
            replace(TORCHVISION, dataset=partial(TorchvisionRecipe, "crop")),
            SPDL_CROPS,
            ffcv("jpg"),
            ffcv("raw"),
            DALI_CROPS,
            replace(
                DALI_CROPS,
                name="dali-crop-float",
                batches=partial(DALI_CROPS.batches, as_float=True),
                setup="As `dali-crop`, ending in `crop_mirror_normalize` to float32.",
            ),
        ),
        check_crops,
        targets=(
            Target("vision-first", 4, "torch"),
            Target("vision", 5, "torch"),
            Target("vision", 1.15, "vision-first"),
            Target("vision-tars", 3, "torch"),
            Target("vision", 1.55, "dali-crop"),
            Target("vision-cached", 25, "torch"),
            Target("vision-file-cache", 0.9, "vision-cached"),
            Target("vision-antialias", 1, "ffcv-jpg"),
            Target("vision-antialias-cached", 1, "ffcv-raw"),
        ),
        period=4,
        duration=1.5,
        requires=REQUIRES,
        chart=False,
        note="Random crops to 224 in batches of 32. `torch` runs the Pillow recipe, which "
        "antialiases and gives float32. Of the others only FFCV and the `-antialias` rows "
        "antialias, and only the `-float` rows give float32.",
    ),
    Workload(
        "vision-centre",
        "shmring.vision: resize and centre crop",
        centre_crops,
        32,
        (
            *with_first_epoch(seeded("vision", "`shmring.vision`, not antialiased.", centre_crops)),
            replace(TORCHVISION, dataset=partial(TorchvisionRecipe, "centre")),
            replace(SPDL_CROPS, batches=partial(SPDL_CROPS.batches, centre=True)),
            ffcv("jpg", centre=True),
            replace(
                DALI_CROPS,
                batches=partial(DALI_CROPS.batches, centre=True),
                setup="DALI's CPU pipeline: file reader, decoder, resize and crop. uint8.",
            ),
        ),
        partial(check_crops, plain=centre_crops),
        period=4,
        duration=1.5,
        requires=REQUIRES,
        chart=False,
        note="To 256, then 224, in batches of 32. All give uint8, and only FFCV antialiases.",
    ),
    Workload(
        "vision-recipe",
        "shmring.vision: bicubic crop, flip, TrivialAugment and erasing",
        full_recipe,
        32,
        (
            *with_first_epoch(seeded("vision", "`shmring.vision`, antialiased.", full_recipe)),
            TORCHVISION,
            replace(
                TORCHVISION,
                name="torchvision-pillow",
                dataset=partial(TorchvisionRecipe, with_pillow=True),
                setup="The same transforms on Pillow's images.",
            ),
        ),
        partial(check_crops, plain=full_recipe),
        targets=(Target("vision", 2.5, BEST_PEER),),
        period=4,
        duration=1.5,
        requires=REQUIRES,
        chart=False,
        note="To 224 in batches of 32. All give uint8.",
    ),
    large("vision-large", "", photo_files.large_photos),
    large("vision-restarts", " with restart markers", photo_files.large_photos_with_restarts),
    Workload(
        "vision-png",
        "shmring.vision: 512 px PNGs resized to 480 and normalised",
        pngs,
        16,
        (
            *PLAIN,
            TORCH_OPENCV,
            replace(
                TORCH_OPENCV,
                name="torch-opencv-uint8",
                dataset=partial(OpenCvPngs, as_float=False),
                setup="As `torch-opencv`, without normalising.",
            ),
        ),
        check_pngs,
        targets=(Target("vision-float", 1.4, "torch-opencv"),),
        duration=1.5,
        requires=REQUIRES,
        chart=False,
        note="Batches of 16. No row antialiases. `vision-float` and `torch-opencv` give float32.",
    ),
    Workload(
        "vision-yolo",
        "shmring.vision: multi-scale YOLOv3 batches with targets",
        MultiScale,
        YOLO_BATCH,
        (
            *PLAIN,
            Contender(
                "queue-yolo",
                queued_yolo,
                setup="The same `fill` into fresh batch arrays, through one "
                "`multiprocessing.Queue` per worker.",
            ),
            Contender(
                "queue-yolo-float",
                partial(queued_yolo, as_float=True),
                setup="As `queue-yolo`, with `Normalize` on the consumer.",
            ),
        ),
        check_yolo,
        targets=(Target("vision", 3, "queue-yolo"),),
        period=len(SIZES),
        duration=1.5,
        requires=REQUIRES,
        chart=False,
        note="COCO images with crop jitter and flip, letterboxed to 320, 416, 512 and 608 in turn, "
        "with targets for 80 classes, in batches of 8. No row antialiases.",
    ),
]
