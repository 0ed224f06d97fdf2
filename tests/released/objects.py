"""Whatever a user can pickle, and what each thing does. This runs under the releases too.

Pixels may differ between builds of OpenCV, so a release makes them anew and none are stored.
"""

import dataclasses
import importlib
import io
import json
import pickle
import shutil
import tarfile
from functools import partial
from pathlib import Path

import albumentations
import numpy as np
import pyarrow.parquet
import torch
from torchvision import transforms

import shmring
import shmring.torch
from shmring import RingLoader, vision
from tests.vision.pictures import encode, photograph, save

RELEASES = FIRST, SECOND, THIRD = "c93e081", "f2f2c14", "e3cd69c"
PHOTO = photograph(90, 120)


def write_files(folder):
    from tfrecord import TFRecordWriter

    coco = {"images": [], "annotations": [], "categories": [{"id": 7, "name": "thing"}]}
    records = TFRecordWriter(str(folder / "a.tfrecord"))
    with tarfile.open(folder / "a.tar", "w") as archive:
        for number in range(6):
            name, image = f"{number % 2}/{number}.jpg", photograph(90 + number, 120)
            archive.add(save(folder / "images" / name, image), f"{number}.jpg")
            records.write({"image": (encode(image, "JPEG"), "byte"), "label": (number, "int")})
            label = (folder / "labels" / name).with_suffix(".txt")
            label.parent.mkdir(parents=True, exist_ok=True)
            label.write_text(f"{number % 2} 0.5 0.5 0.4 0.3\n0 0.1 0.1 0.1 0.1\n")
            coco["images"].append({"id": number, "file_name": name})
            coco["images"][-1].update(width=120, height=90 + number)
            coco["annotations"].append({"image_id": number, "category_id": 7, "bbox": [9] * 4})
    records.close()
    (folder / "coco.json").write_text(json.dumps(coco))
    np.arange(100, dtype="<u2").tofile(folder / "tokens.bin")
    np.save(folder / "tokens.npy", np.arange(100, dtype="<i4"))
    write_third_release_files(folder)


def write_third_release_files(folder):
    rows = [{"input_ids": list(range(index % 5 + 1)), "price": index / 2} for index in range(12)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet", 5)
    (folder / "rows.jsonl").write_text("".join(f"{index}\n" for index in range(12)))
    megatron = Path(__file__).parents[1] / "data/formats/by_tools/megatron/narrow"
    shutil.copytree(megatron, folder, dirs_exist_ok=True)
    with tarfile.open(folder / "fields.tar", "w") as archive:
        for index in range(6):
            name, mask = f"{index % 2}/{index}", np.indices((90 + index, 120)).sum(0) // 50
            np.save(folder / "depth.npy", mask.astype(np.float32))
            (folder / "joints.json").write_text(json.dumps([[50, 40 + index, 2], [70, 50, 2]]))
            archive.add(folder / f"images/{name}.jpg", f"{index}.jpg")
            archive.add(save(folder / f"masks/{name}.png", mask.astype("u1")), f"{index}.seg.png")
            archive.add(folder / "depth.npy", f"{index}.depth.npy")
            archive.add(folder / "joints.json", f"{index}.joints.json")


def darken(image, rng):
    return image // np.uint8(rng.integers(1, 9))


def shift_right(image, boxes):
    return np.pad(image, ((0, 0), (5, 0), (0, 0))), boxes + np.array([5, 0, 5, 0])


def preprocess(item, out):
    out[0] = item


class OwnLoader(torch.utils.data.DataLoader):
    """Adopting it makes a class that has no name to be pickled by."""


def of_first_release(folder):
    crop = vision.RandomResizedCrop(48)
    recipes = {
        "crop": [crop, vision.HorizontalFlip()],
        "validation": [vision.Resize(56, antialias=True), vision.CenterCrop(48)],
        "padding": [vision.CenterCrop((97, 125), fill=9), vision.Letterbox(64)],
        "warps": [vision.CropJitter(), vision.RandomRotation(20), vision.RandomAffine(9), crop],
        "colour": [crop, vision.HueSaturationExposure(), vision.ColorJitter(0.3, 0.3, 0.3)],
        "noise": [crop, vision.GaussianBlur(), vision.GaussianNoise()],
        "foreign": [crop, darken, albumentations.RandomBrightnessContrast()],
    }
    images, numbers = folder / "images", list(range(12))
    found = {f"steps, {name}": steps for name, steps in recipes.items()}
    found |= {f"folder, {name}": vision.ImageFolder(images, s) for name, s in recipes.items()}
    mixing = [vision.HorizontalFlip(), vision.Mosaic(0.5), vision.MixUp()]
    foreign = [shift_right, vision.RandomAffine(30, 0.4), albumentations.HorizontalFlip()]
    with RingLoader(numbers, 3, num_workers=0) as loader:
        list(loader)
        stats = loader.stats()
    with shmring.Pipeline(preprocess, abs, spec=[shmring.Field((), "int64")]) as pipeline:
        pipeline_stats = pipeline.stats()
    return found | {
        "cached folder": vision.ImageFolder(images, [crop], cache=2**20, background=7),
        "list": vision.ImageList([("0/2.jpg", 4), ("1/1.jpg", 5)], [crop], images),
        "boxes": vision.YoloDataset(images, 64, mixing, targets=vision.YoloTargets()),
        "boxes, foreign": vision.YoloDataset(images, [32, 64], foreign, letterbox=False),
        "normalize": vision.Normalize(),
        "normalize each image": vision.Normalize(per_image=True, dtype="float16", field=0),
        "letterbox": vision.Letterbox(64),
        "placement": vision.Letterbox(8).preprocess(PHOTO, [np.empty((8, 8, 3), np.uint8)]),
        "read_image": partial(vision.read_image, images / "0/0.jpg"),
        "field": shmring.Field((2, 3), "float32", initial=-1),
        "image error": vision.ImageError("a.jpg is cut short."),
        "batch error": shmring.BatchError("Two shapes."),
        "drop-in": shmring.torch.DataLoader(numbers, 5),
        "adopted loader": shmring.torch.adopt(OwnLoader(numbers, 5, num_workers=1)),
        "ring dataset": shmring.torch.RingIterableDataset(numbers, 5, shuffle=True, seed=1),
        "stats": stats,
        "drop-in's stats": shmring.torch.DataLoader(numbers).stats(),
        "pipeline's stats": pipeline_stats,
    }


def of_second_release(folder, url):
    from shmring import data

    crop, images = vision.RandomResizedCrop(48), folder / "images"
    recipes = {
        "flips": [crop, vision.HorizontalFlip(), vision.VerticalFlip()],
        "bicubic": [vision.RandomResizedCrop(48, interpolation="bicubic", antialias=True)],
        "random crop": [vision.RandomCrop(48, padding=4), vision.Letterbox(64)],
        "reflect": [vision.RandomCrop(128, (2, 5), True, padding_mode="reflect")],
        "hue": [crop, vision.HueSaturationExposure(), vision.ColorJitter(0.3, 0.3, 0.3, 0.1)],
        "erasing": [crop, vision.RandomErasing(), vision.RandomErasing(value="random")],
        "levels": [crop, vision.Grayscale(0.5), vision.Solarize()],
        "policies": [crop, vision.RandAugment(), vision.TrivialAugment()],
        "torchvision": [crop, transforms.ColorJitter(0.4, 0.4), transforms.RandomGrayscale(0.5)],
        "views": [vision.Resize(64), vision.Views([[crop, darken], [vision.CenterCrop(32)]])],
    }
    found = {f"compose, {name}": vision.Compose(steps) for name, steps in recipes.items()}
    found |= {f"folder, {name}": vision.ImageFolder(images, s) for name, s in recipes.items()}
    shards, records = data.TarShards(folder / "a.tar"), data.TFRecords(folder / "a.tfrecord")
    return found | {
        "steps, views": recipes["views"],
        "folder on disk": vision.ImageFolder(images, [crop], cache=folder / "cache", reduce=True),
        "coco": vision.CocoDataset(folder / "coco.json", images, 64, [vision.Mosaic()]),
        "shards": shards,
        "shards at a url": data.TarShards(f"{url}/a.tar"),
        "records": records,
        "images of shards": vision.Images(shards, [crop], "jpg", None, cache=True, max_side=80),
        "images of records": vision.Images(records, [crop], "image", "label"),
        "tokens": data.Tokens(folder / "tokens.bin", 8, "uint16", stride=7),
        "tokens at a url": data.Tokens(f"{url}/tokens.npy", 8),
        "mix": data.Mix([found["folder, flips"], found["folder, bicubic"]], [2, 1], 9),
        "mix of lists": data.Mix([[1, 2, 3], [4, 5]], [1, 1], 8),
        "pad": partial(data.pad, [[1], [2, 3, 4]], value=-1, multiple=2),
        "block shuffle": data.BlockShuffle(4, 2),
        "mix batch": vision.MixBatch(2),
        "normalize fields": vision.Normalize(field=[0], channels_last=True),
        "stateful loader": shmring.torch.StatefulDataLoader(list(range(12)), 5),
    }


def create_third_release_objects(folder):
    from shmring import data

    steps = [vision.RandomResizedCrop(48), vision.HorizontalFlip()]
    fields = {
        "seg.png": vision.Mask(fill=255),
        "depth.npy": vision.Depth(),
        "joints.json": vision.Keypoints(flip_pairs=[(0, 1)]),
    }
    documents = data.Parquet(folder / "rows.parquet", columns=["input_ids"])
    photos = vision.ImageFolder(folder / "images", [vision.HorizontalFlip()])
    shards = data.TarShards(folder / "fields.tar")
    return {
        "parquet": data.Parquet(folder / "rows.parquet", columns=["price"]),
        "json lines": data.JsonLines(folder / "rows.jsonl"),
        "documents": data.Packed(data.Documents(folder / "text_document"), 64, split=True),
        "packed": data.Packed(documents, 8),
        "buckets": data.Buckets(documents.lengths("input_ids"), 10, seed=1),
        "aspect buckets": vision.AspectBuckets(photos, 2, area=64 * 64, multiple=16, seed=1),
        "shuffled mix": data.Mix([[1, 2, 3], [4, 5]], [1, 1], 8, shuffle=True, seed=2),
        "segmentation": vision.SegmentationFolder(folder / "images", folder / "masks", steps),
        "fields": vision.Images(shards, steps, image="jpg", fields=fields),
    }


def is_running_release(directory):
    return Path(shmring.__file__).is_relative_to(directory)


def results(thing, folder):
    """What it does, in a form that can be compared."""
    rng, kind = np.random.default_rng(0), type(thing).__name__
    if kind == "list":
        return results(vision.ImageFolder(folder / "images", thing), folder)
    if kind == "Compose":
        return [thing(PHOTO, rng) for _ in range(4)]
    if kind == "Normalize":
        return thing((PHOTO[None], 1))
    if kind == "MixBatch":
        return thing((rng.random((2, 3, 8, 8)), np.arange(2)), rng)
    if kind == "Letterbox":
        placement = thing.preprocess(PHOTO, out := [np.empty((64, 64, 3), np.uint8)])
        return out, vars(placement)
    if kind == "BlockShuffle":
        return list(RingLoader(range(30), 4, shuffle=thing, seed=1, num_workers=0))
    if kind in ("Buckets", "AspectBuckets"):
        return [list(map(int, batch)) for batch in thing]
    if kind == "partial":
        return thing()
    if isinstance(thing, Exception):
        return kind, str(thing)
    if dataclasses.is_dataclass(thing):
        return kind, bool(str(thing)), vars(thing)
    if isinstance(thing, torch.utils.data.DataLoader | torch.utils.data.IterableDataset):
        batches = [batch.tolist() for batch in thing]
        # A release hands a torch that is newer than itself over to torch's own loader.
        assert thing.stats().batches == len(batches) or is_running_release(folder)
        thing.close()
        return batches
    with RingLoader(thing, 3, shuffle=True, seed=3, num_workers=0) as loader:
        return [list(loader) for _ in range(2)]


def public_values():
    """The classes and functions that a program may name, or be given by one that it names."""
    for name in ("", ".data", ".errors", ".torch", ".vision"):
        if importlib.util.find_spec(f"shmring{name}"):
            module = importlib.import_module(f"shmring{name}")
            yield from (getattr(module, public) for public in module.__all__)
    errors = [shmring.ShmringError]
    for error in errors:
        errors += error.__subclasses__()
    yield from errors
    yield vars(importlib.import_module(shmring.tune.__module__))["TuneResult"]


def objects(release, folder, url):
    found = of_first_release(folder)
    if release != FIRST:
        found |= of_second_release(folder, url)
    if release == THIRD:
        found |= create_third_release_objects(folder)
    return found


def save_all(release, folder, url):
    """Run under a release, this saves each object in two ways, and then what it does."""
    folder, saved = Path(folder), {}
    assert is_running_release(folder)
    for name, thing in objects(release, folder, url).items():
        torch.save({"thing": thing}, checkpoint := io.BytesIO())
        saved[name] = pickle.dumps(thing), checkpoint.getvalue(), results(thing, folder)
    names = {value.__qualname__: pickle.dumps(value) for value in public_values()}
    (folder / "saved.pickle").write_bytes(pickle.dumps((saved, names)))
