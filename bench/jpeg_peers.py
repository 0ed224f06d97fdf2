"""How other libraries crop JPEGs: at random and with a flip, or from the centre for validation."""

import itertools
import math
import random
from dataclasses import replace
from functools import partial

import data_files
import numpy as np
import photo_files
from sources import ENDLESS, PillowRecipe

from shmring._cli.benchmark import synthetic
from shmring._cli.benchmark.contenders import TORCH
from shmring._cli.benchmark.model import Contender, WrongData


def require(condition, what, number):
    if not condition:
        raise WrongData(f"batch {number} has the wrong {what}")


class TorchvisionRecipe:
    """As torchvision's docs advise: its own decoder, and uint8 tensors all the way."""

    def __init__(self, recipe="full", with_pillow=False):
        from torchvision.transforms import InterpolationMode, v2

        self.paths, self.with_pillow = PillowRecipe().paths, with_pillow
        bicubic = v2.RandomResizedCrop(224, interpolation=InterpolationMode.BICUBIC)
        flip, policy = v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()
        steps = {
            "crop": [v2.RandomResizedCrop(224, antialias=False), flip],
            "centre": [v2.Resize(256, antialias=False), v2.CenterCrop(224)],
            "full": [bicubic, flip, policy, v2.PILToTensor(), v2.RandomErasing()],
        }
        self.transform = v2.Compose(steps[recipe])

    def __len__(self):
        return ENDLESS

    def __getitem__(self, index):
        from PIL import Image
        from torchvision.io import decode_image

        path = self.paths[label := index % len(self.paths)]
        image = Image.open(path).convert("RGB") if self.with_pillow else decode_image(path, "RGB")
        return self.transform(image), label


def ffcv_crops(job, mode, centre):
    data_files.require("ffcv")
    from ffcv.fields import decoders
    from ffcv.loader import Loader
    from ffcv.transforms import RandomHorizontalFlip

    if centre:
        steps = [decoders.CenterCropRGBImageDecoder((224, 224), 224 / 256)]
    else:
        steps = [decoders.RandomResizedCropRGBImageDecoder((224, 224)), RandomHorizontalFlip()]
    pipelines = {"image": steps, "label": [decoders.IntDecoder()]}
    path = str(photo_files.ffcv_files() / f"{mode}.beton")
    loader = Loader(path, job.batch_size, num_workers=job.workers, pipelines=pipelines)
    while True:
        yield from loader


def dali_crops(job, as_float=False, centre=False):
    from nvidia.dali import Pipeline, fn

    paths = [str(path) for path in job.dataset.paths]
    mean, std = PillowRecipe.mean.ravel().tolist(), (1 / PillowRecipe.scale.ravel()).tolist()
    pipeline = Pipeline(job.batch_size, num_threads=job.workers, device_id=None)
    with pipeline:
        files, labels = fn.readers.file(files=paths, labels=list(range(len(paths))))
        if centre:
            images = fn.decoders.image(files, device="cpu")
            images = fn.crop(
                fn.resize(images, resize_shorter=256, antialias=False), crop=[224, 224]
            )
        else:
            # This decoder reads only the crop's part of the picture.
            images = fn.decoders.image_random_crop(files, random_area=[0.08, 1.0], device="cpu")
            images = fn.resize(images, size=[224, 224], antialias=False)
            mirror = fn.random.coin_flip()
            if as_float:
                images = fn.crop_mirror_normalize(images, mirror=mirror, mean=mean, std=std)
            else:
                images = fn.flip(images, horizontal=mirror)
        pipeline.set_outputs(images, labels)
    pipeline.build()
    while True:
        yield tuple(np.asarray(output.as_tensor()) for output in pipeline.run())


def ffmpeg_filter(centre):
    if centre:
        crop, flip = "'min(iw,ih)*224/256':'min(iw,ih)*224/256'", ""
    else:
        area, ratio = random.uniform(0.08, 1), math.exp(random.uniform(-1, 1) * math.log(4 / 3))
        size = f"'min(iw,sqrt(iw*ih*{area * ratio}))':'min(ih,sqrt(iw*ih*{area / ratio}))'"
        crop = f"{size}:(iw-ow)*{random.random():f}:(ih-oh)*{random.random():f}"
        flip = random.choice(["", "hflip,"])
    return f"crop={crop},scale=224:224:flags=fast_bilinear,{flip}format=rgb24"


def spdl_crops(job, centre=False):
    from spdl import io
    from spdl.pipeline import PipelineBuilder

    def load(number):
        labels = [index % len(job.dataset.paths) for index in job.indices(number)]
        packets = [io.demux_image(str(job.dataset.paths[label])) for label in labels]
        frames = [io.decode_packets(one, filter_desc=ffmpeg_filter(centre)) for one in packets]
        return io.to_numpy(io.convert_frames(frames)), np.array(labels)

    builder = PipelineBuilder().add_source(itertools.count())
    builder = builder.pipe(load, concurrency=job.workers, output_order="input")
    pipeline = builder.add_sink(job.prefetch * job.workers).build(num_threads=job.workers)
    with pipeline.auto_stop():
        yield from pipeline


def check_own_draws(job, batch, number):
    """A peer draws its own crops, so only their shape, variety and labels can be checked."""
    images, labels = map(np.asarray, batch)
    require(images[0].size == 224 * 224 * 3 and images.std() > 0.1, "images", number)
    expected = [index % len(job.dataset.paths) for index in job.indices(number)]
    require(labels.ravel().tolist() == expected, "labels", number)


def check_ffcv(job, batch, number):
    check_own_draws(job, batch, number % (photo_files.FFCV_SAMPLES // job.batch_size))


def ffcv(mode, centre=False):
    steps = "centre crop" if centre else "random crop and flip"
    return Contender(
        f"ffcv-{mode}",
        partial(ffcv_crops, mode=mode, centre=centre),
        dataset=PillowRecipe,
        check=check_ffcv,
        setup=f"FFCV's `Loader` on a file written with `write_mode='{mode}'`, in order, with its "
        f"{steps}. It averages areas. uint8.",
    )


TORCH_PILLOW = replace(
    TORCH, dataset=PillowRecipe, check=synthetic.check, requires=("torch", "PIL")
)
TORCHVISION = replace(
    TORCH,
    name="torchvision",
    dataset=TorchvisionRecipe,
    check=check_own_draws,
    requires=("torch", "torchvision"),
    setup="torch's `DataLoader` with `decode_image` and v2 transforms on uint8 tensors.",
)
DALI_CROPS = Contender(
    "dali-crop",
    dali_crops,
    requires=("nvidia.dali",),
    dataset=PillowRecipe,
    check=check_own_draws,
    setup="DALI's CPU pipeline: file reader, `image_random_crop`, resize without antialiasing and "
    "flip. uint8.",
)
SPDL_CROPS = Contender(
    "spdl-crop",
    spdl_crops,
    requires=("spdl.io",),
    dataset=PillowRecipe,
    check=check_own_draws,
    setup="SPDL's threads and its own decoder, with FFmpeg's crop and `fast_bilinear`. uint8.",
)
