"""Loaders that must give the same batches and states on every system.

`python -m tests.os.scenarios FILES STATES OUT` runs each, and resumes it from the state in STATES.
"""

import hashlib
import itertools
import multiprocessing
import pickle
import random
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch

import shmring
from shmring import Field, RingLoader, data, vision
from shmring.torch import RingIterableDataset, StatefulDataLoader

SAVED_AFTER = 3  # Batches of the second epoch.


def draws():
    return random.random(), np.random.random(), torch.rand(()).item()


class Drawing:
    offset = None

    def __len__(self):
        return 23

    def __getitem__(self, index):
        return {"index": index + self.offset, "row": np.arange(4) * index, "draws": draws()}


def set_offset(worker):
    shmring.get_worker_info().dataset.offset = 100


class Filling:
    spec = (Field((), "int64"), Field((4,), "float64"))

    def __len__(self):
        return 30

    def fill(self, index, out, rng):
        out[0], out[1] = index, (rng.random(), *draws())


class Sharded(torch.utils.data.IterableDataset):
    """Its shards differ in length, and its epoch lies in shared memory, as timm's does."""

    def __init__(self):
        self.epoch = multiprocessing.Value("i", 0)

    def set_epoch(self, epoch):
        self.epoch.value = epoch

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        for number in range(worker.id, 20 + 4 * worker.id, worker.num_workers):
            yield number, worker.id, self.epoch.value, draws()


class WithState(torch.utils.data.IterableDataset):
    """Each copy learns its shard from `worker_init_fn`, and keeps its own place."""

    done, numbers = 0, ()

    def __iter__(self):
        while self.done < len(self.numbers):
            self.done += 1
            yield self.numbers[self.done - 1]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def take_shard(worker):
    info = torch.utils.data.get_worker_info()
    info.dataset.numbers = range(worker, 25, info.num_workers)


def add_noise(batch, rng):
    return batch[0], batch[1] + rng.random()


def stateful(dataset, **options):
    generator = torch.Generator().manual_seed(0)
    return StatefulDataLoader(dataset, 2, num_workers=2, generator=generator, **options)


def ring(dataset, batch_size=4, **options):
    return RingLoader(dataset, batch_size, **{"seed": 7, "num_workers": 3, **options})


def images(files, **options):
    steps = [vision.RandomResizedCrop(32), vision.HorizontalFlip()]
    return ring(vision.ImageFolder(files / "classes", steps, **options), 2, shuffle=True)


def mix(files):
    parts = [data.Tokens(files / "tokens" / name, 16, dtype="uint16") for name in ("a", "aB")]
    return ring(data.Mix(parts, [0.7, 0.3]), shuffle=True)


def buckets(files):
    rows = data.Parquet(files / "train-*.parquet", columns=["input_ids"])
    sampler = data.Buckets(rows.lengths("input_ids"), budget=2000)
    return ring(rows, 1, batch_sampler=sampler, collate_fn=data.pad)


def packed(files, **options):
    rows = data.Parquet(files / "train-*.parquet", columns=["input_ids"])
    return ring(data.Packed(rows, 512, **options), shuffle=True)


SCENARIOS = {
    "indexed": lambda _: ring(Drawing(), shuffle=True, worker_init_fn=set_offset),
    "rank": lambda _: ring(range(50), shuffle=True, rank=1, world_size=2),
    "fill": lambda _: ring(Filling(), 6, shuffle=True, device_transform=add_noise),
    "stream": lambda _: ring(Sharded(), 2),
    "stream with one worker": lambda _: ring(Sharded(), num_workers=None),
    "stream with state": lambda _: ring(WithState(), 2, worker_init_fn=take_shard),
    "cut stream": lambda _: ring(WithState(), 2, worker_init_fn=take_shard, batches_per_epoch=7),
    "torch dataset": lambda _: RingIterableDataset(range(20), 4, shuffle=True, seed=1),
    "stateful": lambda _: stateful(range(15), shuffle=True),
    "stateful stream": lambda _: stateful(WithState(), worker_init_fn=take_shard),
    "stateful with persistent workers": lambda _: stateful(
        WithState(), worker_init_fn=take_shard, persistent_workers=True
    ),
    "images": images,
    "cached images": partial(images, cache=True),
    "boxes": lambda files: ring(
        vision.YoloDataset(files / "yolo", 64, [vision.HorizontalFlip()]), 2, shuffle=True
    ),
    "tar": lambda files: ring(
        data.TarShards(files / "shards"), 3, shuffle=data.BlockShuffle(2, window=2)
    ),
    "tokens": lambda files: ring(data.Tokens(files / "tokens/*/*.bin", 16, dtype="uint16")),
    "mix": mix,
    "parquet": lambda files: ring(
        data.Parquet(files / "train-*.parquet", columns=["price", "clicked"]), 700, shuffle=True
    ),
    "json lines": lambda files: ring(data.JsonLines(files / "sft-*.jsonl"), shuffle=True),
    "documents": lambda files: ring(data.Documents([files / "web_text_document"] * 3), None),
    "buckets": buckets,
    "packed": packed,
    "packed end to end": partial(packed, split=True),
}


def plain(value):
    """In a form that can be compared, and that shows each array's type, dtype and shape."""
    if isinstance(value, (np.ndarray, torch.Tensor)):
        array = np.asarray(value)
        checksum = hashlib.sha256(array.tobytes()).hexdigest()[:16]
        return type(value).__name__, array.dtype.name, array.shape, checksum
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return list(map(plain, value)) if isinstance(value, (list, tuple)) else value


def run(name, files):
    """Two epochs, and the state from within the second."""
    loader = SCENARIOS[name](files)
    first, batches = plain(list(loader)), iter(loader)
    second = plain(list(itertools.islice(batches, SAVED_AFTER)))
    state = loader.state_dict()
    rest = plain(list(batches))
    loader.close()
    return {"before": first + second, "state": state, "rest": rest}


def resume(name, files, state):
    loader = SCENARIOS[name](files)
    loader.load_state_dict(state)
    rest = plain(list(loader))
    loader.close()
    return rest


def stateful_draws():
    """A resume starts these afresh, as torchdata's does, so they are no scenario."""
    return plain(list(stateful(Drawing(), shuffle=True, worker_init_fn=set_offset)))


if __name__ == "__main__":
    files, theirs, out = map(Path, sys.argv[1:])
    seen = {"stateful draws": stateful_draws()}
    for name, state in pickle.loads(theirs.read_bytes()).items():
        seen[name] = {**run(name, files), "resumed": resume(name, files, state)}
    out.write_bytes(pickle.dumps(seen))
