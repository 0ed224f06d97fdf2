"""The rows of the loaders' transport, with its targets."""

import os
import threading
import time
from dataclasses import replace
from functools import partial

from peers import PEERS, TORCH_MALLOC
from sources import (
    ENDLESS,
    Erratic,
    Filled,
    FilledErratic,
    FilledStragglers,
    PillowRecipe,
    Remote,
    Stragglers,
    as_subset,
)
from targets import BEST_PEER, Target, Workload, in_memory

from shmring._cli.benchmark import synthetic, trial
from shmring._cli.benchmark.contenders import DROP_IN, LIMIT, SHMRING, TORCH, torch_batches
from shmring._cli.benchmark.limit import measure_limit
from shmring._cli.benchmark.model import Contender, WrongData
from shmring._cli.benchmark.synthetic import InMemory
from shmring._os import usage


def patched_batches(job):
    from shmring.torch import patch

    with patch():
        yield from torch_batches(job)


PATCHED = Contender(
    "patched",
    patched_batches,
    "ours",
    requires=("torch", "shmring.torch"),
    setup="torch's own `DataLoader`, as for `torch`, under `shmring.torch.patch()`.",
)
EVERYONE = (SHMRING, DROP_IN, PATCHED, *PEERS, LIMIT)
ROTATING = replace(
    LIMIT,
    name="limit-rotating",
    measure=partial(measure_limit, arrays=3),
    setup="The limit, writing three arrays per process in turn, as a loader with batches in flight "
    "must. It shows how much of a gap is the CPU's cache.",
)
FLOATS, BYTES, THUMBNAILS = (64, 3, 224, 224), (64, 224, 224, 3), (32, 64, 64, 3)
AS_FILL = "`RingLoader`, on the same samples as a `fill` dataset."

LEADS = Target("shmring", 1, BEST_PEER)
NEAR_LIMIT = Target("shmring", 0.9, "limit")
NO_SLOWER = Target("patched", 1, "torch")
LIGHT_CONSUMER = Target("shmring", 0.1, "torch", "consumer_cpu_s", at_most=True)
IMAGE_TARGETS = (
    Target("shmring", 10, "torch"),
    Target("shmring.torch", 8, "torch"),
    NO_SLOWER,
    LEADS,
    NEAR_LIMIT,
    LIGHT_CONSUMER,
)


def stack_tensors(samples):
    import torch

    images, indices = zip(*samples, strict=True)
    return torch.stack([torch.from_numpy(image) for image in images]), torch.tensor(indices)


def new_loaders(job, patched=False):
    from torch.utils.data import DataLoader

    if patched:
        from shmring.torch import patch

        patch()
    while True:
        yield from DataLoader(job.dataset, job.batch_size, num_workers=job.workers)


class Sentences:
    def __len__(self):
        return ENDLESS

    def __getitem__(self, index):
        return {"text": f"sentence {index} " * 20, "ids": list(range(index, index + 128))}


def check_sentences(job, batch, number):
    if batch != [job.dataset[index] for index in job.indices(number)]:
        raise WrongData(f"Batch {number} has the wrong sentences.")


class Stalling(InMemory):
    """Quick until sample `stall_from`, whose batch then keeps the consumer waiting."""

    stall_from, stall = 200 * THUMBNAILS[0], 0.0

    def __getitem__(self, index):
        if index == self.stall_from:
            time.sleep(self.stall)
        return super().__getitem__(index)


def clocks():
    return time.process_time(), time.perf_counter()


def measure_idling(job):
    """The share of a core that workers use with nothing to do, and a consumer with no batch."""
    job.dataset.stall = job.seconds
    stream = job.stream()
    trial.open_streams.append(stream)
    job.check(next(stream), 0)
    time.sleep(job.seconds / 2)
    workers = usage.descendants(os.getpid())
    cpu = usage.cpu_seconds(workers)
    time.sleep(job.seconds)
    idle = (usage.cpu_seconds(workers) - cpu) / job.seconds

    stalled = job.dataset.stall_from // job.batch_size
    for _ in range(1, stalled):
        batch = next(stream)
    # Only the second half of the wait counts: in the first, the other workers still deliver.
    marks = [clocks()]
    timer = threading.Timer(job.seconds / 2, lambda: marks.append(clocks()))
    timer.start()
    batch = next(stream)
    timer.cancel()
    (cpu_before, before), (cpu_after, after) = marks[-1], clocks()
    waiting = (cpu_after - cpu_before) / (after - before)
    job.check(batch, stalled)
    return {"idle_cores": idle, "waiting_cores": waiting}


def erratic(kind=Erratic):
    return kind(THUMBNAILS[1:], "uint8", ENDLESS)


def stragglers(kind=Stragglers):
    return kind(BYTES[1:], "uint8", ENDLESS)


def ours_with(name, dataset, setup):
    return replace(SHMRING, name=name, dataset=dataset, setup=setup)


def scaled(name, shape, *, targets=(), **options):
    return in_memory(
        name,
        shape,
        "uint8",
        contenders=(SHMRING, *PEERS, LIMIT, ROTATING),
        targets=(LEADS, *targets),
        duration=0.5,
        chart=False,
        **options,
    )


WORKLOADS = [
    in_memory("floats", FLOATS, "float32", contenders=EVERYONE, targets=IMAGE_TARGETS),
    in_memory(
        "bytes",
        BYTES,
        "uint8",
        contenders=(*EVERYONE, ROTATING),
        targets=(*IMAGE_TARGETS, Target("shmring", 0.95, "limit-rotating")),
    ),
    in_memory(
        "tokens",
        (8, 2048),
        "int64",
        contenders=EVERYONE,
        targets=(
            Target("shmring", 25, "torch"),
            Target("shmring.torch", 15, "torch"),
            NO_SLOWER,
            LEADS,
            LIGHT_CONSUMER,
        ),
        duration=0.5,
    ),
    Workload(
        "jpeg",
        "ImageNet JPEGs, Pillow recipe",
        PillowRecipe,
        32,
        EVERYONE,
        synthetic.check,
        targets=(Target("shmring", 0.95, "limit"), LEADS, NO_SLOWER),
        requires=("PIL.Image",),
        period=4,
        duration=1.25,
        note="Decode, antialiased random crop to 224, flip and normalise, in batches of 32.",
    ),
    in_memory(
        "collate",
        FLOATS,
        "float32",
        title="Custom collate_fn, 64x3x224x224 float32",
        contenders=(SHMRING, DROP_IN, PATCHED, TORCH, TORCH_MALLOC, LIMIT),
        collate_fn=stack_tensors,
        requires=("torch",),
        targets=(Target("patched", 8, "torch"), LEADS, NEAR_LIMIT),
        note="The `collate_fn` calls `torch.stack`. The limit runs it on a warm heap and drops "
        "the result.",
    ),
    in_memory(
        "latency",
        THUMBNAILS,
        "uint8",
        title="5 ms of latency per sample",
        dataset=lambda: Remote(THUMBNAILS[1:], "uint8", ENDLESS),
        contenders=EVERYONE,
        threads=8,
        warm_batches=32,
        duration=0.5,
        targets=(LEADS, NEAR_LIMIT, NO_SLOWER),
        note="Batches of 32x64x64x3 uint8. Every contender has 16 samples in progress: as threads "
        "where it offers them, else as processes. That caps all of them at 3,200 samples/s.",
    ),
    in_memory(
        "erratic",
        (16, *THUMBNAILS[1:]),
        "uint8",
        title="Exponential latency, 10 ms per sample on average",
        dataset=erratic,
        contenders=(
            SHMRING,
            ours_with("shmring-fill", lambda: erratic(FilledErratic), AS_FILL),
            replace(
                ours_with("shmring-subset", lambda: as_subset(erratic()), "In torch's `Subset`."),
                requires=("torch",),
            ),
            *EVERYONE[1:],
        ),
        threads=16,
        period=64,
        warm_batches=128,
        duration=2,
        targets=(
            LEADS,
            *(Target(f"shmring{kind}", 0.9 * 200, None) for kind in ("", "-fill", "-subset")),
        ),
        note="Batches of 16x64x64x3 uint8. Every contender has 32 samples in progress, so the "
        "ideal is 200 batches/s.",
    ),
    in_memory(
        "stragglers",
        (32, *BYTES[1:]),
        "uint8",
        title="Rare very slow samples",
        dataset=stragglers,
        contenders=(
            SHMRING,
            ours_with("shmring-fill", lambda: stragglers(FilledStragglers), AS_FILL),
            *EVERYONE[1:],
        ),
        prefetch=16,
        period=33,
        warm_batches=40,
        targets=(LEADS, NEAR_LIMIT, NO_SLOWER, Target("shmring-fill", 1, "shmring")),
        note="Batches of 32x224x224x3 uint8. Each sample is hashed, and one in 1,056 also stalls "
        "for 100 ms. RingLoader keeps its defaults; the others may run 16 batches ahead per "
        "worker, enough to ride out a stall. "
        "The limit keeps no order, so a stall there holds up only its own process.",
    ),
    in_memory(
        "epochs",
        BYTES,
        "uint8",
        title="Many short epochs",
        epoch_batches=8,
        period=8,
        contenders=(*EVERYONE, ROTATING),
        targets=(LEADS, NEAR_LIMIT, NO_SLOWER),
        duration=0.5,
        note="Eight batches of 64x224x224x3 uint8 in an epoch. The two DataLoaders and shmring "
        "start each epoch with `iter()`; the others read one endless stream.",
    ),
    in_memory(
        "restarts",
        BYTES,
        "uint8",
        title="Short epochs, workers restarted for each",
        epoch_batches=8,
        period=8,
        persistent=False,
        contenders=(DROP_IN, PATCHED, TORCH, TORCH_MALLOC),
        targets=(NO_SLOWER,),
        chart=False,
        note="As above, without `persistent_workers`, which is torch's default.",
    ),
    Workload(
        "new-loaders",
        "A new loader for each epoch of two small batches",
        lambda: InMemory(THUMBNAILS[1:], "uint8", 8),
        4,
        (
            replace(PATCHED, batches=partial(new_loaders, patched=True)),
            replace(TORCH, batches=new_loaders),
        ),
        synthetic.check,
        targets=(NO_SLOWER,),
        period=2,
        chart=False,
        note="Nearly all of it is starting and ending workers.",
    ),
    Workload(
        "objects",
        "Batches of Python objects, with no array",
        Sentences,
        32,
        (PATCHED, TORCH),
        check_sentences,
        collate_fn=list,
        targets=(NO_SLOWER,),
        chart=False,
        note="Each sample is a dict of a string and a list of 128 integers. Both sides pickle it.",
    ),
    scaled("batch-8", (8, *BYTES[1:]), targets=(NEAR_LIMIT, LIGHT_CONSUMER)),
    scaled("batch-256", (256, *BYTES[1:]), targets=(NEAR_LIMIT, LIGHT_CONSUMER)),
    scaled("workers-1", BYTES, workers=1, targets=(NEAR_LIMIT,)),
    scaled("workers-4", BYTES, workers=4, targets=(NEAR_LIMIT,)),
    in_memory(
        "ring-memory",
        BYTES,
        "uint8",
        title="Ring memory of a fill dataset, 64x224x224x3 uint8",
        dataset=lambda: Filled(BYTES[1:], "uint8", ENDLESS),
        contenders=(SHMRING, replace(SHMRING, name="shmring-16", workers=16, setup="16 workers.")),
        targets=(Target("shmring-16", 1, "shmring", "ring_bytes", at_most=True),),
        duration=0.25,
        chart=False,
    ),
    in_memory(
        "idle",
        THUMBNAILS,
        "uint8",
        title="CPU used while there is nothing to do",
        dataset=lambda: Stalling(THUMBNAILS[1:], "uint8", ENDLESS),
        contenders=(SHMRING, DROP_IN, TORCH),
        measure=measure_idling,
        targets=tuple(
            Target(name, 0.01, None, figure, at_most=True)
            for name in ("shmring", "shmring.torch")
            for figure in ("idle_cores", "waiting_cores")
        ),
        duration=0.75,
        chart=False,
        note="As a share of one core: all workers while the consumer takes no batch, and the "
        "consumer while a sample stalls.",
    ),
]
